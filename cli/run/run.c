/* `rankwire run`: makes the launcher's options of its flags. */
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/run/flags.h"
#include "common/base/memory.h"
#include "common/membership/worker_table.h"

static const char help[] =
    "Usage: rankwire run -n N [OPTION]... [--] PROGRAM [ARGUMENT]...\n"
    "  or:  rankwire run [TORCHRUN'S OPTION]... {SCRIPT.py | -m MODULE} [ARGUMENT]...\n"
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
    "  --shutdown-timeout S   kill the workers S seconds after a signal to stop; by default 30\n"
    "                         (TORCH_ELASTIC_SHUTDOWN_TIMEOUT)\n"
    "  -m                     PROGRAM is a Python module\n"
    "  --log-dir DIR          also keep each worker's output, for each start, in a file in DIR\n"
    "  --nnodes M             the job spans M hosts, each with a `rankwire run` of its own\n"
    "  --node-rank R          which of them this is, from 0 (SLURM_NODEID)\n"
    "  --master ADDRESS       host:port where node 0 hosts the coordinator\n"
    "  --coordinator ADDRESS  instead use a standalone one, so that any host may be lost; it "
    "needs\n"
    "                         --elastic and --job\n" RW_JOB_HELP
    "\n"
    "It also takes torchrun's options, with dashes or underscores: --nproc-per-node, "
    "--standalone,\n"
    "--master-addr, --master-port, --rdzv-endpoint, --no-python, --tee, --redirects and the rest.\n"
    "Without -n or --group it reads their PET_ variables too.\n";

enum { NOT_GIVEN = -1, MOST_RESTARTS = 1000 * 1000, FEWEST_REPLACEMENTS = 3 };

/* Takes torchrun's MIN:MAX where that is one number. */
static int32_t node_count(rw_value nodes) {
  const char *colon = nodes.size == 0 ? NULL : strchr(nodes.text, ':');
  if (colon != NULL) {
    rw_value most = rw_value_of(nodes.source, colon + 1);
    if (most.size == 0 ||
        !rw_value_equals(most, (rw_value){NULL, nodes.text, (size_t)(colon - nodes.text)})) {
      rw_run_refuse(nodes,
                    "a job starts with a fixed number of nodes: give one number, and --elastic to "
                    "go on when nodes leave and come back");
    }
    nodes = most;
  }
  return rw_run_number(nodes, 1, RW_MAX_WORLD, 1);
}

/* Only where srun has started a launcher on each node of its step. */
static int32_t slurm_node_rank(int32_t nodes) {
  int64_t count = 0;
  int64_t rank = NOT_GIVEN;
  bool fits =
      rw_value_integer(rw_value_from_variable("SLURM_STEP_NUM_NODES"), nodes, nodes, &count,
                       NULL) == RW_OK &&
      rw_value_integer(rw_value_from_variable("SLURM_NODEID"), 0, count - 1, &rank, NULL) == RW_OK;
  return fits ? (int32_t)rank : NOT_GIVEN;
}

static void apply_own(const rw_value *given, rw_run_options *options) {
  rw_plan *plan = &options->plan;
  plan->nodes = node_count(given[RW_RUN_NNODES]);
  plan->node_rank =
      rw_run_number(given[RW_RUN_NODE_RANK], 0, RW_MAX_WORLD - 1, slurm_node_rank(plan->nodes));
  plan->max_restarts = rw_run_number(given[RW_RUN_MAX_RESTARTS], 0, MOST_RESTARTS, NOT_GIVEN);
  plan->elastic = given[RW_RUN_ELASTIC].size > 0;
  options->spares = rw_run_number(given[RW_RUN_SPARES], 0, RW_MAX_SPARES, 0);
  options->coordinator = given[RW_RUN_COORDINATOR].text;
  options->log_dir = given[RW_RUN_LOG_DIR].size > 0 ? given[RW_RUN_LOG_DIR].text : NULL;
  options->job.stall_timeout =
      rw_run_seconds(given[RW_RUN_STALL_TIMEOUT], false, RW_DEFAULT_TIMEOUT);
  options->job.evict_stalled = given[RW_RUN_EVICT_STALLED].size > 0;
  rw_value shutdown = rw_value_or(given[RW_RUN_SHUTDOWN_TIMEOUT],
                                  rw_value_from_variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"));
  options->shutdown_timeout = rw_run_seconds(shutdown, true, NOT_GIVEN);
  rw_error error;
  if (rw_value_endpoint(given[RW_RUN_MASTER], RW_PORT_REQUIRED, &options->master, &error) !=
      RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
  if (plan->workers > 0 && options->group_count > 0) {
    rw_cli_usage("run", "give either -n or --group, not both");
  }
  for (size_t i = 0; i < options->group_count; i++) {
    plan->workers += options->groups[i].count;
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
  if (options->spares > 0 && !plan->elastic) {
    rw_cli_usage("run", "--spares needs --elastic, since a spare replaces one worker");
  }
  if (options->coordinator != NULL) {
    complete_standalone(options);
  }
  bool has_address = options->master.host[0] != '\0' || options->coordinator != NULL;
  if (plan->nodes > 1 && ((plan->node_rank == NOT_GIVEN && !plan->any_rank) || !has_address)) {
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

/* Otherwise a missing -n is likelier to be a mistake, as in `rankwire run ./train -n 4`. */
static bool is_meant_for_torchrun(const rw_run_flags *flags, bool runs_python) {
  bool meant = runs_python;
  for (int id = RW_RUN_NPROC_PER_NODE; id < RW_RUN_FLAG_COUNT; id++) {
    meant |= flags->given[id].size > 0;
  }
  return meant;
}

int rw_cli_run(int argc, char **argv) {
  rw_run_options options = {.job = RW_OPTIONS_INIT};
  rw_run_flags flags = rw_run_flags_read(argc, argv, help, &options);
  apply_own(flags.given, &options);
  if (optind == argc) {
    rw_cli_usage("run", "give the program to run");
  }
  options.program = rw_run_program(&flags, argv + optind, (size_t)(argc - optind));
  if (flags.as_torchrun && !is_meant_for_torchrun(&flags, options.program[0] != argv[optind])) {
    rw_cli_usage("run", "give the number of workers with -n, before the program");
  }
  rw_run_apply_torchrun(&flags, &options);
  complete_plan(&options);
  int status = rw_launcher_run(options);
  free(options.hidden_streams);
  free((void *)options.program);
  return status;
}
