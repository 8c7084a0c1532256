/* Creates and destroys a runtime's parts, and frees unused payload memory once a second. */
#include "common/runtime/runtime.h"

#include "common/base/block_cache.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/membership/worker_table.h"
#include "common/runtime/grpc_lifetime.h"
#include "common/transport/shm/segment.h"

static void discard(rw_task *task) {
  rw_shm_trim();
  RW_CONTAINER(task, rw_runtime, discarding)->discards = false;
}

static void trim(rw_timer *timer) {
  rw_runtime *runtime = RW_CONTAINER(timer, rw_runtime, trimming);
  rw_block_cache_trim();
  if (rw_shm_needs_trim() && !atomic_exchange(&runtime->discards, true)) {
    rw_pool_submit(runtime->pool, RW_TASK_CALLBACK, &runtime->discarding);
  }
  rw_timer_start(runtime->timers, timer, rw_after(RW_SECOND));
}

static rw_status claim_metrics_address(rw_runtime *runtime, int port_offset, rw_error *error) {
  rw_endpoint metrics = runtime->settings.metrics;
  int port = metrics.port + port_offset;
  if (port < 1 || port > UINT16_MAX) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the metrics are set to %s, which gives this process the port %d: choose one "
                   "that leaves room for each local rank above it, and for `rankwire run` below",
                   rw_endpoint_format(&metrics).text, port);
  }
  metrics.port = (uint16_t)port;
  rw_address address;
  rw_error cause;
  if (rw_endpoint_resolve(&metrics, &address, &cause) != RW_OK) {
    return rw_fail(error, cause.code, "cannot serve metrics: %s", cause.message);
  }
  runtime->scrapes = (rw_socket_claim){.address = address, .listening = true};
  rw_sockets_claim(&runtime->scrapes);
  return RW_OK;
}

rw_status rw_runtime_start_telemetry(rw_runtime *runtime, int port_offset, rw_error *error) {
  const rw_address *metrics = NULL;
  if (runtime->settings.metrics.host[0] != '\0') {
    RW_TRY(claim_metrics_address(runtime, port_offset, error));
    metrics = &runtime->scrapes.address;
  }
  return rw_telemetry_create(metrics, runtime->settings.audit_log, runtime->credentials,
                             &runtime->telemetry, error);
}

static rw_status create_parts(rw_runtime *runtime, const rw_worker_table *workers, rw_role role,
                              rw_error *error) {
  if (workers != NULL) {
    RW_TRY(rw_worker_table_copy(runtime->workers, workers, error));
  }
  RW_TRY(rw_credentials_load(&runtime->settings, role, &runtime->credentials, error));
  RW_TRY(rw_timers_create("rw-timers", &runtime->timers, error));
  RW_TRY(rw_timers_create("rw-heartbeat", &runtime->heartbeats, error));
  if (role == RW_ROLE_WORKER) {
    RW_TRY(rw_timers_create("rw-control", &runtime->control, error));
  }
  RW_TRY(rw_pool_create(runtime->settings.threads, runtime->timers, &runtime->pool, error));
  runtime->shm_poller = rw_shm_poller_create(runtime->pool);
  runtime->bulk_poller = rw_bulk_poller_create(runtime->timers);
  runtime->discarding.run = discard;
  runtime->trimming.fire = trim;
  trim(&runtime->trimming);
  return role == RW_ROLE_COORDINATOR ? rw_runtime_start_telemetry(runtime, 0, error) : RW_OK;
}

rw_status rw_runtime_create(const rw_options *options, rw_role role, rw_runtime **runtime,
                            rw_error *error) {
  rw_options complete;
  rw_settings settings;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_options_complete(options, &complete, error));
  RW_TRY(rw_settings_resolve(&complete, &settings, error));
  RW_TRY(rw_grpc_acquire(error));
  rw_runtime *created = RW_NEW(rw_runtime);
  created->settings = settings;
  created->job_timeout = settings.heartbeat_timeout;
  created->outage_timeout = settings.outage_timeout;
  rw_settings_cleanse(&settings);
  rw_mutex_init(&created->unread.lock, RW_LOCK_UNREAD_SOCKETS);
  created->activity = rw_activity_create();
  created->workers = rw_worker_table_create();
  created->group_workers = rw_worker_table_create();
  rw_status status = create_parts(created, complete.workers, role, error);
  if (status != RW_OK) {
    rw_runtime_destroy(created);
    return status;
  }
  *runtime = created;
  return RW_OK;
}

rw_bulk_options rw_runtime_bulk_options(const rw_runtime *runtime, const rw_address *server) {
  return (rw_bulk_options){runtime->bulk_poller, server,
                           !rw_credentials_insecure(runtime->credentials),
                           runtime->settings.queue_bytes};
}

rw_time rw_runtime_delivery_timeout(const rw_runtime *runtime) {
  return RW_MAX(runtime->outage_timeout + runtime->job_timeout, runtime->settings.connect_timeout);
}

rw_status rw_runtime_check_role(const rw_runtime *runtime, rw_role needed, rw_error *error) {
  rw_role role = rw_credentials_self(runtime->credentials)->role;
  if (role == needed) {
    return RW_OK;
  }
  return rw_fail(error, RW_PERMISSION_DENIED,
                 "the certificate in %s has the %s role, and this takes the %s role: get one with "
                 "`rankwire certs issue --role %s`, or from whoever issued it",
                 runtime->settings.certs, rw_role_name(role), rw_role_name(needed),
                 rw_role_name(needed));
}

void rw_runtime_destroy(rw_runtime *runtime) {
  if (runtime == NULL) {
    return;
  }
  if (runtime->pool != NULL) {
    rw_timer_finish(runtime->timers, &runtime->trimming);
  }
  rw_pool_destroy(runtime->pool);
  rw_bulk_poller_destroy(runtime->bulk_poller);
  rw_shm_poller_destroy(runtime->shm_poller);
  rw_timers_destroy(runtime->control);
  rw_timers_destroy(runtime->heartbeats);
  rw_timers_destroy(runtime->timers);
  rw_unread_sockets_clear(&runtime->unread);
  rw_telemetry_destroy(runtime->telemetry);
  if (runtime->scrapes.address.port != 0) {
    rw_sockets_drop(&runtime->scrapes);
  }
  if (runtime->credentials != NULL) {
    rw_credentials_destroy(runtime->credentials);
  }
  rw_activity_unref(runtime->activity);
  rw_worker_table_destroy(runtime->workers);
  rw_worker_table_destroy(runtime->group_workers);
  rw_settings_cleanse(&runtime->settings);
  free(runtime);
  rw_grpc_release();
}
