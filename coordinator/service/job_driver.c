/* What joins one job's state machine to streams, probes and telemetry. */
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "coordinator/service/state.h"

typedef struct rw_probe {
  rw_hosted *hosted; /* NULL once that is gone */
  uint64_t incarnation;
  LIST_ENTRY(rw_probe) probes;
} rw_probe;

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

void rw_hosted_probed(void *context, uint64_t token, rw_probe_result result) {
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

rw_hosted *rw_hosted_create(rw_coordinator *coordinator, rw_tenant *tenant, const char *name,
                            upb_StringView launch, int32_t world_size, uint64_t instance) {
  rw_hosted *hosted = RW_NEW(rw_hosted);
  rw_job_config config = coordinator->config;
  config.world_size = world_size;
  config.instance = instance;
  rw_view_to_string(config.launch, sizeof config.launch, launch);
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

void rw_hosted_forget_probes(rw_coordinator *coordinator) {
  for (rw_probe *each = LIST_FIRST(&coordinator->probes); each != NULL;) {
    rw_probe *following = LIST_NEXT(each, probes);
    free(each);
    each = following;
  }
}
