/* For a layer above the public collectives, where a call can fail before it reaches them, and where
 * a large value should keep its segments. */
#pragma once

#include <rankwire/agent.h>

/* Counts as this worker's next barrier, all-gather or broadcast under `name`, and fails the
 * matching call of every other worker with `cause`. It waits only for the coordinator. */
void rw_agent_abort_collective(rw_agent *agent, const char *name, const rw_error *cause);

/* A worker that has joined a named group since the handle's last regroup waits here for the next.
 * Call it before the functions below, and before a rank is read for them. */
RW_MUST_USE rw_status rw_agent_await_membership(rw_agent *agent, double timeout, rw_error *error);

/* The size up to which a value of one segment goes through the coordinator. Any other is sent as a
 * snapshot. */
uint64_t rw_agent_small_value_limit(rw_agent *agent, bool all_gather);

/* The value of each rank, or of the root. Free it with rw_collective_values_free. */
typedef struct rw_collective_values {
  rw_buffer *small;  /* a segment for each */
  rw_buffer **large; /* NULL, or one for each: unless that is NULL, it takes the segment's place */
} rw_collective_values;

void rw_collective_values_free(rw_collective_values *values);

/* A broadcast, or without a root an all-gather. `value` is read before the first wait. */
RW_MUST_USE rw_status rw_agent_exchange(rw_agent *agent, const char *name, const rw_rank *root,
                                        rw_buffer *value, double timeout,
                                        rw_collective_values *values, rw_error *error);
