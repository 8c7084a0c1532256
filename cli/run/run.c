/* `rankwire run`: a coordinator, and around it the workers of one job. */
#include "cli/cli.h"
#include "cli/run/supervisor.h"

static rw_status listen_locally(rw_coordinator *coordinator, rw_address *address, rw_error *error) {
  *address = (rw_address){.ip = "127.0.0.1", .port = RW_DEFAULT_PORT};
  rw_status status = rw_coordinator_listen(coordinator, address, error);
  if (status == RW_ALREADY_EXISTS) {
    address->port = 0;
    status = rw_coordinator_listen(coordinator, address, error);
  }
  return status;
}

static rw_status run_workers(rw_supervision job, const rw_run_options *options, const rw_node *node,
                             rw_outcome *outcome, rw_error *error) {
  rw_environment environment = {.options = options,
                                .job = rw_credentials_self(node->credentials)->job};
  RW_TRY(listen_locally(job.coordinator, &environment.coordinator, error));
  RW_TRY(rw_environment_choose_port(&environment, error));
  rw_cli_say("job \"%s\": %d worker%s, coordinator at %s", environment.job, options->workers,
             options->workers == 1 ? "" : "s", rw_address_format(&environment.coordinator).text);
  job.environment = &environment;
  return rw_supervise(&job, outcome, error);
}

static rw_status host_job(rw_supervision job, const rw_run_options *options, rw_outcome *outcome,
                          rw_error *error) {
  rw_node *node = NULL;
  RW_TRY(rw_node_create(&options->job, RW_ROLE_WORKER, &node, error));
  rw_coordinator_options coordination = {.world_size = options->workers};
  rw_status status = rw_coordinator_create(node, &coordination, &job.coordinator, error);
  if (status == RW_OK) {
    status = run_workers(job, options, node, outcome, error);
    rw_coordinator_destroy(job.coordinator);
  }
  rw_node_destroy(node);
  return status;
}

/* Waits for a slow reader for as long as it takes, unless we are told to stop. */
static bool finish_output(const rw_supervision *job, bool told_to_stop, bool *lost) {
  rw_output_close(job->output);
  while (!told_to_stop) {
    if (rw_output_finish(job->output, 100 * RW_MILLISECOND, lost)) {
      return true;
    }
    told_to_stop = rw_supervisor_told_to_stop(job->guard);
  }
  return rw_output_finish(job->output, RW_SECOND, lost);
}

static int launch(const rw_run_options *options, const rw_guard *guard) {
  rw_supervision job = {.guard = guard};
  rw_error error;
  if (rw_output_create(&job.output, &error) != RW_OK) {
    return rw_cli_failed(&error);
  }
  rw_outcome outcome = {.failed_first = RW_NO_RANK};
  rw_status status = host_job(job, options, &outcome, &error);
  bool lost = false;
  if (!finish_output(&job, outcome.told_to_stop, &lost)) {
    /* Nobody reads, so a last message might block as well. */
    return outcome.failed_first != RW_NO_RANK ? outcome.end.exit_status : RW_EXIT_FAILED;
  }
  if (status != RW_OK) {
    return rw_cli_failed(&error);
  }
  if (outcome.failed_first != RW_NO_RANK) {
    rw_cli_say("rank %d failed first: it %s", outcome.failed_first, outcome.end.how);
    return outcome.end.exit_status;
  }
  return lost ? RW_EXIT_FAILED : RW_EXIT_DONE;
}

int rw_cli_run(int argc, char **argv) {
  rw_run_options options;
  int exit_status = rw_run_options_parse(argc, argv, &options);
  rw_guard guard;
  if (options.program != NULL && rw_guard_split(&guard, &exit_status)) {
    return launch(&options, &guard);
  }
  return exit_status;
}
