#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/membership/heartbeat.h"
#include "common/rpc/descriptors.h"
#include "server/coordinator/service/state.h"

/* A worker that was cut off meanwhile has this long to come back and hear of its job's removal. */
static const rw_time removal_memory = 600 * RW_SECOND;
/* No tenant's heartbeat timeout makes every job tick more often than this. */
static const rw_time shortest_tick = 5 * RW_MILLISECOND;

/* A burst of news may take a tenant past twice its bytes in flight for this long, up to four times.
 */
static const rw_time overdraft_time = 2 * RW_SECOND;

typedef struct rw_probe {
  rw_hosted *hosted; /* NULL once that is gone */
  uint64_t incarnation;
  LIST_ENTRY(rw_probe) probes;
} rw_probe;

static rw_quotas quotas_of(const rw_tenancy *tenancy, const char *name) {
  if (tenancy == NULL) {
    return rw_quotas_of_own_coordinator();
  }
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    if (strcmp(tenancy->tenants[i].name, name) == 0) {
      return tenancy->tenants[i].quotas;
    }
  }
  return tenancy->defaults;
}

rw_tenant *rw_tenant_of(rw_coordinator *coordinator, const char *name) {
  rw_tenant *next = TAILQ_FIRST(&coordinator->tenants);
  while (next != NULL && strcmp(next->name, name) < 0) {
    next = TAILQ_NEXT(next, tenants);
  }
  if (next != NULL && strcmp(next->name, name) == 0) {
    return next;
  }
  rw_tenant *tenant = RW_NEW(rw_tenant);
  rw_quotas quotas = quotas_of(coordinator->tenancy, name);
  rw_text_copy(tenant->name, sizeof tenant->name, name);
  tenant->meter = rw_meter_create(name, &quotas);
  if (coordinator->ledger != NULL) {
    rw_meter_put_under(tenant->meter, coordinator->ledger->ceiling);
  }
  TAILQ_INIT(&tenant->jobs);
  TAILQ_INIT(&tenant->turns);
  if (next == NULL) {
    TAILQ_INSERT_TAIL(&coordinator->tenants, tenant, tenants);
  } else {
    TAILQ_INSERT_BEFORE(next, tenant, tenants);
  }
  return tenant;
}

static rw_attendee *attendee_of(rw_line *line) { return RW_CONTAINER(line, rw_attendee, line); }

static void send_message(void *hosted, rw_line *line, rw_buffer *message) {
  (void)hosted;
  rw_attendee_send(attendee_of(line), message);
}

static void send_now(void *hosted, rw_line *line, rw_buffer *message) {
  (void)hosted;
  rw_attendee_send_now(attendee_of(line), message);
}

static void hang_up(void *hosted, rw_line *line) {
  (void)hosted;
  rw_attendee_finish(attendee_of(line), NULL);
}

static void probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  rw_hosted *hosted = context;
  rw_coordinator *coordinator = hosted->coordinator;
  if (!coordinator->stopping) {
    rw_probe *started = RW_NEW(rw_probe);
    *started = (rw_probe){.hosted = hosted, .incarnation = incarnation};
    LIST_INSERT_HEAD(&coordinator->probes, started, probes);
    rw_prober_start(coordinator->prober, address, suspect, (uintptr_t)started);
  }
}

void rw_jobs_probed(void *context, uint64_t token, rw_probe_result result) {
  rw_coordinator *coordinator = context;
  rw_probe *ended = (rw_probe *)(uintptr_t)token;  // NOLINT(performance-no-int-to-ptr)
  pthread_mutex_lock(&coordinator->lock);
  LIST_REMOVE(ended, probes);
  if (ended->hosted != NULL) {
    rw_job_probed(ended->hosted->job, ended->incarnation, result);
  }
  pthread_mutex_unlock(&coordinator->lock);
  free(ended);
}

static void on_worker(void *context, rw_worker_event event, const rw_worker_row *row,
                      const rw_address *origin) {
  const rw_hosted *hosted = context;
  rw_telemetry_worker(hosted->coordinator->node->telemetry, event, hosted->tenant->name,
                      hosted->name, row, origin);
}

static void on_refusal(void *hosted, rw_line *line, const rw_error *reason) {
  (void)hosted;
  rw_attendee_record_refusal(attendee_of(line), reason);
}

static void record(const rw_hosted *hosted, rw_job_event event) {
  rw_telemetry_job(hosted->coordinator->node->telemetry, event, hosted->tenant->name, hosted->name);
}

rw_hosted *rw_hosted_create(rw_coordinator *coordinator, rw_tenant *tenant, const char *name,
                            int32_t world_size, uint64_t instance) {
  rw_hosted *hosted = RW_NEW(rw_hosted);
  rw_job_config config = coordinator->config;
  config.world_size = world_size;
  config.instance = instance;
  config.meter = rw_meter_create_part(tenant->meter);
  *hosted = (rw_hosted){.coordinator = coordinator,
                        .tenant = tenant,
                        .instance = config.instance,
                        .meter = config.meter,
                        .deserted_at = RW_NEVER};
  rw_text_copy(hosted->name, sizeof hosted->name, name);
  rw_job_output output = {send_message, hang_up, probe, hosted, on_worker, on_refusal, send_now};
  hosted->job = rw_job_create(&config, &output);
  rw_meter_add(hosted->meter, RW_QUOTA_JOBS, 1);
  rw_hosted *next = TAILQ_FIRST(&tenant->jobs);
  while (next != NULL && strcmp(next->name, name) < 0) {
    next = TAILQ_NEXT(next, jobs);
  }
  if (next == NULL) {
    TAILQ_INSERT_TAIL(&tenant->jobs, hosted, jobs);
  } else {
    TAILQ_INSERT_BEFORE(next, hosted, jobs);
  }
  coordinator->job_count++;
  return hosted;
}

static rw_hosted *create(rw_coordinator *coordinator, rw_tenant *tenant, const char *name,
                         int32_t world_size) {
  const rw_job_config *config = &coordinator->config;
  rw_hosted *hosted = rw_hosted_create(coordinator, tenant, name, world_size,
                                       config->workers == NULL ? rw_random_id() : config->instance);
  record(hosted, RW_JOB_CREATED);
  return hosted;
}

void rw_hosted_destroy(rw_hosted *hosted) {
  rw_coordinator *coordinator = hosted->coordinator;
  rw_probe *each = NULL;
  LIST_FOREACH (each, &coordinator->probes, probes) {
    each->hosted = each->hosted == hosted ? NULL : each->hosted;
  }
  rw_job_destroy(hosted->job);
  rw_meter_clear(hosted->meter, RW_QUOTA_JOBS);
  rw_meter_unref(hosted->meter);
  TAILQ_REMOVE(&hosted->tenant->jobs, hosted, jobs);
  coordinator->job_count--;
  free(hosted);
}

static void collect(rw_hosted *hosted) {
  record(hosted, RW_JOB_COLLECTED);
  rw_ledger_note_ending(hosted->coordinator->ledger, hosted->tenant, hosted->instance, NULL);
  rw_hosted_destroy(hosted);
}

void rw_jobs_start_only(rw_coordinator *coordinator) {
  const rw_identity *self = rw_credentials_self(coordinator->node->credentials);
  if (coordinator->only != NULL) {
    rw_hosted_destroy(coordinator->only);
  }
  coordinator->only = create(coordinator, rw_tenant_of(coordinator, self->tenant), self->job,
                             coordinator->config.world_size);
}

void rw_jobs_remember_removal(rw_coordinator *coordinator, const rw_tenant *tenant,
                              uint64_t instance, const rw_error *reason) {
  rw_removal *removal = RW_NEW(rw_removal);
  *removal = (rw_removal){tenant, instance, rw_after(removal_memory), *reason, {0}};
  STAILQ_INSERT_TAIL(&coordinator->removals, removal, removals);
}

void rw_hosted_remove(rw_hosted *hosted, const rw_attendee *admin, const rw_error *reason) {
  rw_coordinator *coordinator = hosted->coordinator;
  rw_jobs_remember_removal(coordinator, hosted->tenant, hosted->instance, reason);
  rw_ledger_note_ending(coordinator->ledger, hosted->tenant, hosted->instance, reason);
  rw_telemetry_removal(coordinator->node->telemetry, hosted->tenant->name, hosted->name,
                       admin == NULL ? NULL : &admin->caller,
                       admin == NULL ? NULL : &admin->line.origin, reason->message);
  rw_job_announce_removal(hosted->job, reason);
  if (hosted == coordinator->only) {
    rw_jobs_start_only(coordinator);
  } else {
    rw_hosted_destroy(hosted);
  }
}

const rw_error *rw_jobs_removal(const rw_attendee *from, uint64_t instance) {
  const rw_removal *each = NULL;
  STAILQ_FOREACH (each, &from->coordinator->removals, removals) {
    if (each->tenant == from->tenant && each->instance == instance) {
      return &each->reason;
    }
  }
  return NULL;
}

/* Requests are refused at the quota. But each refusal, like each piece of news, is one more message
 * for a worker that reads none. */
void rw_tenant_enforce(rw_tenant *tenant) {
  uint64_t limit = rw_meter_limit(tenant->meter, RW_QUOTA_BYTES_IN_FLIGHT);
  uint64_t in_flight = rw_meter_used(tenant->meter, RW_QUOTA_BYTES_IN_FLIGHT);
  if (in_flight / 2 <= limit) {
    tenant->within_bounds_at = rw_now();
  }
  if (in_flight / 4 <= limit && rw_now() - tenant->within_bounds_at < overdraft_time) {
    return;
  }
  rw_hosted *worst = NULL;
  rw_hosted *each = NULL;
  uint64_t most = 0;
  uint64_t total = 0; /* without that of jobs which are gone, and whose streams are closing */
  TAILQ_FOREACH (each, &tenant->jobs, jobs) {
    uint64_t used = rw_meter_used(each->meter, RW_QUOTA_BYTES_IN_FLIGHT);
    total += used;
    worst = used > most ? each : worst;
    most = RW_MAX(most, used);
  }
  rw_error reason;
  if (total > limit &&
      rw_meter_check(tenant->meter, RW_QUOTA_BYTES_IN_FLIGHT, 1, &reason) != RW_OK) {
    rw_error_prefix(&reason, "the job was removed, since its workers do not read their answers");
    rw_hosted_remove(worst, NULL, &reason);
  }
}

static rw_status check_room(rw_tenant *tenant, int32_t world_size, rw_error *error) {
  RW_TRY(rw_meter_check(tenant->meter, RW_QUOTA_JOBS, 1, error));
  return rw_meter_check(tenant->meter, RW_QUOTA_WORKERS, (uint64_t)world_size, error);
}

/* Jobs that have ended are kept only to be looked at, so they give way. */
static rw_status make_room(rw_tenant *tenant, int32_t world_size, rw_error *error) {
  if (world_size < 1 || world_size > RW_MAX_WORLD) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a job has 1 to %d workers, not %d", RW_MAX_WORLD,
                   world_size);
  }
  for (rw_hosted *each = TAILQ_FIRST(&tenant->jobs);
       each != NULL && check_room(tenant, world_size, NULL) != RW_OK;) {
    rw_hosted *following = TAILQ_NEXT(each, jobs);
    if (rw_job_is_deserted(each->job)) {
      collect(each);
    }
    each = following;
  }
  return check_room(tenant, world_size, error);
}

static rw_status find_shared(const rw_attendee *from, const rankwire_v1_Hello *hello,
                             rw_hosted **hosted, rw_error *error) {
  upb_StringView given = rankwire_v1_Hello_job(hello);
  char name[RW_MAX_NAME + 1];
  RW_TRY(rw_name_check("job", given.data, given.size, error));
  rw_view_to_string(name, sizeof name, given);
  RW_TRY(rw_scope_check("job", name, error));
  RW_TRY(rw_access_check_scope(&from->caller, from->tenant->name, name, error));
  TAILQ_FOREACH (*hosted, &from->tenant->jobs, jobs) {
    if (strcmp((*hosted)->name, name) == 0) {
      break;
    }
  }
  if (*hosted != NULL && !rw_job_is_outlived_by((*hosted)->job, hello)) {
    return RW_OK;
  }
  if (rankwire_v1_Hello_instance(hello) != 0) {
    return rw_fail(error, RW_ABORTED,
                   "the coordinator no longer has this run of job \"%s\": restart the job", name);
  }
  if (*hosted != NULL) {
    collect(*hosted);
  }
  RW_TRY(make_room(from->tenant, rankwire_v1_Hello_world_size(hello), error));
  int connections = from->coordinator->tenancy->connections;
  RW_TRY(rw_descriptors_check(rankwire_v1_Hello_world_size(hello),
                              connections > 0 ? connections : rw_descriptors_for_connections(),
                              error));
  *hosted = create(from->coordinator, from->tenant, name, rankwire_v1_Hello_world_size(hello));
  return RW_OK;
}

rw_status rw_jobs_find(const rw_attendee *from, const rankwire_v1_Hello *hello, rw_hosted **hosted,
                       rw_error *error) {
  rw_coordinator *coordinator = from->coordinator;
  if (coordinator->tenancy != NULL) {
    return find_shared(from, hello, hosted, error);
  }
  RW_TRY(rw_access_check_job(rankwire_v1_Hello_job(hello),
                             rw_credentials_self(coordinator->node->credentials), error));
  if (!coordinator->config.in_rank_zero && rw_job_has_ended(coordinator->only->job) &&
      rankwire_v1_Hello_instance(hello) == 0 && !rankwire_v1_Hello_join_running(hello)) {
    rw_jobs_start_only(coordinator);
  }
  *hosted = coordinator->only;
  return RW_OK;
}

static void collect_if_due(rw_hosted *hosted, rw_time now) {
  if (!rw_job_is_deserted(hosted->job)) {
    hosted->deserted_at = RW_NEVER;
  } else if (hosted->deserted_at == RW_NEVER) {
    hosted->deserted_at = now;
    rw_job_clear_store(hosted->job);
  } else if (now - hosted->deserted_at >= hosted->coordinator->tenancy->keep_ended) {
    collect(hosted);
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
  rw_time period = rw_heartbeat_tick(RW_NEVER);
  rw_tenant *tenant = NULL;
  TAILQ_FOREACH (tenant, &coordinator->tenants, tenants) {
    for (rw_hosted *each = TAILQ_FIRST(&tenant->jobs); each != NULL;) {
      rw_hosted *following = TAILQ_NEXT(each, jobs);
      if (now + (shortest_tick / 2) >= each->next_tick) {
        rw_time start = rw_now();
        each->next_tick = now + rw_job_tick(each->job, now);
        rw_turns_charge(coordinator, tenant, start);
      }
      period = RW_MIN(period, each->next_tick - now);
      if (coordinator->tenancy != NULL) {
        collect_if_due(each, now);
      }
      each = following;
    }
    rw_tenant_enforce(tenant);
  }
  forget_removals(coordinator, now);
  return RW_MAX(period, shortest_tick);
}

rw_hosted *rw_jobs_next(const rw_coordinator *coordinator, const rw_hosted *after) {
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
  for (rw_hosted *each = rw_jobs_next(coordinator, NULL); each != NULL;) {
    rw_hosted *following = rw_jobs_next(coordinator, each);
    rw_hosted_destroy(each);
    each = following;
  }
  forget_removals(coordinator, RW_NEVER);
}

void rw_jobs_clear(rw_coordinator *coordinator) {
  rw_jobs_drop_all(coordinator);
  for (rw_tenant *tenant = TAILQ_FIRST(&coordinator->tenants); tenant != NULL;) {
    rw_tenant *next_tenant = TAILQ_NEXT(tenant, tenants);
    rw_meter_unref(tenant->meter);
    free(tenant);
    tenant = next_tenant;
  }
  for (rw_probe *each = LIST_FIRST(&coordinator->probes); each != NULL;) {
    rw_probe *following = LIST_NEXT(each, probes);
    free(each);
    each = following;
  }
}
