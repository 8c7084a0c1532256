/* Reading a subcommand's flags, and the flags that several subcommands share. */
#pragma once

#include <getopt.h>
#include <rankwire/options.h>

/* A subcommand numbers its own long flags from RW_FLAG_OWN. */
enum {
  RW_FLAG_COORDINATOR = 256,
  RW_FLAG_JOB,
  RW_FLAG_TENANT,
  RW_FLAG_LAUNCH,
  RW_FLAG_CERTS,
  RW_FLAG_INSECURE,
  RW_FLAG_OWN
};

// clang-format off
#define RW_COORDINATOR_FLAG {"coordinator", required_argument, NULL, RW_FLAG_COORDINATOR}
#define RW_TENANT_FLAG {"tenant", required_argument, NULL, RW_FLAG_TENANT}
#define RW_LAUNCH_FLAG {"launch", required_argument, NULL, RW_FLAG_LAUNCH}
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
#define RW_LAUNCH_HELP \
  "  --launch ID            which of several jobs of one name, as `status --list` shows it\n"
#define RW_JOB_HELP "  --job NAME             the job's name (RANKWIRE_JOB)\n" RW_TRUST_HELP
#define RW_TRUST_HELP                                                                     \
  "  --certs DIR            a folder with ca.crt, tls.crt and tls.key (RANKWIRE_CERTS)\n" \
  "  --insecure             turn TLS off (RANKWIRE_INSECURE)\n"                           \
  "  -h, --help             show this\n"

typedef struct rw_flags {
  const char *command; /* as in "certs issue" */
  const char *help;
  const struct option *table;
  const char *short_options; /* for getopt_long, if not ":h" */
  rw_options *options;       /* gets the shared flags that mirror a variable */
  bool takes_arguments;

  int flag;
  const char *tenant;
  const char *launch;
} rw_flags;

/* Advances to the subcommand's next own flag, whose value is `optarg`. After false, the arguments
 * start at `optind`. It exits after --help, or for wrong usage. */
bool rw_flags_next(rw_flags *flags, int argc, char **argv);

/* In place. A script that was saved with CRLF ends its last word with a CR. */
char *rw_flags_trim(char *word);
