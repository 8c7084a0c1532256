/* Operations that every worker of the current generation calls.
 *
 * Calls with the same `name` (NULL for the unnamed one) are matched, in the order in which each
 * worker makes them. Several threads may wait under different names. RW_DEFAULT_TIMEOUT is the join
 * timeout.
 *
 *   RW_DEADLINE_EXCEEDED    `ranks` had not arrived. The call is withdrawn, as if never made,
 *                           so this worker's next call under that name takes its place.
 *   RW_WORKER_LOST          `ranks` are lost. This comes at once, and until rw_agent_regroup.
 *   RW_UNAVAILABLE          a worker has left, or the coordinator is gone.
 *   RW_ABORTED              another worker is regrouping, or the job has regrouped.
 *   RW_FAILED_PRECONDITION  the workers called different operations.
 *
 * A value is the bytes of its buffer. Large ones go from worker to worker, as snapshots do. A call
 * that fails on one worker for its value, its root, its timeout argument or a quota still counts,
 * and so does one that times out while large values are on their way: the matching call of every
 * other worker fails with the same code, and with that worker in `ranks`. */
#ifndef RANKWIRE_COLLECTIVE_H
#define RANKWIRE_COLLECTIVE_H

#include <rankwire/agent.h>

RW_API RW_MUST_USE rw_status rw_agent_barrier(rw_agent *agent, const char *name, double timeout,
                                              rw_error *error);

/* Segment `r` of `*values`, which the caller owns, is the value of rank `r`. */
RW_API RW_MUST_USE rw_status rw_agent_all_gather(rw_agent *agent, const char *name,
                                                 rw_buffer *value, double timeout,
                                                 rw_buffer **values, rw_error *error);

/* `*result`, which the caller owns, is the `value` of `root`. The others' is ignored. */
RW_API RW_MUST_USE rw_status rw_agent_broadcast(rw_agent *agent, const char *name, rw_rank root,
                                                rw_buffer *value, double timeout,
                                                rw_buffer **result, rw_error *error);

#endif
