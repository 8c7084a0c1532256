/* One run of the job's program, as a worker or as a spare, with its variables and its output. */
#pragma once

#include "launcher/environment.h"
#include "launcher/output.h"

typedef struct rw_worker_process {
  pid_t pid; /* also its group's; it stays after the exit */
  bool running;
  rw_output_source *source;
  int assignment; /* if it started as a spare, the file of common/config/spare.h; else -1 */
} rw_worker_process;

/* A `local_rank` of RW_NO_RANK starts a spare. */
RW_MUST_USE rw_status rw_worker_process_start(const rw_environment *environment, rw_output *output,
                                              rw_rank local_rank, rw_worker_process *process,
                                              rw_error *error);

/* Makes a spare the worker of `local_rank`. After a failure it is of no further use. */
RW_MUST_USE rw_status rw_worker_process_assign(const rw_environment *environment,
                                               rw_rank local_rank, rw_worker_process *spare,
                                               rw_error *error);

/* Once it has been reaped. */
void rw_worker_process_ended(rw_worker_process *process);
