/* What follows from each exit: stop, restart, replace or go on, and whom to blame. It runs on node
 * 0 only, and touches no process: reports go in, and orders for the nodes come out. */
#pragma once

#include "coordinator/service/coordinator.h"
#include "launcher/message.h"

/* How long a process that is out of the job may take to end by itself, while the others wait for
 * its replacement. */
#define RW_ELASTIC_LINGER (2 * RW_SECOND)

typedef struct rw_policy rw_policy;

/* It must not call back into the policy, and drops an order for a node that is not connected. */
typedef void (*rw_order_fn)(void *context, int32_t node, const rw_launcher_message *order);

/* `plan`, `launch` and `coordinator` are borrowed. Free it with rw_policy_destroy. */
RW_MUST_USE rw_status rw_policy_create(const rw_plan *plan, const char *launch,
                                       rw_coordinator *coordinator, rw_order_fn send, void *context,
                                       rw_policy **policy, rw_error *error);
void rw_policy_destroy(rw_policy *policy);

/* Starts the job, once every node has joined. */
void rw_policy_begin(rw_policy *policy);

void rw_policy_report(rw_policy *policy, int32_t node, const rw_launcher_message *report);

/* `message` is a whole sentence for the user, in both. */
void rw_policy_lose_node(rw_policy *policy, int32_t node, const char *message);
void rw_policy_abort(rw_policy *policy, const char *message);

/* Fails, with the reason, if a new launcher of the lost `node` would have no worker to start. */
RW_MUST_USE rw_status rw_policy_check_return(const rw_policy *policy, int32_t node,
                                             rw_error *error);
/* Has that launcher replace the workers that were lost, while replacements are left. */
void rw_policy_return_node(rw_policy *policy, int32_t node);

/* Whether the job has lost every worker of `node` whose exit has not been reported, and there is
 * one. */
bool rw_policy_has_lost_workers(const rw_policy *policy, int32_t node);

/* Looks for workers that the job has lost, but whose processes stay. */
void rw_policy_tick(rw_policy *policy, rw_time awake);
