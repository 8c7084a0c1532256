/* Named groups. A group has its own ranks, generations, collectives and rings, and a loss outside
 * it fails none of them. A worker's group is its option `group`.
 *
 * A replacement or a newcomer in a named group can call, be called, fetch and use the store as soon
 * as rw_agent_start returns. It gets a rank at the group's next regroup. Until then, its first
 * collective or ring waits for that, as rw_agent_regroup would. */
#ifndef RANKWIRE_GROUP_H
#define RANKWIRE_GROUP_H

#include <rankwire/agent.h>

/* The agent as a member of its named group; or NULL if it has none. Given this handle, the
 * functions of collective.h, ring.h and nccl.h, rw_agent_regroup, rw_agent_generation and
 * rw_agent_workers are about that group, and their ranks are the group's. Every other function is
 * about the job, as with `agent` itself. It is freed with the agent. */
RW_API rw_agent *rw_agent_group(rw_agent *agent);

/* The outcome of one worker's call. `error` is NULL on success, and `reply` on failure. All are
 * borrowed until this returns. */
typedef void (*rw_group_reply_fn)(const rw_worker_info *worker, rw_buffer *reply,
                                  const rw_error *error, void *context);

/* Calls `function` on every live worker of `group` at once, and waits. `each` runs on this thread
 * for each of them, in the order of rw_worker_table_group. RW_NOT_FOUND if the group has no worker.
 */
RW_API RW_MUST_USE rw_status rw_agent_call_group(rw_agent *agent, const char *group,
                                                 const char *function, rw_buffer *request,
                                                 double timeout, rw_group_reply_fn each,
                                                 void *context, rw_error *error);

#endif
