/* The command line of `rankwire run`. */
#ifndef RW_CLI_RUN_OPTIONS_H
#define RW_CLI_RUN_OPTIONS_H

#include <rankwire/options.h>

/* It points into argv. */
typedef struct rw_run_options {
  rw_options job;
  int32_t workers;
  char **program;
} rw_run_options;

/* Returns an exit status. `options->program` is set only if there is a job to run: not after a
 * usage error, nor after --help. */
int rw_run_options_parse(int argc, char **argv, rw_run_options *options);

#endif
