/* Reading a subcommand's flags, and those of them that mirror RANKWIRE_ variables. */
#pragma once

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
  rw_options *options;       /* gets the flags above, if the table has any */
  bool takes_arguments;

  int flag;
  bool exit; /* the help, or what is wrong, has been printed */
  int exit_status;
} rw_flags;

/* Advances to the subcommand's next own flag, whose value is `optarg`. After false, check `exit`;
 * the arguments start at `optind`. */
bool rw_flags_next(rw_flags *flags, int argc, char **argv);

/* In place. A script that was saved with CRLF ends its last word with a CR. */
char *rw_flags_trim(char *word);
