/* The life of an agent. */
#include "agent/state.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/server.h"

rw_status rw_agent_explain(rw_error *error, const char *doing, rw_time timeout) {
  if (error->code != RW_DEADLINE_EXCEEDED) {
    rw_error_prefix(error, "%s", doing);
  } else if (timeout == RW_NEVER) {
    rw_error_prefix(error, "timed out %s", doing);
  } else {
    rw_error_prefix(error, "timed out after %g s %s", rw_seconds(timeout), doing);
  }
  return error->code;
}

static void review(rw_timer *timer) {
  rw_agent *agent = RW_CONTAINER(timer, rw_agent, review);
  rw_error removal;
  if (rw_control_check_removal(agent->control, &removal) != RW_OK) {
    rw_client_bar(agent->client, &removal);
    rw_server_bar(agent->server, &removal);
  }
  rw_client_review(agent->client);
  rw_server_review(agent->server);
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
static void count_loss(const rw_agent *agent) {
  if (agent->placement.discovery == RW_DISCOVER_COORDINATOR || agent->placement.rank != 0) {
    rw_telemetry_loss(agent->runtime->telemetry,
                      rw_credentials_self(agent->runtime->credentials)->tenant);
  }
}

static void on_change(void *context, const rw_worker_row *row) {
  rw_agent *agent = context;
  if (row->info.state == RW_LOST) {
    count_loss(agent);
  }
  if (rw_worker_is_gone(row->info.state)) {
    agent->departures++;
    if (agent->extension != NULL) {
      agent->extension->worker_gone(agent->extension, row);
    }
    rw_timer_start(agent->runtime->timers, &agent->review, 0);
  }
  rw_watchers_publish(agent->watchers, row);
}

rw_status rw_agent_watch(rw_agent *agent, rw_change_fn changed, void *context, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  if (changed == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the watcher is NULL");
  }
  rw_watchers_subscribe(agent->watchers, changed, context);
  return RW_OK;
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
  return rw_runtime_observe(runtime, RW_MAX(placement->local_rank, 0), error);
}

static void serve_rings(rw_agent *agent) {
  agent->ring_root = rw_ring_root_create(agent->runtime, agent->client);
  rw_mutex_init(&agent->ring_counts.lock, RW_LOCK_RING_COUNTS);
  /* A new server has no function that this could clash with. */
  rw_server_register_internal(agent->server, RW_RING_FUNCTION, rw_ring_root_handle,
                              agent->ring_root);
}

rw_status rw_agent_create(const rw_options *options, rw_agent **agent, rw_error *error) {
  rw_placement placement;
  rw_runtime *runtime = NULL;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_placement_resolve(options, &placement, error));
  RW_TRY(rw_runtime_create(options, RW_ROLE_WORKER, &runtime, error));
  rw_status status = set_identity(runtime, &placement, error);
  if (status != RW_OK) {
    rw_runtime_destroy(runtime);
    return status;
  }
  rw_agent *created = RW_NEW(rw_agent);
  created->runtime = runtime;
  created->placement = placement;
  created->placement.workers = NULL;
  created->server = rw_server_create_on(runtime);
  created->client = rw_client_create_on(runtime);
  created->control = rw_control_create(runtime, rw_agent_fill_beat, created);
  created->watchers = rw_watchers_create(runtime->pool);
  created->store.agent = created;
  rw_mutex_init(&created->heartbeat_report.lock, RW_LOCK_HEARTBEAT_REPORT);
  created->review.fire = review;
  serve_rings(created);
  rw_worker_table_observe(runtime->workers, on_change, created);
  rw_telemetry_add_source(runtime->telemetry, report_workers, runtime);
  *agent = created;
  return RW_OK;
}

rw_server *rw_agent_server(rw_agent *agent) { return agent->server; }

rw_client *rw_agent_client(rw_agent *agent) { return agent->client; }

const rw_worker_table *rw_agent_workers(const rw_agent *agent) { return agent->runtime->workers; }

rw_extension *rw_agent_extension(const rw_agent *agent) { return agent->extension; }

void rw_agent_extend(rw_agent *agent, rw_extension *extension) { agent->extension = extension; }

static void send_leave(rw_agent *agent) {
  if (rw_control_has_joined(agent->control)) {
    rw_time patience = 2 * agent->runtime->patience;
    rw_request pending;
    rw_request_init(&pending);
    rankwire_v1_Request_mutable_leave(pending.request, pending.arena);
    rw_request_post(&pending, agent->control);
    rw_request_wait(&pending, rw_after(patience));
    rw_request_free(&pending);
  }
}

/* The server stops before the client, since handlers that drain may still make calls. */
static void stop(rw_agent *agent, bool orderly) {
  rw_control_stop(agent->control);
  rw_endpoint_list_destroy(agent->endpoint_list);
  agent->endpoint_list = NULL;
  if (agent->coordinator != NULL) {
    if (orderly) {
      rw_coordinator_drain(agent->coordinator);
    }
    rw_coordinator_stop(agent->coordinator);
  }
  rw_server_stop(agent->server);
  rw_coordinator_destroy(agent->coordinator);
  agent->coordinator = NULL;
  rw_client_stop(agent->client);
  agent->phase = RW_AGENT_STOPPED;
}

static rw_status enter(rw_agent *agent, rw_agent_phase from, rw_agent_phase to, const char *verb,
                       rw_error *error) {
  static const char *const situations[] = {"has not started", "is starting", "is running already",
                                           "is shutting down", "has stopped: create another"};
  RW_TRY(rw_check_not_forked(error));
  if (rw_pool_is_current(agent->runtime->pool)) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "cannot %s an agent from one of its own handlers or callbacks: have another "
                   "thread do it",
                   verb);
  }
  if (!atomic_compare_exchange_strong(&agent->phase, &from, to)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "cannot %s an agent that %s", verb,
                   situations[from]);
  }
  return RW_OK;
}

rw_status rw_agent_start(rw_agent *agent, rw_error *error) {
  RW_TRY(enter(agent, RW_AGENT_CREATED, RW_AGENT_STARTING, "start", error));
  agent->main_thread = pthread_self();
  rw_error failure;
  if (rw_agent_join(agent, &failure) != RW_OK) {
    send_leave(agent);
    stop(agent, true);
    return rw_fail_with(error, &failure);
  }
  agent->phase = RW_AGENT_RUNNING;
  return RW_OK;
}

static void mark_all_completed(rw_worker_table *workers) {
  rw_worker_table_observe(workers, NULL, NULL);
  rw_worker_row row;
  for (rw_rank rank = 0; rw_worker_table_find(workers, NULL, rank, &row, NULL) == RW_OK; rank++) {
    row.info.state = RW_COMPLETED;
    rw_worker_table_update(workers, &row);
  }
}

rw_status rw_agent_shutdown(rw_agent *agent, double timeout, rw_error *error) {
  rw_time span = RW_NEVER;
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  RW_TRY(enter(agent, RW_AGENT_RUNNING, RW_AGENT_STOPPING, "shut down", error));
  rw_error failure;
  if (rw_agent_settle(agent, span, &failure) != RW_OK) {
    send_leave(agent);
    stop(agent, true);
    rw_agent_explain(&failure, "shutting down", span);
    return rw_fail_with(error, &failure);
  }
  stop(agent, true);
  mark_all_completed(agent->runtime->workers);
  return RW_OK;
}

rw_status rw_agent_leave(rw_agent *agent, rw_error *error) {
  RW_TRY(enter(agent, RW_AGENT_RUNNING, RW_AGENT_STOPPING, "leave with", error));
  if (agent->extension != NULL) {
    agent->extension->leaving(agent->extension);
  }
  send_leave(agent);
  stop(agent, true);
  return RW_OK;
}

void rw_agent_destroy(rw_agent *agent) {
  if (agent == NULL || rw_is_forked_child()) {
    return;
  }
  if (agent->phase != RW_AGENT_STOPPED) {
    stop(agent, false);
  }
  if (agent->extension != NULL) {
    agent->extension->stopped(agent->extension);
  }
  rw_worker_table_observe(agent->runtime->workers, NULL, NULL);
  rw_telemetry_remove_source(agent->runtime->telemetry, agent->runtime);
  rw_timer_finish(agent->runtime->timers, &agent->review);
  /* Joins the threads, and so the handlers and callbacks that may still use the parts. */
  rw_runtime_destroy(agent->runtime);
  rw_control_destroy(agent->control);
  rw_watchers_destroy(agent->watchers);
  rw_ring_root_destroy(agent->ring_root);
  if (agent->extension != NULL) {
    agent->extension->destroy(agent->extension);
  }
  if (agent->ring_counts.arena != NULL) {
    upb_Arena_Free(agent->ring_counts.arena);
  }
  rw_client_unref(agent->client);
  rw_server_unref(agent->server);
  free(agent);
}
