/* Starts the workers, watches them, passes signals on, and ends the job when one fails. */
#ifndef RW_CLI_RUN_SUPERVISOR_H
#define RW_CLI_RUN_SUPERVISOR_H

#include "cli/run/environment.h"
#include "cli/run/guard.h"
#include "cli/run/output.h"
#include "cli/run/process.h"
#include "server/coordinator/coordinator.h"

typedef struct rw_supervision {
  const rw_guard *guard;
  const rw_environment *environment;
  rw_output *output;
  rw_coordinator *coordinator;
} rw_supervision;

typedef struct rw_outcome {
  rw_rank failed_first; /* RW_NO_RANK if every worker exited with status 0 */
  rw_process_end end;   /* of that worker */
  bool told_to_stop;
} rw_outcome;

/* Returns when no descendant is left. It fails only if a worker cannot be started. */
RW_MUST_USE rw_status rw_supervise(const rw_supervision *job, rw_outcome *outcome, rw_error *error);

/* For the time after that: reads the pending signals, and returns whether one asks us to stop. */
bool rw_supervisor_told_to_stop(const rw_guard *guard);

#endif
