/* The structure that the agent's files share. */
#ifndef RW_AGENT_STATE_H
#define RW_AGENT_STATE_H

#include <rankwire/agent.h>
#include <stdatomic.h>

#include "agent/control.h"
#include "server/coordinator/coordinator.h"

typedef enum rw_agent_phase {
  RW_AGENT_CREATED,
  RW_AGENT_STARTING,
  RW_AGENT_RUNNING,
  RW_AGENT_STOPPING,
  RW_AGENT_STOPPED,
} rw_agent_phase;

/* The thread that moves `phase` to STARTING or STOPPING is the only one to start or stop parts. */
struct rw_agent {
  rw_node *node;
  rw_placement placement;
  rw_server *server;
  rw_client *client;
  rw_control *control;
  rw_coordinator *coordinator; /* NULL unless this worker hosts it */
  rw_timer review;             /* passes news of the table on to the server and the client */
  _Atomic rw_agent_phase phase;
};

/* join.c: starts the server, the coordinator if it is ours to host, and the control stream. */
RW_MUST_USE rw_status rw_agent_join(rw_agent *agent, rw_error *error);

/* shutdown.c: waits until every worker has arrived, and no call is in flight anywhere. */
RW_MUST_USE rw_status rw_agent_settle(rw_agent *agent, rw_time timeout, rw_error *error);

/* Says what was being done, and for a timeout for how long, before the message of `error`. */
void rw_agent_explain(rw_error *error, const char *doing, rw_time timeout);

#endif
