/* Creates, starts, stops and destroys an agent, and connects its parts to each other. */
#include "agent/agent.h"

#include <rankwire/group.h>
#include <stdatomic.h>
#include <stdio.h>

#include "agent/heartbeat_report.h"
#include "agent/inspector.h"
#include "agent/join.h"
#include "agent/quiescence.h"
#include "agent/ring_member.h"
#include "agent/snapshots/holder.h"
#include "client/client.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/config/spare.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/server.h"

typedef enum agent_phase { CREATED, STARTING, RUNNING, STOPPING, STOPPED } agent_phase;

typedef struct agent_state agent_state;

/* The worker as a member of the whole job, or of its named group. */
struct rw_agent {
  agent_state *state;
  rw_worker_table *workers;
  rw_rings rings;
};

/* The thread that moves `phase` to STARTING or STOPPING is the only one to start or stop parts. */
struct agent_state {
  rw_agent in_job;
  rw_agent in_group;
  rw_runtime *runtime;
  rw_placement placement;
  rw_server *server;
  rw_client *client;
  rw_control *control;
  rw_join_result joined;
  rw_watchers *watchers;
  rw_heartbeat_report report;
  rw_holder holder;
  rw_inspector *inspector;
  rw_extension *_Atomic extension;
  rw_timer review; /* has the server and the client act on a change of the table */
  _Atomic agent_phase phase;
};

rw_status rw_agent_explain(rw_status status, rw_error *error, rw_time timeout, const char *doing,
                           ...) {
  if (status == RW_OK || error == NULL) {
    return status;
  }
  va_list arguments;
  va_start(arguments, doing);
  rw_text_line line = rw_text_format(doing, arguments);
  va_end(arguments);
  if (status != RW_DEADLINE_EXCEEDED) {
    rw_error_prefix(error, "%s", line.text);
  } else if (timeout == RW_NEVER) {
    rw_error_prefix(error, "timed out %s", line.text);
  } else {
    rw_error_prefix(error, "timed out after %g s %s", rw_seconds(timeout), line.text);
  }
  return status;
}

static void fill_beat(void *state, rankwire_v1_Beat *beat, upb_Arena *arena) {
  rw_heartbeat_report_fill(&((agent_state *)state)->report, beat, arena);
}

static void on_removed(void *context, const rw_error *reason) {
  const agent_state *state = context;
  rw_client_fail_all(state->client, reason);
  rw_server_fail_all(state->server, reason);
}

static void on_released(void *state, upb_StringView name, uint64_t id) {
  rw_holder_release(&((agent_state *)state)->holder, name, id);
}

static void on_blamed(void *state, const char *text) {
  rw_inspector_log_stack(((agent_state *)state)->inspector, text);
}

static const rw_control_events control_events = {fill_beat, on_removed, on_released, on_blamed};

static void review(rw_timer *timer) {
  const agent_state *state = RW_CONTAINER(timer, agent_state, review);
  rw_client_drop_gone_workers(state->client);
  rw_server_drop_gone_workers(state->server);
}

static void report_workers(void *context, rw_scrape *scrape) {
  const rw_runtime *runtime = context;
  uint32_t counts[RW_LOST + 1] = {0};
  rw_worker_info row;
  for (rw_rank rank = 0; rw_worker_table_by_rank(runtime->workers, rank, &row, NULL) == RW_OK;
       rank++) {
    counts[row.state]++;
  }
  const rw_identity *self = rw_credentials_self(runtime->credentials);
  rw_scrape_workers(scrape, self->tenant, self->job, counts);
}

/* A coordinator in this process counts the losses itself. */
static void count_loss(const agent_state *state) {
  if (state->placement.discovery == RW_DISCOVER_COORDINATOR || state->placement.rank != 0) {
    rw_telemetry_loss(state->runtime->telemetry,
                      rw_credentials_self(state->runtime->credentials)->tenant);
  }
}

static void on_change(void *context, const rw_worker_row *row) {
  agent_state *state = context;
  if (row->info.state == RW_LOST) {
    count_loss(state);
  }
  if (rw_worker_is_gone(row->info.state)) {
    state->in_job.rings.departures++;
    state->in_group.rings.departures++;
    if (state->extension != NULL) {
      state->extension->worker_gone(state->extension, row);
    }
    rw_timer_start(state->runtime->timers, &state->review, 0);
  }
  rw_watchers_publish(state->watchers, row);
}

rw_status rw_agent_watch(rw_agent *agent, rw_change_fn changed, void *context, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  if (changed == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the watcher is NULL");
  }
  rw_watchers_subscribe(agent->state->watchers, changed, context);
  return RW_OK;
}

rw_status rw_agent_progress(rw_agent *agent, const char *name, uint64_t value, rw_error *error) {
  return rw_heartbeat_report_set(&agent->state->report, name, value, error);
}

static rw_status set_identity(rw_runtime *runtime, const rw_placement *placement, rw_error *error) {
  const rw_identity *identity = rw_credentials_self(runtime->credentials);
  if (identity->role != RW_ROLE_WORKER) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "the certificate in %s has the %s role, and an agent needs the worker role",
                   runtime->settings.certs, rw_role_name(identity->role));
  }
  rw_worker_self self = {.incarnation = rw_random_id()};
  rw_text_copy(self.name, sizeof self.name, placement->name);
  if (placement->discovery == RW_DISCOVER_TABLE) {
    RW_TRY(rw_worker_table_digest(runtime->workers, &self.instance, error));
  }
  rw_worker_table_set_self(runtime->workers, &self);
  if (runtime->settings.bulk_port != 0) {
    runtime->settings.bulk_port += RW_MAX(placement->local_rank, 0);
  }
  return rw_runtime_start_telemetry(runtime, RW_MAX(placement->local_rank, 0), error);
}

/* Registered from the start, so that the program can neither take the name nor get its calls. */
static void handle_ring_health(rw_call *call, void *context) {
  rw_extension *extension = ((agent_state *)context)->extension;
  if (extension != NULL) {
    extension->ring_health(extension, call);
  } else {
    rw_call_fail(call, RW_UNAVAILABLE, "this worker has made no communicator");
  }
}

static void init_handle(agent_state *state, rw_agent *handle, rw_worker_table *workers,
                        const char *ring_function) {
  rw_ring_root *root =
      rw_ring_root_create(state->runtime, workers, ring_function, state->client, state->server);
  *handle = (rw_agent){state, workers, {root, .lock = RW_MUTEX(RW_LOCK_RING_COUNTS)}};
}

static void free_rings(rw_rings *rings) {
  rw_ring_root_destroy(rings->root);
  rw_map_clear(&rings->counts);
}

rw_status rw_agent_create(const rw_options *options, rw_agent **agent, rw_error *error) {
  rw_placement placement;
  rw_runtime *runtime = NULL;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_spare_await_assignment(error));
  RW_TRY(rw_placement_resolve(options, &placement, error));
  RW_TRY(rw_runtime_create(options, RW_ROLE_WORKER, &runtime, error));
  rw_status status = set_identity(runtime, &placement, error);
  if (status != RW_OK) {
    rw_runtime_destroy(runtime);
    return status;
  }
  agent_state *created = RW_NEW(agent_state);
  created->runtime = runtime;
  created->placement = placement;
  created->placement.workers = NULL;
  created->server = rw_server_create_on(runtime);
  created->inspector = rw_inspector_create(runtime, rw_server_listener(created->server));
  created->client = rw_client_create_on(runtime);
  created->control = rw_control_create(runtime, &control_events, created);
  created->watchers = rw_watchers_create(runtime->pool);
  rw_heartbeat_report_init(&created->report, created->server, created->client, created->watchers,
                           runtime);
  init_handle(created, &created->in_job, runtime->workers, RW_RING_FUNCTION);
  init_handle(created, &created->in_group, runtime->group_workers, RW_GROUP_RING_FUNCTION);
  rw_holder_init(&created->holder, runtime, created->server);
  created->review.fire = review;
  rw_server_register_internal(created->server, RW_RING_HEALTH_FUNCTION, handle_ring_health,
                              created);
  rw_worker_table_observe(runtime->workers, on_change, created);
  rw_telemetry_add_source(runtime->telemetry, report_workers, runtime);
  *agent = &created->in_job;
  return RW_OK;
}

rw_server *rw_agent_server(rw_agent *agent) { return agent->state->server; }

rw_client *rw_agent_client(rw_agent *agent) { return agent->state->client; }

const rw_worker_table *rw_agent_workers(const rw_agent *agent) { return agent->workers; }

rw_agent *rw_agent_group(rw_agent *agent) {
  return agent->state->placement.group[0] == '\0' ? NULL : &agent->state->in_group;
}

rw_agent *rw_agent_job(rw_agent *agent) { return &agent->state->in_job; }

bool rw_agent_is_group(const rw_agent *agent) { return agent == &agent->state->in_group; }

rw_scope_text rw_agent_scope(const rw_agent *agent) {
  rw_scope_text scope = {""};
  if (rw_agent_is_group(agent)) {
    (void)snprintf(scope.text, sizeof scope.text, " in group \"%s\"",
                   agent->state->placement.group);
  }
  return scope;
}

rw_runtime *rw_agent_runtime(const rw_agent *agent) { return agent->state->runtime; }

const rw_placement *rw_agent_placement(const rw_agent *agent) { return &agent->state->placement; }

rw_control *rw_agent_control(const rw_agent *agent) { return agent->state->control; }

rw_rings *rw_agent_rings(rw_agent *agent) { return &agent->rings; }

rw_holder *rw_agent_holder(rw_agent *agent) { return &agent->state->holder; }

bool rw_agent_is_active(const rw_agent *agent) {
  const agent_state *state = agent->state;
  return state->phase != CREATED && state->phase != STOPPED;
}

bool rw_agent_in_main_thread(const rw_agent *agent) {
  return rw_activity_in_main_thread(agent->state->runtime->activity);
}

rw_extension *rw_agent_extend(rw_agent *agent, rw_extension *extension) {
  rw_extension *present = NULL;
  return atomic_compare_exchange_strong(&agent->state->extension, &present, extension) ? extension
                                                                                       : present;
}

rankwire_v1_Arrival *rw_agent_arrival(const rw_agent *agent, rw_request *request,
                                      rankwire_v1_Arrival_Round round, const char *name) {
  rw_request_init(request);
  rankwire_v1_Arrival *arrival =
      rankwire_v1_Request_mutable_arrival(request->request, request->arena);
  rankwire_v1_Arrival_set_round(arrival, (int32_t)round);
  rankwire_v1_Arrival_set_name(arrival, rw_view(name == NULL ? "" : name));
  rankwire_v1_Arrival_set_generation(arrival, rw_agent_generation(agent));
  rankwire_v1_Arrival_set_own_group(arrival, rw_agent_is_group(agent));
  rankwire_v1_Arrival_set_main_thread(arrival, rw_agent_in_main_thread(agent));
  return arrival;
}

static void send_leave(agent_state *state) {
  if (rw_control_has_joined(state->control)) {
    rw_log(RW_LOG_DEBUG, "%s tells the coordinator that it leaves the job",
           rw_worker_table_self(state->runtime->workers).name);
    rw_request request;
    rw_request_init(&request);
    rankwire_v1_Request_mutable_leave(request.request, request.arena);
    rw_request_send(&request, state->control);
    rw_request_await_answer(&request, 0);
    rw_request_free(&request);
  }
}

/* The server stops before the client, since handlers that drain may still make calls. */
static void stop(agent_state *state, bool orderly) {
  RW_ASSERT(state->phase != STOPPED);
  rw_coordinator *coordinator = state->joined.coordinator;
  rw_control_stop(state->control);
  rw_endpoint_list_destroy(state->joined.endpoint_list);
  if (coordinator != NULL) {
    if (orderly) {
      rw_coordinator_drain(coordinator);
    }
    rw_coordinator_stop(coordinator);
  }
  rw_server_stop(state->server);
  rw_inspector_stop(state->inspector);
  rw_coordinator_destroy(coordinator);
  rw_client_stop(state->client);
  state->phase = STOPPED;
}

static rw_status enter(agent_state *state, agent_phase from, agent_phase to, const char *verb,
                       rw_error *error) {
  static const char *const situations[] = {"has not started", "is starting", "is running already",
                                           "is shutting down", "has stopped: create another"};
  RW_TRY(rw_check_not_forked(error));
  if (rw_pool_is_current(state->runtime->pool)) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "cannot %s an agent from one of its own handlers or callbacks: have another "
                   "thread do it",
                   verb);
  }
  if (!atomic_compare_exchange_strong(&state->phase, &from, to)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "cannot %s an agent that %s", verb,
                   situations[from]);
  }
  return RW_OK;
}

rw_status rw_agent_start(rw_agent *agent, rw_error *error) {
  agent_state *state = agent->state;
  RW_TRY(enter(state, CREATED, STARTING, "start", error));
  rw_activity_start(state->runtime->activity);
  rw_error failure;
  if (rw_agent_join(&state->in_job, &state->joined, &failure) != RW_OK) {
    send_leave(state);
    stop(state, true);
    return rw_fail_with(error, &failure);
  }
  state->phase = RUNNING;
  return RW_OK;
}

/* A handler may start a call and end, and a callback may end a kept call. So the counts, which are
 * read one after the other, are valid only if no call has begun meanwhile. */
static rw_status check_no_calls(void *context, uint64_t *total, rw_error *error) {
  const agent_state *state = context;
  uint64_t before = 0;
  rw_client_activity(state->client, &before);
  rw_server_activity(state->server, &before);
  *total = 0;
  size_t serving = rw_server_activity(state->server, total);
  size_t calling = rw_client_activity(state->client, total);
  if (serving + calling == 0 && before == *total) {
    return RW_OK;
  }
  return rw_fail(error, RW_DEADLINE_EXCEEDED,
                 "this worker is still handling %zu calls, and waiting for %zu of its own", serving,
                 calling);
}

rw_status rw_agent_shutdown(rw_agent *agent, double timeout, rw_error *error) {
  agent_state *state = agent->state;
  rw_time span = RW_NEVER;
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  RW_TRY(enter(state, RUNNING, STOPPING, "shut down", error));
  rw_error failure;
  rw_quiescence calls = {check_no_calls, state, .round = rankwire_v1_Arrival_SETTLE,
                         .client = state->client};
  if (rw_quiescence_await(&state->in_job, &calls, rw_after(span), &failure) != RW_OK) {
    send_leave(state);
    stop(state, true);
    return rw_agent_explain(rw_fail_with(error, &failure), error, span, "shutting down");
  }
  stop(state, true);
  rw_worker_table_complete_all(state->in_job.workers);
  rw_worker_table_complete_all(state->in_group.workers);
  return RW_OK;
}

rw_status rw_agent_leave(rw_agent *agent, rw_error *error) {
  agent_state *state = agent->state;
  RW_TRY(enter(state, RUNNING, STOPPING, "leave with", error));
  if (state->extension != NULL) {
    state->extension->leaving(state->extension);
  }
  send_leave(state);
  stop(state, true);
  return RW_OK;
}

void rw_agent_destroy(rw_agent *agent) {
  if (agent == NULL || rw_is_forked_child()) {
    return;
  }
  agent_state *state = agent->state;
  if (state->phase != STOPPED) {
    stop(state, false);
  }
  if (state->extension != NULL) {
    state->extension->stopped(state->extension);
  }
  rw_worker_table_observe(state->runtime->workers, NULL, NULL);
  rw_telemetry_remove_source(state->runtime->telemetry, state->runtime);
  rw_timer_finish(state->runtime->timers, &state->review);
  rw_timer_finish(state->runtime->heartbeats, &state->report.sampling);
  /* Joins the threads, and so the handlers and callbacks that may still use the parts. */
  rw_runtime_destroy(state->runtime);
  rw_control_destroy(state->control);
  rw_watchers_destroy(state->watchers);
  free(state->inspector);
  free_rings(&state->in_job.rings);
  free_rings(&state->in_group.rings);
  rw_holder_finish(&state->holder);
  if (state->extension != NULL) {
    state->extension->destroy(state->extension);
  }
  rw_client_unref(state->client);
  rw_server_unref(state->server);
  free(state);
}
