/* `rankwire run`: reads the flags, and hands them to the launcher. */
#include "cli/cli.h"
#include "cli/flags.h"
#include "common/base/memory.h"
#include "launcher/launcher.h"

static const char help[] =
    "Usage: rankwire run -n N [OPTION]... [--] PROGRAM [ARGUMENT]...\n"
    "Hosts a coordinator, and starts N copies of PROGRAM on this host as the workers of one job.\n"
    "If one fails, it stops the others and exits with that worker's status.\n"
    "\n"
    "  -n N                   the number of workers on this host\n"
    "  --max-restarts K       after a failure start the whole job again, at most K times\n"
    "  --elastic              instead replace only the worker that failed, at most K times in all\n"
    "                         (by default as many as the job has workers, and at least 3)\n"
    "  --nnodes M             the job spans M hosts, each with a `rankwire run` of its own\n"
    "  --node-rank R          which of them this is, from 0\n"
    "  --master ADDRESS       host:port where node 0 hosts the coordinator\n" RW_JOB_HELP;

enum { MAX_RESTARTS = RW_FLAG_OWN, ELASTIC, NNODES, NODE_RANK, MASTER };
enum { NOT_GIVEN = -1, MOST_RESTARTS = 1000 * 1000, FEWEST_REPLACEMENTS = 3 };

static int take_number(const char *flag, long min, long max, int32_t *number) {
  long value = 0;
  if (!rw_text_to_integer(optarg, min, max, &value)) {
    return rw_cli_usage("run", "%s takes a number from %ld to %ld, not \"%s\"", flag, min, max,
                        optarg);
  }
  *number = (int32_t)value;
  return RW_EXIT_DONE;
}

static int take_flag(int flag, rw_run_options *options) {
  rw_plan *plan = &options->plan;
  rw_error error;
  switch (flag) {
    case 'n':
      return take_number("-n", 1, RW_MAX_WORLD, &plan->workers);
    case MAX_RESTARTS:
      return take_number("--max-restarts", 0, MOST_RESTARTS, &plan->max_restarts);
    case NNODES:
      return take_number("--nnodes", 1, RW_MAX_WORLD, &plan->nodes);
    case NODE_RANK:
      return take_number("--node-rank", 0, RW_MAX_WORLD - 1, &plan->node_rank);
    case ELASTIC:
      plan->elastic = true;
      return RW_EXIT_DONE;
    default:
      return rw_endpoint_parse("--master", optarg, RW_PORT_REQUIRED, &options->master, &error) ==
                     RW_OK
                 ? RW_EXIT_DONE
                 : rw_cli_usage("run", "%s", error.message);
  }
}

static int complete_plan(rw_run_options *options) {
  rw_plan *plan = &options->plan;
  if (plan->workers == 0) {
    return rw_cli_usage("run", "give the number of workers with -n, before the program");
  }
  if (plan->nodes > 1 && (plan->node_rank == NOT_GIVEN || options->master.host[0] == '\0')) {
    return rw_cli_usage("run", "--nnodes %d needs --node-rank and --master", plan->nodes);
  }
  if (plan->node_rank >= plan->nodes) {
    return rw_cli_usage("run", "--node-rank %d is not below --nnodes %d: ranks count from 0",
                        plan->node_rank, plan->nodes);
  }
  if (plan->workers > RW_MAX_WORLD / plan->nodes) {
    return rw_cli_usage("run", "%d nodes of %d workers are more than the %d that a job may have",
                        plan->nodes, plan->workers, RW_MAX_WORLD);
  }
  plan->node_rank = RW_MAX(plan->node_rank, 0);
  if (plan->max_restarts == NOT_GIVEN) {
    plan->max_restarts = plan->elastic ? RW_MAX(rw_plan_world_size(plan), FEWEST_REPLACEMENTS) : 0;
  }
  return RW_EXIT_DONE;
}

int rw_cli_run(int argc, char **argv) {
  static const struct option table[] = {{"max-restarts", required_argument, NULL, MAX_RESTARTS},
                                        {"elastic", no_argument, NULL, ELASTIC},
                                        {"nnodes", required_argument, NULL, NNODES},
                                        {"node-rank", required_argument, NULL, NODE_RANK},
                                        {"master", required_argument, NULL, MASTER},
                                        RW_JOB_FLAGS};
  rw_run_options options = {
      .job = RW_OPTIONS_INIT,
      .plan = {.node_rank = NOT_GIVEN, .nodes = 1, .max_restarts = NOT_GIVEN}};
  rw_flags flags = {"run", help, table, "+:hn:", .options = &options.job, .takes_arguments = true};
  while (rw_flags_next(&flags, argc, argv)) {
    if (take_flag(flags.flag, &options) != RW_EXIT_DONE) {
      return RW_EXIT_USAGE;
    }
  }
  if (flags.exit) {
    return flags.exit_status;
  }
  if (complete_plan(&options) != RW_EXIT_DONE) {
    return RW_EXIT_USAGE;
  }
  if (optind == argc) {
    return rw_cli_usage("run", "give the program to run");
  }
  options.program = argv + optind;
  return rw_launcher_run(options);
}
