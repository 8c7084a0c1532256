#include "cli/run/options.h"

#include "cli/cli.h"
#include "cli/flags.h"

static const char help[] =
    "Usage: rankwire run -n N [OPTION]... [--] PROGRAM [ARGUMENT]...\n"
    "Hosts a coordinator, and starts N copies of PROGRAM on this host as the workers of one job.\n"
    "If one fails, it stops the others and exits with that worker's status.\n"
    "\n"
    "  -n N                   the number of workers\n" RW_JOB_HELP;

int rw_run_options_parse(int argc, char **argv, rw_run_options *options) {
  static const struct option flags[] = {RW_JOB_FLAGS};
  *options = (rw_run_options){.job = RW_OPTIONS_INIT};
  long workers = 0;
  for (int flag = 0; (flag = getopt_long(argc, argv, "+:hn:", flags, NULL)) != -1;) {
    if (flag == 'h') {
      return rw_cli_help(help);
    }
    if (flag == 'n') {
      if (!rw_cli_parse_integer(optarg, 1, RW_MAX_WORLD, &workers)) {
        return rw_cli_usage("run", "-n takes a number of workers from 1 to %d, not \"%s\"",
                            RW_MAX_WORLD, optarg);
      }
    } else if (!rw_flags_take(flag, &options->job)) {
      return rw_cli_bad_option("run", flag, argv);
    }
  }
  if (workers == 0) {
    return rw_cli_usage("run", "give the number of workers with -n, before the program");
  }
  if (optind == argc) {
    return rw_cli_usage("run", "give the program to run");
  }
  options->workers = (int32_t)workers;
  options->program = argv + optind;
  return RW_EXIT_DONE;
}
