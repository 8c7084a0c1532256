/* Creates, ticks and stops a coordinator, and answers the launcher's questions about its one job.
 */
#include "coordinator/service/coordinator.h"

#include "common/membership/heartbeat.h"
#include "common/net/descriptor_limit.h"
#include "coordinator/service/coordinator_internal.h"

static void tick(rw_timer *ticker) {
  rw_coordinator *coordinator = RW_CONTAINER(ticker, rw_coordinator, ticker);
  rw_lock(&coordinator->lock);
  rw_time now = rw_now();
  rw_time period = rw_heartbeat_tick(RW_NEVER);
  if (rw_standby_reason(coordinator) == NULL) {
    period = rw_jobs_tick(coordinator, now);
  } else {
    rw_standby_serve_deferred(coordinator->failover, now);
  }
  rw_worker_streams_tick(coordinator, now);
  rw_unlock(&coordinator->lock);
  rw_timer_start(coordinator->runtime->heartbeats, ticker, rw_after(period));
}

static rw_coordinator *create(rw_runtime *runtime, const rw_job_config *config,
                              const rw_tenancy *tenancy) {
  rw_coordinator *created = RW_NEW(rw_coordinator);
  created->runtime = runtime;
  created->config = *config;
  created->tenancy = tenancy;
  if (tenancy != NULL && config->durable) {
    created->failover = rw_failover_create(tenancy->etcd_quota);
  }
  created->prober = rw_prober_create(runtime->heartbeats, rw_job_driver_probed, created);
  created->ticker.fire = tick;
  rw_fair_share_init(created);
  rw_mutex_init(&created->lock, RW_LOCK_COORDINATOR);
  rw_cond_init(&created->idle);
  TAILQ_INIT(&created->tenants);
  STAILQ_INIT(&created->removals);
  if (tenancy == NULL) {
    rw_coordinator_restart(created);
  }
  tick(&created->ticker);
  rw_telemetry_add_source(runtime->telemetry, rw_query_gauges, created);
  return created;
}

rw_coordinator *rw_coordinator_create_shared(rw_runtime *runtime, const rw_tenancy *tenancy) {
  return create(runtime,
                &(rw_job_config){.reusable = true, .max_value = runtime->settings.max_value},
                tenancy);
}

rw_coordinator *rw_coordinator_create_durable(rw_runtime *runtime, const rw_tenancy *tenancy) {
  rw_job_config config = {
      .reusable = true, .durable = true, .max_value = runtime->settings.max_value};
  return create(runtime, &config, tenancy);
}

rw_status rw_coordinator_create(rw_runtime *runtime, const rw_coordinator_options *options,
                                rw_coordinator **coordinator, rw_error *error) {
  rw_job_config config = {.world_size = options->world_size,
                          .in_rank_zero = options->in_rank_zero,
                          .in_launcher = options->in_launcher,
                          .elastic = options->elastic,
                          .launcher_is_elastic = options->launcher_is_elastic,
                          .max_value = runtime->settings.max_value,
                          .workers = options->workers,
                          .join_timeout = runtime->settings.join_timeout};
  RW_TRY(rw_job_check_world_size(options->world_size, error));
  /* A worker may open a second connection. The limit is the program's, so raise it only on need. */
  if (2 * options->world_size > rw_descriptors_for_connections()) {
    rw_descriptors_raise();
  }
  RW_TRY(rw_descriptors_check(options->world_size, rw_descriptors_for_connections(), error));
  rw_text_copy(config.launch, sizeof config.launch, options->launch == NULL ? "" : options->launch);
  if (options->host_name != NULL) {
    rw_text_copy(config.host_name, sizeof config.host_name, options->host_name);
  }
  if (options->workers != NULL) {
    RW_TRY(rw_worker_table_digest(options->workers, &config.instance, error));
  }
  *coordinator = create(runtime, &config, NULL);
  return RW_OK;
}

void rw_coordinator_attach(rw_coordinator *coordinator, rw_listener *listener) {
  static const rw_method methods[] = {RW_METHOD_ATTEND, RW_METHOD_GET_STATUS, RW_METHOD_LIST_JOBS,
                                      RW_METHOD_REMOVE_JOB, RW_METHOD_EVICT};
  for (size_t i = 0; i < RW_COUNT(methods); i++) {
    rw_listener_route(listener, methods[i], RW_MAX_PART_MESSAGE, rw_worker_streams_serve,
                      coordinator);
  }
}

static rw_usage *usage_of(void *context, const rw_identity *caller) {
  rw_coordinator *coordinator = context;
  rw_lock(&coordinator->lock);
  rw_usage *usage = rw_tenant_of(coordinator, caller->tenant)->usage;
  rw_unlock(&coordinator->lock);
  return usage;
}

rw_listener *rw_coordinator_listener(rw_coordinator *coordinator) {
  if (coordinator->listener == NULL) {
    coordinator->listener = rw_listener_create(coordinator->runtime);
    rw_coordinator_attach(coordinator, coordinator->listener);
    if (coordinator->tenancy != NULL) {
      rw_listener_share(coordinator->listener, coordinator->tenancy->connections, usage_of,
                        coordinator);
    }
  }
  return coordinator->listener;
}

rw_status rw_coordinator_listen(rw_coordinator *coordinator, rw_address *address, rw_error *error) {
  return rw_listener_start(rw_coordinator_listener(coordinator), address, error);
}

void rw_coordinator_restart(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  rw_jobs_start_only(coordinator);
  rw_unlock(&coordinator->lock);
}

static bool ask(rw_coordinator *coordinator, bool (*predicate)(const rw_job *)) {
  rw_lock(&coordinator->lock);
  bool answer = predicate(coordinator->only->job);
  rw_unlock(&coordinator->lock);
  return answer;
}

bool rw_coordinator_has_ended(rw_coordinator *coordinator) {
  return ask(coordinator, rw_job_has_ended);
}

bool rw_coordinator_has_completed(rw_coordinator *coordinator) {
  return ask(coordinator, rw_job_has_completed);
}

bool rw_coordinator_is_lost(rw_coordinator *coordinator, rw_rank started_as) {
  rw_lock(&coordinator->lock);
  bool lost = rw_job_state_of(coordinator->only->job, started_as) == RW_LOST;
  rw_unlock(&coordinator->lock);
  return lost;
}

bool rw_coordinator_is_completed(rw_coordinator *coordinator, rw_rank started_as) {
  rw_lock(&coordinator->lock);
  bool left = rw_job_has_left(coordinator->only->job, started_as);
  rw_unlock(&coordinator->lock);
  return left;
}

void rw_coordinator_abandon(rw_coordinator *coordinator, rw_rank rank) {
  rw_lock(&coordinator->lock);
  rw_job_abandon(coordinator->only->job, rank);
  rw_unlock(&coordinator->lock);
}

void rw_coordinator_expect_no_replacement(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  rw_job_expect_no_replacement(coordinator->only->job);
  rw_unlock(&coordinator->lock);
}

void rw_coordinator_exited(rw_coordinator *coordinator, rw_rank rank, const char *how) {
  rw_lock(&coordinator->lock);
  rw_job_exited(coordinator->only->job, rank, how);
  rw_unlock(&coordinator->lock);
}

rw_rank rw_coordinator_first_lost(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  rw_rank rank = rw_job_first_lost(coordinator->only->job);
  rw_unlock(&coordinator->lock);
  return rank;
}

rw_silence_limits rw_coordinator_limits(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  rw_silence_limits limits = rw_job_limits(coordinator->only->job);
  rw_unlock(&coordinator->lock);
  return limits;
}

static void wait_for_streams(rw_coordinator *coordinator, rw_time deadline) {
  rw_lock(&coordinator->lock);
  while (
      (!LIST_EMPTY(&coordinator->worker_streams) || coordinator->serving_backlog) &&
      rw_pool_wait(coordinator->runtime->pool, &coordinator->idle, &coordinator->lock, deadline)) {
  }
  rw_unlock(&coordinator->lock);
}

void rw_coordinator_drain(rw_coordinator *coordinator) {
  const rw_runtime *runtime = coordinator->runtime;
  rw_time wait = runtime->settings.close_wait;
  /* A worker that an outage has kept from hearing of the job's end would take ours for a loss. */
  if (rw_coordinator_has_completed(coordinator)) {
    wait = RW_MAX(wait, runtime->outage_timeout);
  }
  wait_for_streams(coordinator, rw_after(wait));
}

void rw_coordinator_stop(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  coordinator->stopping = true;
  LIST_EACH (each, &coordinator->worker_streams, worker_streams) {
    rw_stream_finish(each->stream, NULL);
  }
  rw_unlock(&coordinator->lock);
}

void rw_coordinator_destroy(rw_coordinator *coordinator) {
  if (coordinator == NULL) {
    return;
  }
  rw_telemetry_remove_source(coordinator->runtime->telemetry, coordinator);
  rw_timer_finish(coordinator->runtime->heartbeats, &coordinator->ticker);
  rw_coordinator_stop(coordinator);
  rw_listener_destroy(coordinator->listener, rw_after(RW_LISTENER_GRACE));
  wait_for_streams(coordinator, RW_NEVER);
  rw_timer_finish(coordinator->runtime->timers, &coordinator->backlog_timer);
  rw_prober_destroy(coordinator->prober);
  rw_lock(&coordinator->lock);
  rw_jobs_drop_all(coordinator);
  rw_unlock(&coordinator->lock);
  LIST_EACH_SAFE (probe, &coordinator->probes, probes) {
    free(probe);
  }
  TAILQ_EACH_SAFE (tenant, &coordinator->tenants, tenants) {
    rw_usage_unref(tenant->usage);
    free(tenant);
  }
  rw_failover_destroy(coordinator->failover);
  free(coordinator);
}
