/* Joining a job. */
#pragma once

#include "agent/agent.h"
#include "coordinator/service/coordinator.h"

/* What a join creates. The agent frees it, also after a failure. */
typedef struct rw_join_result {
  rw_endpoint_list *endpoint_list; /* NULL in a job that starts from a table */
  rw_coordinator *coordinator;     /* NULL unless this worker hosts it */
} rw_join_result;

RW_MUST_USE rw_status rw_agent_join(rw_agent *agent, rw_join_result *result, rw_error *error);
