/* Changes between standby and leader, and loads and saves all jobs as batches of changes. */
#include "common/grpc/methods.h"
#include "coordinator/core/persistence.h"
#include "coordinator/service/coordinator_internal.h"

static void begin_batch(rw_failover *failover) {
  failover->arena = rw_arena_create();
  failover->next = rankwire_storage_Batch_new(failover->arena);
}

rw_failover *rw_failover_create(uint64_t etcd_quota) {
  rw_failover *failover = RW_NEW(rw_failover);
  failover->etcd_budget = rw_usage_create_etcd_budget(etcd_quota);
  rw_fail(&failover->standby_reason, RW_UNAVAILABLE,
          RW_STANDING_BY ", as it has only just started");
  rw_cond_init(&failover->work);
  TAILQ_INIT(&failover->awaiting_commit);
  TAILQ_INIT(&failover->awaiting_leader);
  begin_batch(failover);
  return failover;
}

void rw_failover_destroy(rw_failover *failover) {
  if (failover != NULL) {
    rw_usage_unref(failover->etcd_budget);
    upb_Arena_Free(failover->arena);
    free(failover);
  }
}

void rw_failover_record_ending(rw_failover *failover, const rw_tenant *tenant, uint64_t instance,
                               const rw_error *removal) {
  if (failover == NULL || !failover->is_leader) {
    return;
  }
  rankwire_storage_Ending *ending =
      rankwire_storage_Batch_add_endings(failover->next, failover->arena);
  rankwire_storage_Ending_set_tenant(ending, rw_view(tenant->name));
  rankwire_storage_Ending_set_instance(ending, instance);
  if (removal != NULL) {
    rw_failure_save(removal, rankwire_storage_Ending_mutable_removal(ending, failover->arena),
                    failover->arena);
  }
}

static void drop_batch(rw_failover *failover) {
  upb_Arena_Free(failover->arena);
  begin_batch(failover);
}

void rw_coordinator_stand_by(rw_coordinator *coordinator, const char *why) {
  rw_failover *failover = coordinator->failover;
  rw_lock(&coordinator->lock);
  rw_fail(&failover->standby_reason, RW_UNAVAILABLE, RW_STANDING_BY ", as %s", why);
  if (failover->is_leader) {
    failover->is_leader = false;
    LIST_EACH (each, &coordinator->worker_streams, worker_streams) {
      rw_commit_queue_forget(each);
      rw_worker_stream_finish(each, &failover->standby_reason);
    }
    drop_batch(failover);
  }
  rw_jobs_drop_all(coordinator);
  rw_unlock(&coordinator->lock);
}

void rw_coordinator_elected(rw_coordinator *coordinator, uint64_t group) {
  rw_coordinator_stand_by(coordinator, "it is still reading the jobs from etcd");
  rw_lock(&coordinator->lock);
  coordinator->config.group = group;
  rw_unlock(&coordinator->lock);
}

static rw_tenant *tenant_named(rw_coordinator *coordinator, upb_StringView given) {
  char name[RW_MAX_NAME + 1];
  rw_view_to_string(name, sizeof name, given);
  return rw_tenant_of(coordinator, name);
}

static void load_ending(rw_coordinator *coordinator, const rankwire_storage_Ending *ending) {
  rw_tenant *tenant = tenant_named(coordinator, rankwire_storage_Ending_tenant(ending));
  uint64_t instance = rankwire_storage_Ending_instance(ending);
  rw_job_driver *driver = rw_jobs_find_run(tenant, instance);
  if (driver != NULL) {
    rw_job_driver_destroy(driver);
  }
  if (rankwire_storage_Ending_has_removal(ending)) {
    rw_error reason;
    rw_failure_restore(rankwire_storage_Ending_removal(ending), &reason);
    rw_jobs_remember_removal(coordinator, tenant, instance, &reason);
  }
}

static rw_status name_job(const rw_job_driver *driver, rw_status status, rw_error *error) {
  if (status != RW_OK) {
    rw_error_prefix(error, "job \"%s\" of tenant \"%s\"", driver->name, driver->tenant->name);
  }
  return status;
}

static rw_status load_job(rw_coordinator *coordinator, const rankwire_storage_Job *saved,
                          rw_error *error) {
  RW_ASSERT(!coordinator->failover->is_leader);
  rw_tenant *tenant = tenant_named(coordinator, rankwire_storage_Job_tenant(saved));
  uint64_t instance = rankwire_storage_Job_instance(saved);
  int32_t world_size = rankwire_storage_Job_world_size(saved);
  rw_job_driver *driver = rw_jobs_find_run(tenant, instance);
  if (world_size < 1 || world_size > RW_MAX_WORLD) {
    return rw_fail(error, RW_DATA_LOSS, "a job has %d workers", world_size);
  }
  if (driver == NULL) {
    char name[RW_MAX_NAME + 1];
    rw_view_to_string(name, sizeof name, rankwire_storage_Job_name(saved));
    driver = rw_job_driver_create(coordinator, tenant, name, rankwire_storage_Job_launch(saved),
                                  world_size, instance);
  }
  return name_job(driver, rw_job_restore(driver->job, saved, error), error);
}

rw_status rw_coordinator_load(rw_coordinator *coordinator, upb_StringView batch, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  const rankwire_storage_Batch *parsed = rankwire_storage_Batch_parse_ex(
      batch.data, batch.size, NULL, kUpb_DecodeOption_AliasString, arena);
  if (parsed == NULL) {
    upb_Arena_Free(arena);
    return rw_fail(error, RW_DATA_LOSS, "it is no rankwire.storage.Batch");
  }
  rw_lock(&coordinator->lock);
  size_t count = 0;
  const rankwire_storage_Ending *const *endings = rankwire_storage_Batch_endings(parsed, &count);
  for (size_t i = 0; i < count; i++) {
    load_ending(coordinator, endings[i]);
  }
  rw_status status = RW_OK;
  const rankwire_storage_Job *const *jobs = rankwire_storage_Batch_jobs(parsed, &count);
  for (size_t i = 0; i < count && status == RW_OK; i++) {
    status = load_job(coordinator, jobs[i], error);
  }
  rw_unlock(&coordinator->lock);
  upb_Arena_Free(arena);
  return status;
}

rw_status rw_coordinator_lead(rw_coordinator *coordinator, rw_error *error) {
  rw_status status = RW_OK;
  rw_lock(&coordinator->lock);
  for (rw_job_driver *each = rw_jobs_next(coordinator, NULL); each != NULL && status == RW_OK;
       each = rw_jobs_next(coordinator, each)) {
    status = name_job(each, rw_job_resume(each->job, error), error);
  }
  if (status == RW_OK) {
    coordinator->failover->is_leader = true;
    coordinator->failover->committing_since = RW_NEVER;
    rw_standby_serve_deferred(coordinator->failover, RW_NEVER);
  }
  rw_unlock(&coordinator->lock);
  return status;
}

int32_t rw_coordinator_workers(rw_coordinator *coordinator) {
  uint64_t workers = 0;
  rw_lock(&coordinator->lock);
  for (const rw_job_driver *each = rw_jobs_next(coordinator, NULL); each != NULL;
       each = rw_jobs_next(coordinator, each)) {
    workers += rw_usage_used(each->usage, RW_QUOTA_WORKERS);
  }
  rw_unlock(&coordinator->lock);
  return (int32_t)RW_MIN(workers, (uint64_t)RW_MAX_WORLD);
}

void rw_coordinator_await_work(rw_coordinator *coordinator, rw_time deadline) {
  rw_failover *failover = coordinator->failover;
  rw_lock(&coordinator->lock);
  while (!failover->awaited && rw_cond_wait_until(&failover->work, &coordinator->lock, deadline)) {
  }
  rw_unlock(&coordinator->lock);
}

static void save_jobs(rw_coordinator *coordinator, bool whole) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_failover *failover = coordinator->failover;
  for (rw_job_driver *each = rw_jobs_next(coordinator, NULL); each != NULL;
       each = rw_jobs_next(coordinator, each)) {
    if (whole || rw_job_has_changed(each->job)) {
      rankwire_storage_Job *saved =
          rankwire_storage_Batch_add_jobs(failover->next, failover->arena);
      rankwire_storage_Job_set_tenant(saved, rw_view(each->tenant->name));
      rankwire_storage_Job_set_name(saved, rw_view(each->name));
      rw_job_save(each->job, whole, saved, failover->arena);
    }
  }
}

rw_status rw_coordinator_save(rw_coordinator *coordinator, bool whole, rw_buffer **batch,
                              bool *awaited, rw_error *error) {
  rw_failover *failover = coordinator->failover;
  rw_lock(&coordinator->lock);
  if (whole) {
    drop_batch(failover);
    STAILQ_EACH (each, &coordinator->removals, removals) {
      rw_failover_record_ending(failover, each->tenant, each->instance, &each->reason);
    }
  }
  save_jobs(coordinator, whole);
  upb_StringView bytes;
  bytes.data = rankwire_storage_Batch_serialize(failover->next, failover->arena, &bytes.size);
  *batch = rw_buffer_from_arena(bytes, failover->arena);
  begin_batch(failover);
  failover->batches++;
  failover->committing_since = rw_now();
  *awaited = failover->awaited;
  failover->awaited = false;
  rw_unlock(&coordinator->lock);
  return bytes.data != NULL
             ? RW_OK
             : rw_fail(error, RW_RESOURCE_EXHAUSTED, "the jobs' changes are too large to encode");
}

void rw_coordinator_committed(rw_coordinator *coordinator) {
  rw_lock(&coordinator->lock);
  for (rw_job_driver *each = rw_jobs_next(coordinator, NULL); each != NULL;
       each = rw_jobs_next(coordinator, each)) {
    rw_job_committed(each->job);
  }
  coordinator->failover->committing_since = RW_NEVER;
  rw_commit_queue_release(coordinator->failover);
  rw_unlock(&coordinator->lock);
}
