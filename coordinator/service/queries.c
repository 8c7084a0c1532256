/* Answers GetStatus, ListJobs, RemoveJob and Evict, and gives the gauges to a scrape. */
#include <stdio.h>
#include <string.h>

#include "common/membership/proto_conversions.h"
#include "coordinator/service/coordinator_internal.h"

typedef struct query {
  rw_worker_stream *from;
  char tenant[RW_MAX_NAME + 1]; /* these three are empty to match any */
  char job[RW_MAX_NAME + 1];
  char launch[RW_MAX_NAME + 1];
  char worker[RW_MAX_NAME + 1];
  const rankwire_v1_NodeReport *node; /* or NULL */
  upb_Arena *arena;
  const void *reply;
  const upb_MiniTable *layout;
} query;

static rw_status read_name(const char *what, upb_StringView given, char *name, rw_error *error) {
  if (given.size > 0) {
    RW_TRY(rw_name_check(what, given.data, given.size, error));
  }
  rw_view_to_string(name, RW_MAX_NAME + 1, given);
  return RW_OK;
}

static rw_status read_request(query *asked, rw_error *error) {
  const rw_worker_stream *from = asked->from;
  const rw_identity *caller = &from->caller;
  upb_StringView bytes = from->fragments.bytes;
  const rankwire_v1_StatusRequest *request =
      rankwire_v1_StatusRequest_parse(bytes.data, bytes.size, from->fragments.arena);
  if (request == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the message is no rankwire.v1.StatusRequest");
  }
  RW_TRY(read_name("tenant", rankwire_v1_StatusRequest_tenant(request), asked->tenant, error));
  RW_TRY(read_name("job", rankwire_v1_StatusRequest_job(request), asked->job, error));
  RW_TRY(read_name("launch", rankwire_v1_StatusRequest_launch(request), asked->launch, error));
  RW_TRY(read_name("worker", rankwire_v1_StatusRequest_worker(request), asked->worker, error));
  asked->node = rankwire_v1_StatusRequest_node(request);
  if (from->coordinator->tenancy == NULL) {
    RW_TRY(rw_access_check_job(
        rw_view(asked->job), rw_credentials_self(from->coordinator->runtime->credentials), error));
  }
  return rw_access_check_scope(caller, asked->tenant[0] != '\0' ? asked->tenant : caller->tenant,
                               asked->job[0] != '\0' ? asked->job : caller->job, error);
}

static bool matches(const query *asked, const rw_job_driver *driver) {
  const char *launch = rw_job_launch(driver->job);
  return (asked->launch[0] == '\0' ||
          strcmp(asked->launch, launch[0] == '\0' ? "-" : launch) == 0) &&
         rw_identity_covers(&asked->from->caller, driver->tenant->name, driver->name) &&
         (asked->tenant[0] == '\0' || strcmp(asked->tenant, driver->tenant->name) == 0) &&
         (asked->job[0] == '\0' || strcmp(asked->job, driver->name) == 0);
}

/* The first match after `after`, or with NULL the first of all. */
static rw_job_driver *next_match(const query *asked, const rw_job_driver *after) {
  rw_job_driver *each = rw_jobs_next(asked->from->coordinator, after);
  while (each != NULL && !matches(asked, each)) {
    each = rw_jobs_next(asked->from->coordinator, each);
  }
  return each;
}

static rw_status find_one(const query *asked, rw_job_driver **driver, rw_error *error) {
  const char *job = asked->job[0] != '\0' ? asked->job : asked->from->caller.job;
  *driver = next_match(asked, NULL);
  if (*driver == NULL) {
    return rw_fail(error, RW_NOT_FOUND,
                   "there is no job %s%s%sthat the caller may see: check that it has started",
                   job[0] != '\0' ? "\"" : "", job, job[0] != '\0' ? "\" " : "");
  }
  /* Among launches of one name, a running one is meant rather than those that have ended. */
  int running = !rw_job_is_empty((*driver)->job);
  int launches = 1;
  for (rw_job_driver *each = next_match(asked, *driver); each != NULL;
       each = next_match(asked, each)) {
    if (each->tenant != (*driver)->tenant || strcmp(each->name, (*driver)->name) != 0) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "several jobs match: name the %s",
                     job[0] != '\0' ? "tenant" : "job");
    }
    launches++;
    if (!rw_job_is_empty(each->job)) {
      running++;
      *driver = each;
    }
  }
  if (launches > 1 && running != 1) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%d jobs are called \"%s\": name the launch, which the list of jobs shows",
                   launches, (*driver)->name);
  }
  return RW_OK;
}

static rw_status get_status(query *asked, rw_error *error) {
  rw_job_driver *driver = NULL;
  RW_TRY(find_one(asked, &driver, error));
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(asked->arena);
  rankwire_v1_JobStatus_set_tenant(status, rw_view(driver->tenant->name));
  rankwire_v1_JobStatus_set_job(status, rw_view(driver->name));
  rw_job_describe(driver->job, status, asked->arena);
  asked->reply = status;
  asked->layout = &rankwire__v1__JobStatus_msg_init;
  return RW_OK;
}

static rw_status answer_launcher(query *asked, rw_error *error) {
  const rw_worker_stream *from = asked->from;
  if (from->caller.role != RW_ROLE_WORKER) {
    return rw_fail(error, RW_PERMISSION_DENIED, "a launcher's report takes the worker role");
  }
  if (from->coordinator->tenancy == NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "it is not standalone: give the address of a `rankwire coordinator`");
  }
  if (asked->job[0] == '\0' || asked->launch[0] == '\0') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a launcher's report must name its job and launch");
  }
  if (rankwire_v1_NodeReport_starting(asked->node)) {
    rw_jobs_collect_ended(from->tenant, asked->job);
  }
  rw_job *job = NULL;
  TAILQ_EACH (each, &from->tenant->jobs, jobs) {
    job = matches(asked, each) && (job == NULL || rw_job_is_empty(job)) ? each->job : job;
  }
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(asked->arena);
  asked->reply = status;
  asked->layout = &rankwire__v1__JobStatus_msg_init;
  return rw_job_answer_node(job, asked->node,
                            rankwire_v1_JobStatus_mutable_node(status, asked->arena), asked->arena,
                            error);
}

static void list_jobs(query *asked) {
  rankwire_v1_JobList *list = rankwire_v1_JobList_new(asked->arena);
  for (rw_job_driver *each = next_match(asked, NULL); each != NULL;
       each = next_match(asked, each)) {
    rankwire_v1_JobSummary *summary = rankwire_v1_JobList_add_jobs(list, asked->arena);
    rankwire_v1_JobSummary_set_tenant(summary, rw_view(each->tenant->name));
    rankwire_v1_JobSummary_set_job(summary, rw_view(each->name));
    if (asked->from->coordinator->tenancy != NULL) {
      rankwire_v1_JobSummary_set_launch(summary, rw_view(rw_job_launch(each->job)));
    }
    rankwire_v1_JobSummary_set_generation(summary, rw_job_generation(each->job));
    rw_job_count_states(each->job,
                        rankwire_v1_JobSummary_resize_workers(summary, RW_LOST + 1, asked->arena));
  }
  asked->reply = list;
  asked->layout = &rankwire__v1__JobList_msg_init;
}

static rw_status remove_job(query *asked, rw_error *error) {
  rw_job_driver *driver = NULL;
  if (asked->tenant[0] == '\0' || asked->job[0] == '\0') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "name both the tenant and the job to remove");
  }
  RW_TRY(find_one(asked, &driver, error));
  rw_error reason = rw_error_of(RW_ABORTED, "an admin has removed job \"%s\"", driver->name);
  rw_job_driver_remove(driver, asked->from, &reason);
  asked->reply = rankwire_v1_Empty_new(asked->arena);
  asked->layout = &rankwire__v1__Empty_msg_init;
  return RW_OK;
}

static rw_status evict(query *asked, rw_error *error) {
  const rw_worker_stream *from = asked->from;
  const rw_address *origin = &from->job_stream.origin;
  if (asked->worker[0] == '\0') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "name the worker to evict");
  }
  rw_job_driver *driver = NULL;
  RW_TRY(find_one(asked, &driver, error));
  char cause[sizeof origin->ip + 32];
  (void)snprintf(cause, sizeof cause, "on a request from %s", origin->ip);
  rw_worker_row row;
  RW_TRY(rw_job_evict(driver->job, asked->worker, cause, &row, error));
  rw_telemetry_access(from->coordinator->runtime->telemetry, "evicted", driver->tenant->name,
                      driver->name, row.info.name, &from->caller, &from->job_stream.certificate,
                      origin);
  rankwire_v1_Worker *evicted = rankwire_v1_Worker_new(asked->arena);
  rw_worker_to_wire(&row, evicted, asked->arena);
  asked->reply = evicted;
  asked->layout = &rankwire__v1__Worker_msg_init;
  return RW_OK;
}

static rw_status run(query *asked, rw_error *error) {
  RW_TRY(read_request(asked, error));
  const rw_error *standby_reason = rw_standby_reason(asked->from->coordinator);
  if (standby_reason != NULL) {
    return rw_fail_with(error, standby_reason);
  }
  if (asked->from->method == RW_METHOD_REMOVE_JOB) {
    return remove_job(asked, error);
  }
  if (asked->from->method == RW_METHOD_EVICT) {
    return evict(asked, error);
  }
  RW_TRY(rw_usage_check(asked->from->tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, 1, error));
  if (asked->from->method == RW_METHOD_GET_STATUS) {
    return (asked->node != NULL ? answer_launcher : get_status)(asked, error);
  }
  list_jobs(asked);
  return RW_OK;
}

void rw_query_answer(rw_worker_stream *from) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  query asked = {.from = from, .arena = from->fragments.arena};
  rw_error error;
  rw_status status = run(&asked, &error);
  if (status == RW_OK) {
    rw_buffer *reply = rw_message_encode(asked.reply, asked.layout, rw_arena_create());
    rw_buffer *held = rw_usage_hold(from->tenant->usage, reply, rw_buffer_size(reply));
    rw_worker_stream_send(from, held);
    rw_buffer_unref(held);
    rw_buffer_unref(reply);
  } else if (status == RW_PERMISSION_DENIED || status == RW_RESOURCE_EXHAUSTED) {
    rw_worker_stream_record_refusal(from, &error);
  }
  rw_telemetry_call(from->coordinator->runtime->telemetry, from->tenant->name,
                    rw_method_path(from->method), status, rw_now() - from->arrived_at);
  rw_worker_stream_finish(from, status == RW_OK ? NULL : &error);
}

void rw_query_gauges(void *context, rw_scrape *scrape) {
  rw_coordinator *coordinator = context;
  rw_lock(&coordinator->lock);
  bool is_leader = rw_standby_reason(coordinator) == NULL;
  if (coordinator->failover != NULL) {
    rw_scrape_is_leader(scrape, is_leader);
  }
  for (const rw_tenant *tenant = TAILQ_FIRST(&coordinator->tenants); tenant != NULL && is_leader;
       tenant = TAILQ_NEXT(tenant, tenants)) {
    TAILQ_EACH (each, &tenant->jobs, jobs) {
      uint32_t counts[RW_LOST + 1];
      rw_job_count_states(each->job, counts);
      rw_scrape_workers(scrape, tenant->name, each->name, counts);
      rw_job_report_groups(each->job, scrape, tenant->name, each->name);
      rw_job_report_snapshots(each->job, scrape, tenant->name, each->name);
    }
    for (rw_quota quota = RW_QUOTA_JOBS; coordinator->tenancy != NULL && quota < RW_QUOTAS;
         quota++) {
      rw_scrape_quota(scrape, tenant->name, rw_quota_name(quota),
                      rw_usage_used(tenant->usage, quota), rw_usage_limit(tenant->usage, quota));
    }
  }
  rw_unlock(&coordinator->lock);
}
