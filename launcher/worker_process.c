/* Starts a worker or a spare, and hands a spare its rank. */
#include "launcher/worker_process.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/error.h"
#include "launcher/process.h"

static rw_rank rank_of(const rw_environment *environment, rw_rank local_rank) {
  const rw_plan *plan = &environment->options->plan;
  return local_rank == RW_NO_RANK ? RW_NO_RANK : (plan->node_rank * plan->workers) + local_rank;
}

static rw_status start_with_output(rw_process_plan *plan, rw_output *output, rw_rank rank,
                                   int32_t restart_count, rw_worker_process *process,
                                   rw_error *error) {
  if (plan->environment == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for a worker's variables");
  }
  int fds[2];
  RW_TRY(rw_output_add(output, rank, restart_count, fds, &process->source, error));
  plan->output = fds[0];
  plan->errors = fds[1];
  rw_status status = rw_process_start(plan, &process->pid, error);
  close(plan->errors);
  close(plan->output);
  return status;
}

rw_status rw_worker_process_start(const rw_environment *environment, rw_output *output,
                                  rw_rank local_rank, rw_worker_process *process, rw_error *error) {
  rw_rank rank = rank_of(environment, local_rank);
  bool is_spare = rank == RW_NO_RANK;
  process->assignment = is_spare ? memfd_create("rankwire-assignment", MFD_CLOEXEC) : -1;
  rw_status status = RW_OK;
  if (is_spare && (process->assignment < 0 || flock(process->assignment, LOCK_EX) != 0)) {
    status = rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot make the file for its rank: %s",
                     strerror(errno));
  } else {
    rw_process_plan plan = {
        .program = environment->options->program,
        .environment = is_spare ? rw_environment_for_spare(environment, process->assignment)
                                : rw_environment_for_worker(environment, local_rank),
        .shares_input = rank == 0};
    status = start_with_output(&plan, output, rank, environment->restart_count, process, error);
    free((void *)plan.environment);
  }
  process->running = true;
  if (status != RW_OK) {
    rw_worker_process_ended(process);
  }
  return status;
}

rw_status rw_worker_process_assign(const rw_environment *environment, rw_rank local_rank,
                                   rw_worker_process *spare, rw_error *error) {
  char **variables = rw_environment_for_worker(environment, local_rank);
  bool written = variables != NULL;
  for (char **entry = variables; written && *entry != NULL; entry++) {
    written = dprintf(spare->assignment, "%s%c", *entry, '\0') > 0;
  }
  int cause = errno;
  free((void *)variables);
  if (!written) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot write its variables: %s", strerror(cause));
  }
  rw_output_set_rank(spare->source, rank_of(environment, local_rank), environment->restart_count);
  (void)flock(spare->assignment, LOCK_UN);
  return RW_OK;
}

void rw_worker_process_ended(rw_worker_process *process) {
  process->running = false;
  if (process->assignment >= 0) {
    close(process->assignment);
    process->assignment = -1;
  }
}
