#include "common/runtime/runtime.h"

#include "common/base/block_cache.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/membership/worker_table.h"
#include "common/runtime/grpc_lifetime.h"
#include "common/transport/shm/segment.h"

static void discard(rw_task *task) {
  rw_segments_trim();
  RW_CONTAINER(task, rw_node, discarding)->discards = false;
}

static void trim(rw_timer *timer) {
  rw_node *node = RW_CONTAINER(timer, rw_node, trimming);
  rw_block_cache_trim();
  if (rw_segments_need_trim() && !atomic_exchange(&node->discards, true)) {
    rw_pool_submit(node->pool, RW_TASK_CALLBACK, &node->discarding);
  }
  rw_timer_start(node->timers, timer, rw_after(RW_SECOND));
}

static rw_status claim_metrics_address(rw_node *node, int port_offset, rw_error *error) {
  rw_endpoint metrics = node->settings.metrics;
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
  node->scrapes = (rw_socket_claim){.address = address, .listening = true};
  rw_sockets_claim(&node->scrapes);
  return RW_OK;
}

rw_status rw_node_observe(rw_node *node, int port_offset, rw_error *error) {
  const rw_address *metrics = NULL;
  if (node->settings.metrics.host[0] != '\0') {
    RW_TRY(claim_metrics_address(node, port_offset, error));
    metrics = &node->scrapes.address;
  }
  return rw_telemetry_create(metrics, node->settings.audit_log, node->credentials, &node->telemetry,
                             error);
}

static rw_status equip(rw_node *node, const rw_worker_table *workers, rw_role role,
                       rw_error *error) {
  if (workers != NULL) {
    RW_TRY(rw_worker_table_copy(node->workers, workers, error));
  }
  RW_TRY(rw_credentials_load(&node->settings, role, &node->credentials, error));
  RW_TRY(rw_timers_create("rw-timers", &node->timers, error));
  RW_TRY(rw_timers_create("rw-heartbeat", &node->heartbeats, error));
  RW_TRY(rw_pool_create(node->settings.threads, node->timers, &node->pool, error));
  node->switchboard = rw_switchboard_create(node->pool);
  node->discarding.run = discard;
  node->trimming.fire = trim;
  trim(&node->trimming);
  return role == RW_ROLE_COORDINATOR ? rw_node_observe(node, 0, error) : RW_OK;
}

rw_status rw_node_create(const rw_options *options, rw_role role, rw_node **node, rw_error *error) {
  rw_options complete;
  rw_settings settings;
  RW_TRY(rw_runtime_check(error));
  RW_TRY(rw_options_complete(options, &complete, error));
  RW_TRY(rw_settings_resolve(&complete, &settings, error));
  RW_TRY(rw_runtime_acquire(error));
  rw_node *created = RW_NEW(rw_node);
  created->settings = settings;
  created->patience = settings.heartbeat_timeout;
  rw_settings_cleanse(&settings);
  created->workers = rw_worker_table_create();
  rw_status status = equip(created, complete.workers, role, error);
  if (status != RW_OK) {
    rw_node_destroy(created);
    return status;
  }
  *node = created;
  return RW_OK;
}

void rw_node_destroy(rw_node *node) {
  if (node == NULL) {
    return;
  }
  if (node->pool != NULL) {
    rw_timer_finish(node->timers, &node->trimming);
  }
  rw_pool_destroy(node->pool);
  rw_switchboard_destroy(node->switchboard);
  rw_timers_destroy(node->heartbeats);
  rw_timers_destroy(node->timers);
  rw_telemetry_destroy(node->telemetry);
  if (node->scrapes.address.port != 0) {
    rw_sockets_drop(&node->scrapes);
  }
  if (node->credentials != NULL) {
    rw_credentials_destroy(node->credentials);
  }
  rw_worker_table_destroy(node->workers);
  rw_settings_cleanse(&node->settings);
  free(node);
  rw_runtime_release();
}
