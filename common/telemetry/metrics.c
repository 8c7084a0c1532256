/* Counts calls, bytes, refusals and losses, and writes them in Prometheus's text format. */
#include "common/telemetry/metrics.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/telemetry/escape.h"
#include "common/telemetry/metric_registry.h"

/* As text too, since printf would write a fraction as the program's locale does. */
static const struct {
  rw_time most;
  const char *label;
} buckets[] = {
    {100 * RW_MICROSECOND, "0.0001"},
    {500 * RW_MICROSECOND, "0.0005"},
    {RW_MILLISECOND, "0.001"},
    {5 * RW_MILLISECOND, "0.005"},
    {10 * RW_MILLISECOND, "0.01"},
    {50 * RW_MILLISECOND, "0.05"},
    {100 * RW_MILLISECOND, "0.1"},
    {500 * RW_MILLISECOND, "0.5"},
    {RW_SECOND, "1"},
    {5 * RW_SECOND, "5"},
    {30 * RW_SECOND, "30"},
    {300 * RW_SECOND, "300"},
    {RW_NEVER, "+Inf"},
};

/* gRPC's codes, and then RW_WORKER_LOST. */
enum { CODES = RW_UNAUTHENTICATED + 2, MAX_FUNCTIONS = 2048 };

typedef _Atomic uint64_t counter;

typedef struct function_record {
  rw_record key;
  counter calls[CODES];
  counter latencies[RW_COUNT(buckets)];
  counter microseconds;
} function_record;

typedef enum total { RECEIVED, SENT, LOSSES, TOTALS } total;

typedef struct tenant_record {
  rw_record key;
  counter totals[TOTALS];
  counter refusals[CODES];
} tenant_record;

struct rw_metrics {
  rw_mutex lock; /* protects the registries, but not their records: a scrape delays no call */
  rw_registry functions;
  rw_registry tenants;
};

rw_metrics *rw_metrics_create(void) {
  rw_metrics *metrics = RW_NEW(rw_metrics);
  rw_mutex_init(&metrics->lock, RW_LOCK_METRICS);
  rw_registry_init(&metrics->functions, sizeof(function_record), MAX_FUNCTIONS);
  rw_registry_init(&metrics->tenants, sizeof(tenant_record), RW_MAX_TENANT_RECORDS);
  return metrics;
}

void rw_metrics_destroy(rw_metrics *metrics) {
  if (metrics != NULL) {
    rw_registry_free(&metrics->functions);
    rw_registry_free(&metrics->tenants);
    free(metrics);
  }
}

static size_t index_of(rw_status code) {
  return code == RW_WORKER_LOST ? CODES - 1 : (size_t)rw_status_from_number(code);
}

static tenant_record *find_tenant(rw_metrics *metrics, const char *tenant) {
  rw_lock(&metrics->lock);
  tenant_record *record = rw_registry_get(&metrics->tenants, tenant, "");
  rw_unlock(&metrics->lock);
  return record;
}

void rw_metrics_call(rw_metrics *metrics, const char *tenant, const char *function, rw_status code,
                     rw_time latency) {
  rw_lock(&metrics->lock);
  function_record *record = rw_registry_get(&metrics->functions, tenant, function);
  rw_unlock(&metrics->lock);
  size_t bucket = 0;
  while (latency > buckets[bucket].most) {
    bucket++;
  }
  record->calls[index_of(code)]++;
  record->latencies[bucket]++;
  record->microseconds += (uint64_t)((RW_MAX(latency, 0) + (RW_MICROSECOND / 2)) / RW_MICROSECOND);
}

void rw_metrics_add(rw_metrics *metrics, const char *tenant, uint64_t received, uint64_t sent,
                    uint64_t losses) {
  tenant_record *record = find_tenant(metrics, tenant);
  record->totals[RECEIVED] += received;
  record->totals[SENT] += sent;
  record->totals[LOSSES] += losses;
}

void rw_metrics_refusal(rw_metrics *metrics, const char *tenant, rw_status code) {
  find_tenant(metrics, tenant)->refusals[index_of(code)]++;
}

void rw_metric_begin(struct evbuffer *out, const char *name, const char *type, const char *help) {
  evbuffer_add_printf(out, "# HELP rankwire_%s %s\n# TYPE rankwire_%s %s\n", name, help, name,
                      type);
}

typedef struct labels {
  char text[(2 * sizeof(rw_quoted)) + sizeof "tenant=,function="];
} labels;

static labels labels_of(const function_record *record) {
  labels made;
  (void)snprintf(made.text, sizeof made.text, "tenant=%s,function=%s",
                 rw_quote(record->key.tenant).text, rw_quote(record->key.name).text);
  return made;
}

static void write_codes(struct evbuffer *out, const char *name, const char *others,
                        const counter counts[CODES]) {
  for (size_t code = 0; code < CODES; code++) {
    uint64_t count = counts[code];
    if (count > 0) {
      evbuffer_add_printf(out, "rankwire_%s{%s,code=\"%s\"} %" PRIu64 "\n", name, others,
                          rw_status_name(code == CODES - 1 ? RW_WORKER_LOST : (rw_status)code),
                          count);
    }
  }
}

static void write_histogram(struct evbuffer *out, const function_record *record) {
  static const char name[] = "rankwire_call_duration_seconds";
  const uint64_t million = 1000000;
  labels key = labels_of(record);
  uint64_t count = 0;
  for (size_t i = 0; i < RW_COUNT(buckets); i++) {
    count += record->latencies[i];
    evbuffer_add_printf(out, "%s_bucket{%s,le=\"%s\"} %" PRIu64 "\n", name, key.text,
                        buckets[i].label, count);
  }
  uint64_t sum = record->microseconds;
  evbuffer_add_printf(out, "%s_sum{%s} %" PRIu64 ".%06" PRIu64 "\n%s_count{%s} %" PRIu64 "\n", name,
                      key.text, sum / million, sum % million, name, key.text, count);
}

static void write_functions(struct evbuffer *out, void *const *records, size_t count) {
  rw_metric_begin(out, "calls_total", "counter", "Calls that this process has answered.");
  for (size_t i = 0; i < count; i++) {
    const function_record *record = records[i];
    write_codes(out, "calls_total", labels_of(record).text, record->calls);
  }
  rw_metric_begin(out, "call_duration_seconds", "histogram",
                  "Time from the arrival of a call to its answer.");
  for (size_t i = 0; i < count; i++) {
    write_histogram(out, records[i]);
  }
}

static void write_tenants(struct evbuffer *out, void *const *records, size_t count) {
  static const struct {
    const char *name, *help;
  } totals[TOTALS] = {
      [RECEIVED] = {"received_bytes_total", "Bytes of the requests that this process has taken."},
      [SENT] = {"sent_bytes_total", "Bytes of the replies that this process has sent."},
      [LOSSES] = {"worker_losses_total", "Workers that were lost."},
  };
  for (total which = RECEIVED; which < TOTALS; which++) {
    rw_metric_begin(out, totals[which].name, "counter", totals[which].help);
    for (size_t i = 0; i < count; i++) {
      const tenant_record *record = records[i];
      evbuffer_add_printf(out, "rankwire_%s{tenant=%s} %" PRIu64 "\n", totals[which].name,
                          rw_quote(record->key.tenant).text, (uint64_t)record->totals[which]);
    }
  }
  rw_metric_begin(out, "refusals_total", "counter", "Callers that were refused or disconnected.");
  for (size_t i = 0; i < count; i++) {
    const tenant_record *record = records[i];
    labels key;
    (void)snprintf(key.text, sizeof key.text, "tenant=%s", rw_quote(record->key.tenant).text);
    write_codes(out, "refusals_total", key.text, record->refusals);
  }
}

void rw_metrics_write(rw_metrics *metrics, struct evbuffer *out) {
  rw_lock(&metrics->lock);
  size_t functions = metrics->functions.count;
  size_t tenants = metrics->tenants.count;
  rw_unlock(&metrics->lock);
  write_functions(out, metrics->functions.records, functions);
  write_tenants(out, metrics->tenants.records, tenants);
}
