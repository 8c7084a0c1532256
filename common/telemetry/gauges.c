/* The gauges of one scrape. Sources report under their own locks, so formatting comes later. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "common/telemetry/escape.h"
#include "common/telemetry/metric_registry.h"
#include "common/telemetry/metrics.h"

enum { MAX_JOBS = 4096, MAX_QUOTAS = 8 * RW_MAX_TENANT_RECORDS };

typedef struct job_record {
  rw_record key;
  int source;
  uint64_t counts[RW_LOST + 1];
} job_record;

typedef struct quota_record {
  rw_record key;
  uint64_t used;
  uint64_t limit;
} quota_record;

struct rw_scrape {
  int source; /* from 1 */
  rw_registry jobs;
  rw_registry quotas;
  const char *leader_value; /* "1" or "0"; NULL if the process is in no election */
};

rw_scrape *rw_scrape_create(void) {
  rw_scrape *scrape = RW_NEW(rw_scrape);
  rw_registry_init(&scrape->jobs, sizeof(job_record), MAX_JOBS);
  rw_registry_init(&scrape->quotas, sizeof(quota_record), MAX_QUOTAS);
  return scrape;
}

void rw_scrape_next_source(rw_scrape *scrape) { scrape->source++; }

void rw_scrape_workers(rw_scrape *scrape, const char *tenant, const char *job,
                       const uint32_t counts[RW_LOST + 1]) {
  job_record *record = rw_registry_get(&scrape->jobs, tenant, job);
  if (record->source == 0 || record->source == scrape->source) {
    record->source = scrape->source;
    for (int state = RW_UNINITED; state <= RW_LOST; state++) {
      record->counts[state] += counts[state];
    }
  }
}

void rw_scrape_is_leader(rw_scrape *scrape, bool is_leader) {
  scrape->leader_value = is_leader ? "1" : "0";
}

void rw_scrape_quota(rw_scrape *scrape, const char *tenant, const char *quota, uint64_t used,
                     uint64_t limit) {
  quota_record *record = rw_registry_get(&scrape->quotas, tenant, quota);
  record->used = used;
  record->limit = limit;
}

static void write_jobs(const rw_registry *jobs, struct evbuffer *out) {
  rw_metric_begin(out, "workers", "gauge", "Workers of each job, by state.");
  for (size_t i = 0; i < jobs->count; i++) {
    const job_record *record = jobs->records[i];
    for (int state = RW_UNINITED; state <= RW_LOST; state++) {
      evbuffer_add_printf(out, "rankwire_workers{tenant=%s,job_name=%s,state=\"%s\"} %" PRIu64 "\n",
                          rw_quote(record->key.tenant).text, rw_quote(record->key.name).text,
                          rw_worker_state_name((rw_worker_state)state), record->counts[state]);
    }
  }
}

static void write_quotas(const rw_registry *quotas, bool limits, struct evbuffer *out) {
  const char *name = limits ? "quota_limit" : "quota_used";
  rw_metric_begin(out, name, "gauge",
                  limits ? "How much a tenant may use." : "How much of a quota a tenant uses.");
  /* Different quotas do not add up, so the overflow record is left out. */
  for (size_t i = 0; i < RW_MIN(quotas->count, quotas->limit); i++) {
    const quota_record *record = quotas->records[i];
    evbuffer_add_printf(out, "rankwire_%s{tenant=%s,quota=%s} %" PRIu64 "\n", name,
                        rw_quote(record->key.tenant).text, rw_quote(record->key.name).text,
                        limits ? record->limit : record->used);
  }
}

void rw_scrape_finish(rw_scrape *scrape, struct evbuffer *out) {
  if (scrape->leader_value != NULL) {
    rw_metric_begin(out, "leading", "gauge", "Whether this coordinator leads those of its etcd.");
    evbuffer_add_printf(out, "rankwire_leading %s\n", scrape->leader_value);
  }
  write_jobs(&scrape->jobs, out);
  write_quotas(&scrape->quotas, false, out);
  write_quotas(&scrape->quotas, true, out);
  rw_registry_free(&scrape->jobs);
  rw_registry_free(&scrape->quotas);
  free(scrape);
}
