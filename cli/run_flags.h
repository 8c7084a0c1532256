/* The command line of `rankwire run`. */
#pragma once

#include "launcher/options.h"

/* Returns an exit status. `options->program` is set only if there is a job to run: not after a
 * usage error, nor after --help. */
int rw_run_options_parse(int argc, char **argv, rw_run_options *options);
