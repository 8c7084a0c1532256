/* What the agent's own files may ask of it. Its structure is private to agent.c. */
#pragma once

#include <rankwire/membership.h>

#include "agent/extension.h"
#include "common/base/error.h"
#include "coordinator/client/request.h"

rw_control *rw_agent_control(const rw_agent *agent);
/* The handle for the whole job, and whether one is that of the named group instead. */
rw_agent *rw_agent_job(rw_agent *agent);
bool rw_agent_is_group(const rw_agent *agent);
typedef struct rw_scope_text {
  char text[RW_MAX_GROUP_NAME + 16];
} rw_scope_text;
/* For errors: ` in group "trainer"`, or nothing. */
rw_scope_text rw_agent_scope(const rw_agent *agent);
struct rw_rings *rw_agent_rings(rw_agent *agent);
struct rw_holder *rw_agent_holder(rw_agent *agent);
/* Whether the caller is the thread that started the agent. */
bool rw_agent_in_main_thread(const rw_agent *agent);

/* Initializes `request` as this worker's arrival at a round of the current generation. `name` may
 * be NULL. */
rankwire_v1_Arrival *rw_agent_arrival(const rw_agent *agent, rw_request *request,
                                      rankwire_v1_Arrival_Round round, const char *name);

/* Puts `doing` before the message of `error`, which may be NULL, and for a timeout how long that
 * was, unless it is RW_NEVER. Returns `status`, and does nothing if that is RW_OK. */
RW_PRINTF(4)
rw_status rw_agent_explain(rw_status status, rw_error *error, rw_time timeout, const char *doing,
                           ...);
