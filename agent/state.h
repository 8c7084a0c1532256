/* The structure that the agent's files share. */
#pragma once

#include <rankwire/agent.h>
#include <rankwire/collective.h>
#include <rankwire/membership.h>
#include <rankwire/service.h>
#include <rankwire/store.h>
#include <stdatomic.h>

#include "agent/extension.h"
#include "agent/ring_setup.h"
#include "agent/watchers.h"
#include "coordinator/client/request.h"
#include "coordinator/service/coordinator.h"

typedef enum rw_agent_phase {
  RW_AGENT_CREATED,
  RW_AGENT_STARTING,
  RW_AGENT_RUNNING,
  RW_AGENT_STOPPING,
  RW_AGENT_STOPPED,
} rw_agent_phase;

enum { RW_MAX_COUNTERS = 16 };

/* What the heartbeats say of this worker. */
typedef struct rw_heartbeat_report {
  rw_mutex lock;
  size_t count;
  struct {
    char name[RW_MAX_NAME + 1];
    uint64_t value;
  } counters[RW_MAX_COUNTERS];
  uint64_t calls_reported;
} rw_heartbeat_report;

struct rw_store {
  rw_agent *agent;
};

/* The thread that moves `phase` to STARTING or STOPPING is the only one to start or stop parts. */
struct rw_agent {
  rw_runtime *runtime;
  rw_placement placement;
  rw_server *server;
  rw_client *client;
  rw_control *control;
  rw_endpoint_list *endpoint_list; /* NULL in a job that starts from a table */
  rw_coordinator *coordinator;     /* NULL unless this worker hosts it */
  rw_watchers *watchers;
  rw_store store;
  rw_heartbeat_report heartbeat_report;
  rw_ring_root *ring_root;
  rw_ring_counts ring_counts;
  rw_extension *_Atomic extension;
  _Atomic uint64_t departures;   /* how many workers have become LOST or COMPLETED */
  rw_timer review;               /* passes news of the table on to the server and the client */
  _Atomic pthread_t main_thread; /* the one that started it */
  _Atomic rw_agent_phase phase;
};

/* agent.c: says what was being done, and for a timeout for how long, before the message of `error`,
 * and returns its code. */
rw_status rw_agent_explain(rw_error *error, const char *doing, rw_time timeout);

/* join.c: starts the server, the coordinator if it is ours to host, and the control stream. */
RW_MUST_USE rw_status rw_agent_join(rw_agent *agent, rw_error *error);

/* shutdown.c: waits until every worker has arrived, and no call is in flight anywhere. */
RW_MUST_USE rw_status rw_agent_settle(rw_agent *agent, rw_time timeout, rw_error *error);

/* coordination/heartbeat report.c: an rw_beat_fn. */
void rw_agent_fill_beat(void *agent, rankwire_v1_Beat *beat, upb_Arena *arena);

/* coordination/collective.c */

bool rw_agent_in_main_thread(const rw_agent *agent);

/* Initializes `pending` as this worker's arrival at a round of the current generation. */
rankwire_v1_Arrival *rw_agent_arrival(const rw_agent *agent, rw_request *pending,
                                      rankwire_v1_Arrival_Round round);

/* coordination/regroup.c */

/* Says, after two seconds and then ever more rarely, what a long wait is for. */
typedef struct rw_wait_log {
  const char *doing;
  rw_time next;
  rw_time interval;
} rw_wait_log;

rw_wait_log rw_wait_log_begin(const char *doing);
void rw_wait_log_write(rw_wait_log *wait_log, const char *watchers);

/* Waits for the next generation, and until every member of it has its table. */
RW_MUST_USE rw_status rw_agent_form_generation(rw_agent *agent, int32_t min_workers,
                                               rw_time deadline, rw_wait_log *wait_log,
                                               rw_error *error);
