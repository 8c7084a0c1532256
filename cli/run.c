/* `rankwire run`: reads the flags, and hands them to the launcher. */
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "common/base/memory.h"
#include "common/config/setting_text.h"
#include "common/membership/worker_table.h"
#include "launcher/launcher.h"

static const char help[] =
    "Usage: rankwire run -n N [OPTION]... [--] PROGRAM [ARGUMENT]...\n"
    "Hosts a coordinator, and starts N copies of PROGRAM on this host as the workers of one job.\n"
    "If one fails, it stops the others and exits with that worker's status.\n"
    "\n"
    "  -n N                   the number of workers on this host\n"
    "  --group NAME=N         in place of -n: N workers of this named group; give it once for "
    "each\n"
    "  --max-restarts K       after a failure start the whole job again, at most K times\n"
    "  --elastic              instead replace only the worker that failed, at most K times in all\n"
    "                         (by default as many as the job has workers, and at least 3)\n"
    "  --spares K             with --elastic, keep K processes ready on this host to replace "
    "workers\n"
    "  --stall-timeout S      call a worker stalled after S seconds without progress\n"
    "                         (RANKWIRE_STALL_TIMEOUT)\n"
    "  --evict-stalled        evict the worker that a stall is blamed on (RANKWIRE_EVICT_STALLED)\n"
    "  --log-dir DIR          also keep each worker's output, for each start, in a file in DIR\n"
    "  --nnodes M             the job spans M hosts, each with a `rankwire run` of its own\n"
    "  --node-rank R          which of them this is, from 0\n"
    "  --master ADDRESS       host:port where node 0 hosts the coordinator\n"
    "  --coordinator ADDRESS  instead use a standalone one, so that any host may be lost; it "
    "needs\n"
    "                         --elastic and --job\n" RW_JOB_HELP;

enum {
  MAX_RESTARTS = RW_FLAG_OWN,
  ELASTIC,
  NNODES,
  NODE_RANK,
  MASTER,
  GROUP,
  SPARES,
  COORDINATOR,
  STALL_TIMEOUT,
  EVICT_STALLED,
  LOG_DIR
};
enum { NOT_GIVEN = -1, MOST_RESTARTS = 1000 * 1000, FEWEST_REPLACEMENTS = 3 };

static int32_t number(const char *flag, long min, long max) {
  long value = 0;
  if (!rw_text_to_integer(optarg, min, max, &value)) {
    rw_cli_usage("run", "%s takes a number from %ld to %ld, not \"%s\"", flag, min, max, optarg);
  }
  return (int32_t)value;
}

static double seconds(const char *flag) {
  char *end = NULL;
  double value = strtod(optarg, &end);
  if (*end != '\0' || !(value > 0) || isinf(value)) {
    rw_cli_usage("run", "%s takes a positive number of seconds, not \"%s\"", flag, optarg);
  }
  return value;
}

static void add_group(rw_run_options *options) {
  const char *equals = strchr(optarg, '=');
  long count = 0;
  rw_error error;
  if (equals == NULL || !rw_text_to_integer(equals + 1, 1, RW_MAX_WORLD, &count)) {
    rw_cli_usage("run", "--group takes a name and a number of workers, as in trainer=2, not \"%s\"",
                 optarg);
  }
  if (rw_group_name_check(optarg, (size_t)(equals - optarg), &error) != RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
  if (options->group_count == RW_MAX_LOCAL_GROUPS) {
    rw_cli_usage("run", "a node has %d groups at most", RW_MAX_LOCAL_GROUPS);
  }
  rw_local_group *added = &options->groups[options->group_count++];
  memcpy(added->name, optarg, (size_t)(equals - optarg));
  added->count = (int32_t)count;
  for (const rw_local_group *other = options->groups; other < added; other++) {
    if (strcmp(other->name, added->name) == 0) {
      rw_cli_usage("run", "--group %s is given twice: give each group once", added->name);
    }
  }
}

static void take_flag(int flag, rw_run_options *options) {
  rw_plan *plan = &options->plan;
  rw_error error;
  if (flag == 'n') {
    plan->workers = number("-n", 1, RW_MAX_WORLD);
  } else if (flag == MAX_RESTARTS) {
    plan->max_restarts = number("--max-restarts", 0, MOST_RESTARTS);
  } else if (flag == NNODES) {
    plan->nodes = number("--nnodes", 1, RW_MAX_WORLD);
  } else if (flag == NODE_RANK) {
    plan->node_rank = number("--node-rank", 0, RW_MAX_WORLD - 1);
  } else if (flag == GROUP) {
    add_group(options);
  } else if (flag == SPARES) {
    options->spares = number("--spares", 0, RW_MAX_SPARES);
  } else if (flag == COORDINATOR) {
    options->coordinator = optarg;
  } else if (flag == STALL_TIMEOUT) {
    options->job.stall_timeout = seconds("--stall-timeout");
  } else if (flag == EVICT_STALLED) {
    options->job.evict_stalled = true;
  } else if (flag == LOG_DIR) {
    options->log_dir = optarg;
  } else if (flag == ELASTIC) {
    plan->elastic = true;
  } else if (rw_endpoint_parse("--master", optarg, RW_PORT_REQUIRED, &options->master, &error) !=
             RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
}

static void complete_standalone(rw_run_options *options) {
  rw_error error;
  if (rw_endpoints_parse("--coordinator", options->coordinator, "", &options->standalone, &error) !=
      RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
  if (options->master.host[0] != '\0') {
    rw_cli_usage("run", "give either --master or --coordinator, not both");
  }
  if (!options->plan.elastic) {
    rw_cli_usage("run", "--coordinator needs --elastic, since no launcher could restart the job");
  }
  if (options->job.job == NULL && rw_value_from_variable("RANKWIRE_JOB").size == 0) {
    rw_cli_usage("run", "--coordinator needs --job, by which the hosts of one job find each other");
  }
}

static void complete_plan(rw_run_options *options) {
  rw_plan *plan = &options->plan;
  if (plan->workers > 0 && options->group_count > 0) {
    rw_cli_usage("run", "give either -n or --group, not both");
  }
  for (size_t i = 0; i < options->group_count; i++) {
    plan->workers += options->groups[i].count;
  }
  if (plan->workers == 0) {
    rw_cli_usage("run", "give the number of workers with -n, before the program");
  }
  if (options->spares > 0 && !plan->elastic) {
    rw_cli_usage("run", "--spares needs --elastic, since a spare replaces one worker");
  }
  if (options->coordinator != NULL) {
    complete_standalone(options);
  }
  bool has_address = options->master.host[0] != '\0' || options->coordinator != NULL;
  if (plan->nodes > 1 && (plan->node_rank == NOT_GIVEN || !has_address)) {
    rw_cli_usage("run", "--nnodes %d needs --node-rank, and --master or --coordinator",
                 plan->nodes);
  }
  if (plan->node_rank >= plan->nodes) {
    rw_cli_usage("run", "--node-rank %d is not below --nnodes %d: ranks count from 0",
                 plan->node_rank, plan->nodes);
  }
  if (plan->workers > RW_MAX_WORLD / plan->nodes) {
    rw_cli_usage("run", "%d nodes of %d workers are more than the %d that a job may have",
                 plan->nodes, plan->workers, RW_MAX_WORLD);
  }
  plan->node_rank = RW_MAX(plan->node_rank, 0);
  if (plan->max_restarts == NOT_GIVEN) {
    plan->max_restarts = plan->elastic ? RW_MAX(rw_plan_world_size(plan), FEWEST_REPLACEMENTS) : 0;
  }
}

int rw_cli_run(int argc, char **argv) {
  static const struct option table[] = {{"max-restarts", required_argument, NULL, MAX_RESTARTS},
                                        {"elastic", no_argument, NULL, ELASTIC},
                                        {"nnodes", required_argument, NULL, NNODES},
                                        {"node-rank", required_argument, NULL, NODE_RANK},
                                        {"master", required_argument, NULL, MASTER},
                                        {"group", required_argument, NULL, GROUP},
                                        {"spares", required_argument, NULL, SPARES},
                                        {"coordinator", required_argument, NULL, COORDINATOR},
                                        {"stall-timeout", required_argument, NULL, STALL_TIMEOUT},
                                        {"evict-stalled", no_argument, NULL, EVICT_STALLED},
                                        {"log-dir", required_argument, NULL, LOG_DIR},
                                        RW_JOB_FLAGS};
  rw_run_options options = {
      .job = RW_OPTIONS_INIT,
      .plan = {.node_rank = NOT_GIVEN, .nodes = 1, .max_restarts = NOT_GIVEN}};
  rw_flags flags = {"run", help, table, "+:hn:", .options = &options.job, .takes_arguments = true};
  while (rw_flags_next(&flags, argc, argv)) {
    take_flag(flags.flag, &options);
  }
  complete_plan(&options);
  if (optind == argc) {
    rw_cli_usage("run", "give the program to run");
  }
  options.program = argv + optind;
  return rw_launcher_run(options);
}
