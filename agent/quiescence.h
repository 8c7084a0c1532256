/* Waiting until some kind of work has ended on every worker, for a shutdown or a service's removal.
 *
 * In each wave a worker waits until it is idle, and reports whether it has had any work since its
 * last report. When nobody has, all were idle at the instant that the last wave ended, so nothing
 * was in flight and nothing can start. */
#pragma once

#include "agent/agent.h"

typedef struct rw_quiescence {
  /* Sets `*total` to how much work there has ever been, or fails, saying what is under way. */
  rw_status (*check_idle)(void *context, uint64_t *total, rw_error *error);
  void *context;
  rankwire_v1_Arrival_Round round;
  const char *name;    /* of the round, or NULL */
  uint64_t generation; /* 0 for the current one */
  rw_client *client;   /* if its calls are part of the work; or NULL */
} rw_quiescence;

RW_MUST_USE rw_status rw_quiescence_await(rw_agent *agent, const rw_quiescence *work,
                                          rw_time deadline, rw_error *error);
