/* The flags that mirror RANKWIRE_ variables, for the subcommands that take part in a job. */
#ifndef RW_CLI_FLAGS_H
#define RW_CLI_FLAGS_H

#include <getopt.h>
#include <rankwire/options.h>

/* A subcommand numbers its own long flags from RW_FLAG_OWN. */
enum { RW_FLAG_COORDINATOR = 256, RW_FLAG_JOB, RW_FLAG_CERTS, RW_FLAG_INSECURE, RW_FLAG_OWN };

// clang-format off
#define RW_COORDINATOR_FLAG {"coordinator", required_argument, NULL, RW_FLAG_COORDINATOR}
/* These end a table for getopt_long. */
#define RW_JOB_FLAGS {"job", required_argument, NULL, RW_FLAG_JOB}, RW_TRUST_FLAGS
#define RW_TRUST_FLAGS                               \
  {"certs", required_argument, NULL, RW_FLAG_CERTS}, \
  {"insecure", no_argument, NULL, RW_FLAG_INSECURE}, \
  {"help", no_argument, NULL, 'h'},                  \
  {NULL, 0, NULL, 0}
// clang-format on

#define RW_COORDINATOR_HELP                                                                   \
  "  --coordinator ADDRESS  the job's coordinators (RANKWIRE_COORDINATOR, RANKWIRE_MASTER;\n" \
  "                         else the local port that `rankwire run` takes when it is free)\n"
#define RW_JOB_HELP "  --job NAME             the job's name (RANKWIRE_JOB)\n" RW_TRUST_HELP
#define RW_TRUST_HELP                                                                     \
  "  --certs DIR            a folder with ca.crt, tls.crt and tls.key (RANKWIRE_CERTS)\n" \
  "  --insecure             turn TLS off (RANKWIRE_INSECURE)\n"                           \
  "  -h, --help             show this\n"

/* Stores what getopt_long has just returned, if it is one of these flags. */
bool rw_flags_take(int flag, rw_options *options);

#endif
