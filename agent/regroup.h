/* Waiting for a generation to form, at a join or a regroup. */
#pragma once

#include "agent/agent.h"

/* Logs what a long wait is for: after two seconds, and then ever more rarely. */
typedef struct rw_wait_log {
  const char *doing;
  rw_time next;
  rw_time interval;
} rw_wait_log;

rw_wait_log rw_wait_log_begin(const char *doing);
void rw_wait_log_write(rw_wait_log *wait_log, const char *progress);

/* In place of `min_workers`, for the agent's start. */
enum { RW_JOINING = -1 };

/* Does nothing if this worker is a member of the handle's generation. One that has joined a named
 * group since waits for the next. */
RW_MUST_USE rw_status rw_agent_become_member(rw_agent *agent, rw_time deadline, rw_error *error);

/* Waits for the next generation, and until every member of it has its table. */
RW_MUST_USE rw_status rw_agent_form_generation(rw_agent *agent, int32_t min_workers,
                                               rw_time deadline, rw_wait_log *wait_log,
                                               rw_error *error);
