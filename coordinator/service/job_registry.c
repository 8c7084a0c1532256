/* Finds or creates the job that a Hello is for, ticks the jobs, and removes those that have ended.
 */
#include <string.h>

#include "common/base/random.h"
#include "common/membership/heartbeat.h"
#include "common/net/descriptor_limit.h"
#include "coordinator/service/coordinator_internal.h"

/* A worker that was cut off meanwhile has this long to come back and hear of its job's removal. */
static const rw_time removal_memory = 600 * RW_SECOND;
/* No tenant's heartbeat timeout makes every job tick more often than this. */
static const rw_time shortest_tick = 5 * RW_MILLISECOND;

static void record(const rw_job_driver *driver, rw_job_event event) {
  rw_telemetry_job(driver->coordinator->runtime->telemetry, event, driver->tenant->name,
                   driver->name);
}

static rw_job_driver *create(rw_coordinator *coordinator, rw_tenant *tenant, const char *name,
                             upb_StringView launch, int32_t world_size) {
  const rw_job_config *config = &coordinator->config;
  rw_job_driver *driver =
      rw_job_driver_create(coordinator, tenant, name, launch, world_size,
                           config->workers == NULL ? rw_random_id() : config->instance);
  record(driver, RW_JOB_CREATED);
  return driver;
}

static void collect(rw_job_driver *driver) {
  record(driver, RW_JOB_COLLECTED);
  rw_failover_record_ending(driver->coordinator->failover, driver->tenant, driver->instance, NULL);
  rw_job_driver_destroy(driver);
}

void rw_jobs_start_only(rw_coordinator *coordinator) {
  RW_ASSERT_HELD(&coordinator->lock);
  const rw_identity *self = rw_credentials_self(coordinator->runtime->credentials);
  if (coordinator->only != NULL) {
    rw_job_driver_destroy(coordinator->only);
  }
  coordinator->only = create(coordinator, rw_tenant_of(coordinator, self->tenant), self->job,
                             rw_view(coordinator->config.launch), coordinator->config.world_size);
}

void rw_jobs_remember_removal(rw_coordinator *coordinator, const rw_tenant *tenant,
                              uint64_t instance, const rw_error *reason) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_removal *removal = RW_NEW(rw_removal);
  *removal = (rw_removal){tenant, instance, rw_after(removal_memory), *reason, {0}};
  STAILQ_INSERT_TAIL(&coordinator->removals, removal, removals);
}

void rw_job_driver_remove(rw_job_driver *driver, const rw_worker_stream *admin,
                          const rw_error *reason) {
  rw_coordinator *coordinator = driver->coordinator;
  rw_jobs_remember_removal(coordinator, driver->tenant, driver->instance, reason);
  rw_failover_record_ending(coordinator->failover, driver->tenant, driver->instance, reason);
  rw_telemetry_removal(coordinator->runtime->telemetry, driver->tenant->name, driver->name,
                       admin == NULL ? NULL : &admin->caller,
                       admin == NULL ? NULL : &admin->job_stream.certificate,
                       admin == NULL ? NULL : &admin->job_stream.origin, reason->message);
  rw_job_announce_removal(driver->job, reason);
  if (driver == coordinator->only) {
    rw_jobs_start_only(coordinator);
  } else {
    rw_job_driver_destroy(driver);
  }
}

rw_job_driver *rw_jobs_find_run(const rw_tenant *tenant, uint64_t instance) {
  rw_job_driver *each = TAILQ_FIRST(&tenant->jobs);
  while (each != NULL && each->instance != instance) {
    each = TAILQ_NEXT(each, jobs);
  }
  return each;
}

/* Fails for a worker whose job is kept by other coordinators. Those may yet answer, so the worker
 * is to try again. */
static rw_status check_group(const rw_worker_stream *from, const rankwire_v1_Hello *hello,
                             rw_error *error) {
  uint64_t group = rankwire_v1_Hello_group(hello);
  if (group == 0 || group == from->coordinator->config.group ||
      rw_jobs_find_run(from->tenant, rankwire_v1_Hello_instance(hello)) != NULL) {
    return RW_OK;
  }
  return rw_fail(error, RW_UNAVAILABLE,
                 "one does not have the --etcd and --etcd-prefix that the job is kept under");
}

const rw_error *rw_jobs_removal(const rw_worker_stream *from, uint64_t instance) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  STAILQ_EACH (each, &from->coordinator->removals, removals) {
    if (each->tenant == from->tenant && each->instance == instance) {
      return &each->reason;
    }
  }
  return NULL;
}

static rw_status check_room(rw_tenant *tenant, int32_t world_size, rw_error *error) {
  RW_TRY(rw_usage_check(tenant->usage, RW_QUOTA_JOBS, 1, error));
  return rw_usage_check(tenant->usage, RW_QUOTA_WORKERS, (uint64_t)world_size, error);
}

/* Jobs that have ended are kept only for their status, so they are collected first. */
static rw_status make_room(rw_tenant *tenant, int32_t world_size, rw_error *error) {
  RW_TRY(rw_job_check_world_size(world_size, error));
  TAILQ_EACH_SAFE (each, &tenant->jobs, jobs) {
    if (rw_job_is_empty(each->job) && check_room(tenant, world_size, NULL) != RW_OK) {
      collect(each);
    }
  }
  return check_room(tenant, world_size, error);
}

/* The jobs that have the name which a Hello gives. */
typedef struct namesakes {
  rw_job_driver *own;       /* the one that it has joined; else the running one of its launch */
  rw_job_driver *requested; /* a running one of another launch, which it asks to join */
  int requested_count;
  rw_job_driver *ended; /* one that has ended, and that it does not supersede */
} namesakes;

static namesakes find_namesakes(const rw_tenant *tenant, const char *name,
                                const rankwire_v1_Hello *hello) {
  namesakes found = {0};
  TAILQ_EACH (each, &tenant->jobs, jobs) {
    if (strcmp(each->name, name) != 0) {
      continue;
    }
    if (each->instance == rankwire_v1_Hello_instance(hello) || rw_job_knows(each->job, hello)) {
      return (namesakes){.own = each};
    }
    if (rw_job_is_empty(each->job)) {
      found.ended = rw_job_is_superseded_by(each->job, hello) ? found.ended : each;
    } else if (rw_view_equals(rankwire_v1_Hello_launch(hello), rw_job_launch(each->job))) {
      found.own = each;
    } else if (rw_job_is_requested_by(each->job, hello)) {
      found.requested = each;
      found.requested_count++;
    }
  }
  return found;
}

void rw_jobs_collect_ended(rw_tenant *tenant, const char *name) {
  TAILQ_EACH_SAFE (each, &tenant->jobs, jobs) {
    if (strcmp(each->name, name) == 0 && rw_job_is_empty(each->job)) {
      collect(each);
    }
  }
}

/* Checks the name of a job or a launch, and copies it to `name`. */
static rw_status read_scope(const char *what, upb_StringView given, char *name, rw_error *error) {
  RW_TRY(rw_name_check(what, given.data, given.size, error));
  rw_view_to_string(name, RW_MAX_NAME + 1, given);
  return rw_scope_check(what, name, error);
}

static rw_status find_shared(const rw_worker_stream *from, const rankwire_v1_Hello *hello,
                             rw_job_driver **driver, rw_error *error) {
  char name[RW_MAX_NAME + 1];
  char launch[RW_MAX_NAME + 1];
  RW_TRY(read_scope("job", rankwire_v1_Hello_job(hello), name, error));
  RW_TRY(rw_access_check_scope(&from->caller, from->tenant->name, name, error));
  if (rankwire_v1_Hello_launch(hello).size > 0) {
    RW_TRY(read_scope("launch", rankwire_v1_Hello_launch(hello), launch, error));
  }
  namesakes found = find_namesakes(from->tenant, name, hello);
  if (found.own == NULL && found.requested_count > 1 && rankwire_v1_Hello_instance(hello) == 0) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "%d running jobs are called \"%s\": set RANKWIRE_LAUNCH to the launch of the one "
        "to join, which `rankwire status --list` shows",
        found.requested_count, name);
  }
  *driver = found.requested != NULL ? found.requested : found.ended;
  *driver = found.own != NULL ? found.own : *driver;
  if (*driver != NULL) {
    return RW_OK;
  }
  if (rankwire_v1_Hello_instance(hello) != 0) {
    return rw_fail(error, RW_ABORTED,
                   "the coordinator no longer has this run of job \"%s\": restart the job", name);
  }
  rw_jobs_collect_ended(from->tenant, name);
  RW_TRY(make_room(from->tenant, rankwire_v1_Hello_world_size(hello), error));
  int connections = from->coordinator->tenancy->connections;
  RW_TRY(rw_descriptors_check(rankwire_v1_Hello_world_size(hello),
                              connections > 0 ? connections : rw_descriptors_for_connections(),
                              error));
  *driver = create(from->coordinator, from->tenant, name, rankwire_v1_Hello_launch(hello),
                   rankwire_v1_Hello_world_size(hello));
  return RW_OK;
}

rw_status rw_jobs_find(const rw_worker_stream *from, const rankwire_v1_Hello *hello,
                       rw_job_driver **driver, rw_error *error) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  rw_coordinator *coordinator = from->coordinator;
  RW_TRY(check_group(from, hello, error));
  if (coordinator->tenancy != NULL) {
    return find_shared(from, hello, driver, error);
  }
  RW_TRY(rw_access_check_job(rankwire_v1_Hello_job(hello),
                             rw_credentials_self(coordinator->runtime->credentials), error));
  if (!coordinator->config.in_rank_zero && rw_job_has_ended(coordinator->only->job) &&
      rankwire_v1_Hello_instance(hello) == 0 && !rankwire_v1_Hello_join_running(hello)) {
    rw_jobs_start_only(coordinator);
  }
  *driver = coordinator->only;
  return RW_OK;
}

static void collect_if_due(rw_job_driver *driver, rw_time now) {
  if (!rw_job_is_empty(driver->job)) {
    driver->empty_since = RW_NEVER;
  } else if (driver->empty_since == RW_NEVER) {
    driver->empty_since = now;
    rw_job_clear_store(driver->job);
  } else if (now - driver->empty_since >= driver->coordinator->tenancy->keep_ended) {
    collect(driver);
  }
}

static void forget_removals(rw_coordinator *coordinator, rw_time now) {
  rw_removal *oldest = NULL;
  while ((oldest = STAILQ_FIRST(&coordinator->removals)) != NULL && oldest->until <= now) {
    STAILQ_REMOVE_HEAD(&coordinator->removals, removals);
    free(oldest);
  }
}

rw_time rw_jobs_tick(rw_coordinator *coordinator, rw_time now) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_time period = rw_heartbeat_tick(RW_NEVER);
  TAILQ_EACH (tenant, &coordinator->tenants, tenants) {
    TAILQ_EACH_SAFE (each, &tenant->jobs, jobs) {
      if (now + (shortest_tick / 2) >= each->next_tick) {
        rw_time start = rw_now();
        /* A worker whose Welcome waits for a slow commit cannot beat, so the job's clock stops. */
        if (coordinator->failover == NULL || each->period == 0 ||
            now - each->period < coordinator->failover->committing_since) {
          each->period = rw_job_tick(each->job, now);
        }
        each->next_tick = now + each->period;
        rw_fair_share_charge(coordinator, tenant, start);
      }
      period = RW_MIN(period, each->next_tick - now);
      if (coordinator->tenancy != NULL) {
        collect_if_due(each, now);
      }
    }
    rw_tenant_enforce(tenant);
  }
  forget_removals(coordinator, now);
  return RW_MAX(period, shortest_tick);
}

rw_job_driver *rw_jobs_next(const rw_coordinator *coordinator, const rw_job_driver *after) {
  RW_ASSERT_HELD(&coordinator->lock);
  if (after != NULL && TAILQ_NEXT(after, jobs) != NULL) {
    return TAILQ_NEXT(after, jobs);
  }
  const rw_tenant *tenant =
      after != NULL ? TAILQ_NEXT(after->tenant, tenants) : TAILQ_FIRST(&coordinator->tenants);
  while (tenant != NULL && TAILQ_EMPTY(&tenant->jobs)) {
    tenant = TAILQ_NEXT(tenant, tenants);
  }
  return tenant == NULL ? NULL : TAILQ_FIRST(&tenant->jobs);
}

void rw_jobs_drop_all(rw_coordinator *coordinator) {
  RW_ASSERT_HELD(&coordinator->lock);
  TAILQ_EACH (tenant, &coordinator->tenants, tenants) {
    TAILQ_EACH_SAFE (each, &tenant->jobs, jobs) {
      rw_job_driver_destroy(each);
    }
  }
  forget_removals(coordinator, RW_NEVER);
}
