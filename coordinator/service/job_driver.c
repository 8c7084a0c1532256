/* Does the I/O of one job's state machine: its streams, probes, telemetry and debug log. */
#include <inttypes.h>
#include <string.h>

#include "common/base/load.h"
#include "coordinator/service/coordinator_internal.h"

static rw_worker_stream *worker_stream_of(rw_job_stream *job_stream) {
  return RW_CONTAINER(job_stream, rw_worker_stream, job_stream);
}

static void send_message(void *driver RW_UNUSED, rw_job_stream *job_stream, rw_buffer *message) {
  rw_worker_stream_send(worker_stream_of(job_stream), message);
}

static void send_now(void *driver RW_UNUSED, rw_job_stream *job_stream, rw_buffer *message) {
  rw_worker_stream_send_now(worker_stream_of(job_stream), message);
}

static void hang_up(void *driver RW_UNUSED, rw_job_stream *job_stream) {
  rw_worker_stream_finish(worker_stream_of(job_stream), NULL);
}

static void probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  RW_ASSERT_HELD(&((rw_job_driver *)context)->coordinator->lock);
  rw_job_driver *driver = context;
  rw_coordinator *coordinator = driver->coordinator;
  if (!coordinator->stopping) {
    rw_probe *started = RW_NEW(rw_probe);
    *started = (rw_probe){.driver = driver, .incarnation = incarnation};
    LIST_INSERT_HEAD(&coordinator->probes, started, probes);
    rw_prober_start(coordinator->prober, address, suspect, (uintptr_t)started);
  }
}

void rw_job_driver_probed(void *context, uint64_t token, rw_probe_result result) {
  rw_coordinator *coordinator = context;
  rw_probe *ended = (rw_probe *)(uintptr_t)token;  // NOLINT(performance-no-int-to-ptr)
  rw_lock(&coordinator->lock);
  LIST_REMOVE(ended, probes);
  if (ended->driver != NULL) {
    rw_job_probed(ended->driver->job, ended->incarnation, result);
  }
  rw_unlock(&coordinator->lock);
  free(ended);
}

static bool has_unread(void *context, const rw_job_stream *job_stream) {
  const rw_job_driver *driver = context;
  return rw_unread_sockets_has(&driver->coordinator->runtime->unread, &job_stream->origin);
}

static void trace(void *context, const rw_worker_row *row, const char *event) {
  const rw_job_driver *driver = context;
  rw_log(RW_LOG_DEBUG,
         "coordinator: job \"%s\" of tenant \"%s\", generation %" PRIu64
         ": worker \"%s\" (rank %d) %s%s",
         driver->name, driver->tenant->name, rw_job_generation(driver->job), row->info.name,
         row->info.rank, event, row->cause);
}

static void on_worker(void *context, rw_worker_event event, const rw_worker_row *row,
                      const rw_certificate_id *certificate, const rw_address *origin) {
  static const char *const events[] = {[RW_WORKER_JOINED] = "has joined",
                                       [RW_WORKER_LEFT] = "has left",
                                       [RW_WORKER_WAS_LOST] = "is LOST, because ",
                                       [RW_WORKER_WAS_EVICTED] = "is evicted: "};
  const rw_job_driver *driver = context;
  trace(context, row, events[event]);
  rw_telemetry_worker(driver->coordinator->runtime->telemetry, event, driver->tenant->name,
                      driver->name, row, certificate, origin);
}

/* A shared coordinator's log is not its tenants', who get the verdict from the culprit. */
static void log_stall(void *context, const char *text) {
  const rw_job_driver *driver = context;
  if (driver->coordinator->tenancy == NULL) {
    rw_log(RW_LOG_WARNING, "%s", text);
  } else {
    rw_log(RW_LOG_INFO, "job \"%s\" of tenant \"%s\": %s", driver->name, driver->tenant->name,
           text);
  }
}

static void on_refusal(void *driver RW_UNUSED, rw_job_stream *job_stream, const rw_error *reason) {
  rw_worker_stream_record_refusal(worker_stream_of(job_stream), reason);
}

rw_job_driver *rw_job_driver_create(rw_coordinator *coordinator, rw_tenant *tenant,
                                    const char *name, upb_StringView launch, int32_t world_size,
                                    uint64_t instance) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_job_driver *driver = RW_NEW(rw_job_driver);
  rw_job_config config = coordinator->config;
  config.world_size = world_size;
  config.instance = instance;
  rw_view_to_string(config.launch, sizeof config.launch, launch);
  config.usage = rw_usage_create_child(tenant->usage);
  *driver = (rw_job_driver){.coordinator = coordinator,
                            .tenant = tenant,
                            .instance = config.instance,
                            .usage = config.usage,
                            .empty_since = RW_NEVER};
  rw_text_copy(driver->name, sizeof driver->name, name);
  rw_job_output output = {send_message, hang_up,  probe, driver,     on_worker,
                          on_refusal,   send_now, trace, has_unread, rw_host_is_overloaded,
                          log_stall};
  driver->job = rw_job_create(&config, &output);
  rw_usage_add(driver->usage, RW_QUOTA_JOBS, 1);
  rw_job_driver *next = TAILQ_FIRST(&tenant->jobs);
  while (next != NULL && strcmp(next->name, name) < 0) {
    next = TAILQ_NEXT(next, jobs);
  }
  if (next == NULL) {
    TAILQ_INSERT_TAIL(&tenant->jobs, driver, jobs);
  } else {
    TAILQ_INSERT_BEFORE(next, driver, jobs);
  }
  coordinator->job_count++;
  return driver;
}

void rw_job_driver_destroy(rw_job_driver *driver) {
  RW_ASSERT_HELD(&driver->coordinator->lock);
  rw_coordinator *coordinator = driver->coordinator;
  LIST_EACH (each, &coordinator->probes, probes) {
    each->driver = each->driver == driver ? NULL : each->driver;
  }
  rw_job_destroy(driver->job);
  rw_usage_clear(driver->usage, RW_QUOTA_JOBS);
  rw_usage_unref(driver->usage);
  TAILQ_REMOVE(&driver->tenant->jobs, driver, jobs);
  coordinator->job_count--;
  free(driver);
}
