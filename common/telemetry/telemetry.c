/* Routes each event to the metrics, the audit log, or both. */
#include "common/telemetry/telemetry.h"

#include <inttypes.h>
#include <sys/queue.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/telemetry/audit.h"
#include "common/telemetry/http.h"
#include "common/telemetry/metrics.h"
#include "common/tls/peer_certificates.h"

typedef struct source {
  LIST_ENTRY(source) sources;
  rw_collect_fn collect;
  void *context;
} source;

struct rw_telemetry {
  const rw_credentials *credentials;
  rw_metrics *metrics; /* each of these three may be NULL */
  rw_http *http;
  rw_audit *audit;
  rw_mutex sources_lock;       /* held while they are read */
  LIST_HEAD(, source) sources; /* the newest first */
};

static void write_gauges(rw_telemetry *telemetry, struct evbuffer *page) {
  rw_scrape *scrape = rw_scrape_create();
  rw_lock(&telemetry->sources_lock);
  LIST_EACH (each, &telemetry->sources, sources) {
    rw_scrape_next_source(scrape);
    each->collect(each->context, scrape);
  }
  rw_unlock(&telemetry->sources_lock);
  rw_scrape_finish(scrape, page);
}

static int write_page(void *context, struct evhttp_request *request) {
  rw_telemetry *telemetry = context;
  evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                    "text/plain; version=0.0.4; charset=utf-8");
  struct evbuffer *page = evhttp_request_get_output_buffer(request);
  rw_metrics_write(telemetry->metrics, page);
  write_gauges(telemetry, page);
  time_t expiry = rw_credentials_expiry(telemetry->credentials);
  if (expiry != RW_NO_EXPIRY) {
    rw_metric_begin(page, "certificate_expiry_timestamp_seconds", "gauge",
                    "When the certificate of this process, or an authority above it, expires.");
    evbuffer_add_printf(page, "rankwire_certificate_expiry_timestamp_seconds %" PRId64 "\n",
                        (int64_t)expiry);
  }
  if (telemetry->audit != NULL) {
    rw_metric_begin(page, "audit_dropped_lines_total", "counter",
                    "Events that were left out of the audit log.");
    evbuffer_add_printf(page, "rankwire_audit_dropped_lines_total %" PRIu64 "\n",
                        rw_audit_dropped(telemetry->audit));
  }
  return HTTP_OK;
}

static rw_status start(rw_telemetry *telemetry, const rw_address *metrics, const char *audit_log,
                       rw_error *error) {
  if (audit_log[0] != '\0') {
    RW_TRY(rw_audit_open(audit_log, &telemetry->audit, error));
  }
  if (metrics == NULL) {
    return RW_OK;
  }
  telemetry->metrics = rw_metrics_create();
  /* Prometheus can alert on a counter's first increase only if it has seen the counter at zero. */
  const char *tenant = rw_credentials_self(telemetry->credentials)->tenant;
  if (tenant[0] != '\0') {
    rw_metrics_add(telemetry->metrics, tenant, 0, 0, 0);
  }
  rw_http_site site = {
      .what = "metrics",
      .remedy =
          "give metrics, --metrics or RANKWIRE_METRICS a free port of this host (each worker adds "
          "its local rank to the port, and `rankwire run` takes the one below)",
      .path = "/metrics",
      .answer = write_page,
      .context = telemetry};
  rw_address address = *metrics;
  return rw_http_create(&address, &site, &telemetry->http, error);
}

rw_status rw_telemetry_create(const rw_address *metrics, const char *audit_log,
                              const rw_credentials *credentials, rw_telemetry **telemetry,
                              rw_error *error) {
  *telemetry = NULL;
  if (metrics == NULL && audit_log[0] == '\0') {
    return RW_OK;
  }
  rw_telemetry *created = RW_NEW(rw_telemetry);
  created->credentials = credentials;
  rw_mutex_init(&created->sources_lock, RW_LOCK_METRIC_SOURCES);
  rw_status status = start(created, metrics, audit_log, error);
  if (status != RW_OK) {
    rw_telemetry_destroy(created);
    return status;
  }
  *telemetry = created;
  return RW_OK;
}

void rw_telemetry_destroy(rw_telemetry *telemetry) {
  if (telemetry != NULL) {
    rw_http_destroy(telemetry->http);
    rw_metrics_destroy(telemetry->metrics);
    rw_audit_close(telemetry->audit);
    free(telemetry);
  }
}

static bool counts(const rw_telemetry *telemetry) {
  return telemetry != NULL && telemetry->metrics != NULL;
}

static bool audits(const rw_telemetry *telemetry) {
  return telemetry != NULL && telemetry->audit != NULL;
}

void rw_telemetry_call(rw_telemetry *telemetry, const char *tenant, const char *function,
                       rw_status code, rw_time latency) {
  if (counts(telemetry)) {
    rw_metrics_call(telemetry->metrics, tenant, function, code, latency);
  }
}

void rw_telemetry_bytes(rw_telemetry *telemetry, const char *tenant, uint64_t received,
                        uint64_t sent) {
  if (counts(telemetry)) {
    rw_metrics_add(telemetry->metrics, tenant, received, sent, 0);
  }
}

/* The port that a caller came from is not kept. */
static const char *ip_of(const rw_address *origin) { return origin == NULL ? "" : origin->ip; }

void rw_telemetry_refusal(rw_telemetry *telemetry, const rw_identity *caller,
                          const rw_certificate_id *certificate, const rw_address *origin,
                          const char *method, const rw_error *reason) {
  const char *tenant = caller == NULL ? "" : caller->tenant;
  if (counts(telemetry)) {
    rw_metrics_refusal(telemetry->metrics, tenant, reason->code);
  }
  if (audits(telemetry)) {
    rw_audit_entry entry = {.event = "refused",
                            .tenant = tenant,
                            .job = caller == NULL ? NULL : caller->job,
                            .role = caller == NULL ? NULL : rw_role_name(caller->role),
                            .origin = ip_of(origin),
                            .uri = certificate->uri,
                            .serial = certificate->serial.text,
                            .method = method,
                            .code = rw_status_name(reason->code),
                            .cause = reason->message};
    rw_audit_record(telemetry->audit, RW_AUDIT_REFUSAL, &entry);
  }
}

void rw_telemetry_loss(rw_telemetry *telemetry, const char *tenant) {
  if (counts(telemetry)) {
    rw_metrics_add(telemetry->metrics, tenant, 0, 0, 1);
  }
}

void rw_telemetry_worker(rw_telemetry *telemetry, rw_worker_event event, const char *tenant,
                         const char *job, const rw_worker_row *worker,
                         const rw_certificate_id *certificate, const rw_address *origin) {
  static const char *const names[] = {[RW_WORKER_JOINED] = "joined",
                                      [RW_WORKER_LEFT] = "left",
                                      [RW_WORKER_WAS_LOST] = "lost",
                                      [RW_WORKER_WAS_EVICTED] = "evicted"};
  if (event == RW_WORKER_WAS_LOST) {
    rw_telemetry_loss(telemetry, tenant);
  }
  if (audits(telemetry)) {
    rw_address at = rw_worker_address(&worker->info);
    rw_address_text address = at.ip[0] == '\0' ? (rw_address_text){""} : rw_address_format(&at);
    rw_audit_entry entry = {.event = names[event],
                            .tenant = tenant,
                            .job = job,
                            .worker = worker->info.name,
                            .role = rw_role_name(RW_ROLE_WORKER),
                            .address = address.text,
                            .origin = ip_of(origin),
                            .uri = certificate->uri,
                            .serial = certificate->serial.text,
                            .cause = event == RW_WORKER_WAS_LOST ? worker->cause : NULL};
    rw_audit_record(telemetry->audit, RW_AUDIT_MEMBERSHIP, &entry);
  }
}

void rw_telemetry_job(rw_telemetry *telemetry, rw_job_event event, const char *tenant,
                      const char *job) {
  static const char *const names[] = {[RW_JOB_CREATED] = "job_created",
                                      [RW_JOB_COLLECTED] = "job_collected"};
  if (audits(telemetry)) {
    rw_audit_entry entry = {.event = names[event], .tenant = tenant, .job = job};
    rw_audit_record(telemetry->audit, RW_AUDIT_MEMBERSHIP, &entry);
  }
}

void rw_telemetry_access(rw_telemetry *telemetry, const char *event, const char *tenant,
                         const char *job, const char *worker, const rw_identity *caller,
                         const rw_certificate_id *certificate, const rw_address *origin) {
  if (audits(telemetry)) {
    rw_audit_entry entry = {.event = event,
                            .tenant = tenant,
                            .job = job,
                            .worker = worker,
                            .role = rw_role_name(caller->role),
                            .origin = ip_of(origin),
                            .uri = certificate->uri,
                            .serial = certificate->serial.text,
                            .charged_tenant = caller->tenant};
    rw_audit_record(telemetry->audit, RW_AUDIT_ACCESS, &entry);
  }
}

void rw_telemetry_removal(rw_telemetry *telemetry, const char *tenant, const char *job,
                          const rw_identity *admin, const rw_certificate_id *certificate,
                          const rw_address *origin, const char *cause) {
  if (audits(telemetry)) {
    rw_audit_entry entry = {.event = "job_removed",
                            .tenant = tenant,
                            .job = job,
                            .role = admin == NULL ? NULL : rw_role_name(admin->role),
                            .origin = ip_of(origin),
                            .uri = admin == NULL ? NULL : certificate->uri,
                            .serial = admin == NULL ? NULL : certificate->serial.text,
                            .cause = cause,
                            .charged_tenant = admin == NULL ? NULL : admin->tenant};
    rw_audit_record(telemetry->audit, RW_AUDIT_REMOVAL, &entry);
  }
}

void rw_telemetry_add_source(rw_telemetry *telemetry, rw_collect_fn collect, void *context) {
  if (counts(telemetry)) {
    source *added = RW_NEW(source);
    *added = (source){.collect = collect, .context = context};
    rw_lock(&telemetry->sources_lock);
    LIST_INSERT_HEAD(&telemetry->sources, added, sources);
    rw_unlock(&telemetry->sources_lock);
  }
}

void rw_telemetry_remove_source(rw_telemetry *telemetry, const void *context) {
  if (!counts(telemetry)) {
    return;
  }
  rw_lock(&telemetry->sources_lock);
  LIST_EACH (each, &telemetry->sources, sources) {
    if (each->context == context) {
      LIST_REMOVE(each, sources);
      free(each);
      break;
    }
  }
  rw_unlock(&telemetry->sources_lock);
}
