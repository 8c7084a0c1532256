/* Following a job's membership, and changing it. */
#ifndef RANKWIRE_MEMBERSHIP_H
#define RANKWIRE_MEMBERSHIP_H

#include <rankwire/agent.h>

/* `worker` has entered `worker->state`. One that waits to be let in by a regroup is UNINITED, with
 * RW_NO_RANK. `cause` says how a worker was LOST, and is otherwise empty. Both are borrowed. */
typedef void (*rw_change_fn)(const rw_worker_info *worker, const char *cause, void *context);

/* Calls `changed` for each change from now on: in order, one at a time, on a pool thread. The
 * table shows a change before the call. The start and a good shutdown are not reported. `context`
 * must outlive the agent. There may be several watchers. */
RW_API RW_MUST_USE rw_status rw_agent_watch(rw_agent *agent, rw_change_fn changed, void *context,
                                            rw_error *error);

/* Sets this worker's counter `name` (NULL for "step"), which travels with its heartbeats. From its
 * first report of the job's `progress_name`, a worker is STALLED while that counter has not changed
 * for the `stall_timeout`. A worker may have 16 counters. It does not block. */
RW_API RW_MUST_USE rw_status rw_agent_progress(rw_agent *agent, const char *name, uint64_t value,
                                               rw_error *error);

/* 1 after the start, and one more after each regroup; 0 before. */
RW_API uint64_t rw_agent_generation(const rw_agent *agent);

/* Agrees on the next generation: the live members, and the workers that wait to be let in, with
 * dense ranks. It returns when every live member has called it and they are at least `min_workers`
 * together; 0 asks for no minimum. Names stay, and keep their order. The collectives of the old
 * generation fail. RW_DEFAULT_TIMEOUT is the join timeout. It times out within 5 s once the
 * launcher will not replace a worker that `min_workers` needs. `generation` may be NULL. */
RW_API RW_MUST_USE rw_status rw_agent_regroup(rw_agent *agent, int32_t min_workers, double timeout,
                                              uint64_t *generation, rw_error *error);

/* Leaves a running job, as COMPLETED, and stops without waiting for the others. Their collectives
 * fail until they regroup; their shutdown does not. If rank 0 hosts the coordinator, that goes with
 * it. Not from a handler or callback. */
RW_API RW_MUST_USE rw_status rw_agent_leave(rw_agent *agent, rw_error *error);

#endif
