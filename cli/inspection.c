/* Dials workers directly, several at once, and words their failures. */
#include "cli/inspection.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

rw_status rw_inspection_open(rw_inspection *inspection, rw_runtime *runtime, const char *job,
                             rw_error *error) {
  *inspection = (rw_inspection){.runtime = runtime};
  rw_role role = rw_credentials_self(runtime->credentials)->role;
  if (role != RW_ROLE_WORKER && role != RW_ROLE_OBSERVER) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "the %s role may not look into a job's workers: use a certificate of the role "
                   "observer or worker, for the job's tenant",
                   rw_role_name(role));
  }
  rw_settings settings = runtime->settings;
  rw_text_copy(settings.job, sizeof settings.job, job);
  return rw_credentials_load(&settings, role, &inspection->credentials, error);
}

rw_status rw_inspection_open_view(rw_inspection *inspection, const rw_job_view *view,
                                  rw_error *error) {
  char job[RW_MAX_NAME + 1];
  rw_job_view_text(job, rankwire_v1_JobStatus_job(view->status));
  return rw_inspection_open(inspection, view->runtime, job, error);
}

void rw_inspection_close(rw_inspection *inspection) {
  if (inspection->credentials != NULL) {
    rw_credentials_destroy(inspection->credentials);
  }
}

rankwire_v1_InspectRequest *rw_inspection_request(const rw_inspection *inspection,
                                                  const rw_job_row *worker, upb_Arena *arena) {
  rankwire_v1_InspectRequest *request = rankwire_v1_InspectRequest_new(arena);
  rankwire_v1_InspectRequest_set_job(request,
                                     rw_view(rw_credentials_self(inspection->credentials)->job));
  rankwire_v1_InspectRequest_set_worker(request, rw_view(worker->name));
  return request;
}

rw_buffer *rw_inspection_encode(const rankwire_v1_InspectRequest *request, upb_Arena *arena) {
  return rw_message_encode(request, &rankwire__v1__InspectRequest_msg_init, arena);
}

rw_status rw_inspection_call(const rw_inspection *inspection, const rw_job_row *worker,
                             const char *method, rw_blocking_call *call, rw_time timeout,
                             rw_error *error) {
  if (worker->address.port == 0 || rw_worker_is_gone(worker->state)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "it is %s", rw_worker_state_name(worker->state));
  }
  upb_Arena *arena = rw_arena_create();
  rw_buffer *request =
      rw_inspection_encode(rw_inspection_request(inspection, worker, arena), arena);
  rw_dial dial = {&worker->address, RW_EXPECT_WORKER, method, .brief = true,
                  .credentials = inspection->credentials};
  rw_blocking_call_run(call, inspection->runtime, &dial, request, rw_after(timeout));
  if (call->no_memory) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory for its answer");
  }
  if (call->code == RW_OK && call->answered) {
    return RW_OK;
  }
  if (call->code == RW_CANCELLED) {
    return rw_fail(
        error, RW_DEADLINE_EXCEEDED,
        "it did not answer in %g s: it may be frozen, or its port not reachable from here",
        rw_seconds(timeout));
  }
  if (call->code != RW_UNAVAILABLE) {
    return rw_fail(error, call->code == RW_OK ? RW_UNKNOWN : call->code, "it refused: %s",
                   call->details);
  }
  if (rw_credentials_explain(inspection->credentials, "its address", call->details, error)) {
    return error->code;
  }
  return rw_fail(error, RW_UNAVAILABLE, "it did not answer (%s)",
                 rw_stream_failure_cause(call->details));
}

typedef struct visits {
  size_t count;
  void (*visit)(void *context, size_t index);
  void *context;
  atomic_size_t next;
} visits;

static void *visit_next(void *context) {
  visits *all = context;
  for (size_t index = 0; (index = all->next++) < all->count;) {
    all->visit(all->context, index);
  }
  return NULL;
}

void rw_inspection_for_each(size_t count, void (*visit)(void *context, size_t index),
                            void *context) {
  visits all = {count, visit, context, 0};
  pthread_t threads[RW_INSPECTIONS_AT_ONCE - 1];
  size_t started = 0;
  while (started + 1 < RW_MIN(count, (size_t)RW_INSPECTIONS_AT_ONCE) &&
         rw_thread_start(&threads[started], "rw-inspect", visit_next, &all, NULL) == RW_OK) {
    started++;
  }
  visit_next(&all);
  while (started > 0) {
    pthread_join(threads[--started], NULL);
  }
}
