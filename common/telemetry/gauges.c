/* The gauges of one scrape. Sources report under their own locks, so formatting comes later. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/telemetry/escape.h"
#include "common/telemetry/metric_registry.h"
#include "common/telemetry/metrics.h"

enum {
  MAX_JOBS = 4096,
  MAX_LIMITED = 4096,
  MAX_QUOTAS = 8 * RW_MAX_TENANT_RECORDS,
  /* Of snapshots, and again of groups. */
  MAX_PARTS = 8192,
  MAX_PARTS_OF_TENANT = 256,
};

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

typedef struct limited_record {
  rw_record key;
  uint64_t count;
} limited_record;

typedef enum part_kind { SNAPSHOT, GROUP, PART_KINDS } part_kind;

/* A snapshot or a group of a job. */
typedef struct part_record {
  rw_record job;
  char name[RW_MAX_NAME + 1];
  part_kind kind;
  uint64_t values[RW_LOST + 2];
  STAILQ_ENTRY(part_record) next;
} part_record;

typedef struct tenant_record {
  rw_record key;
  size_t parts[PART_KINDS];
} tenant_record;

struct rw_scrape {
  int source; /* from 1 */
  rw_registry jobs;
  rw_registry quotas;
  rw_registry limited;
  rw_registry tenants;
  STAILQ_HEAD(, part_record) parts[PART_KINDS];
  rw_map part_index;
  size_t part_counts[PART_KINDS];
  const char *leader_value; /* "1" or "0"; NULL if the process is in no election */
};

rw_scrape *rw_scrape_create(void) {
  rw_scrape *scrape = RW_NEW(rw_scrape);
  rw_registry_init(&scrape->jobs, sizeof(job_record), MAX_JOBS);
  rw_registry_init(&scrape->quotas, sizeof(quota_record), MAX_QUOTAS);
  rw_registry_init(&scrape->limited, sizeof(limited_record), MAX_LIMITED);
  rw_registry_init(&scrape->tenants, sizeof(tenant_record), RW_MAX_TENANT_RECORDS);
  STAILQ_INIT(&scrape->parts[SNAPSHOT]);
  STAILQ_INIT(&scrape->parts[GROUP]);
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

/* `part` has its kind and its values. */
static bool add_part(rw_scrape *scrape, const char *tenant, const char *job, const char *name,
                     const part_record *part) {
  tenant_record *owner = rw_registry_get(&scrape->tenants, tenant, "");
  if (owner->parts[part->kind] == MAX_PARTS_OF_TENANT ||
      scrape->part_counts[part->kind] == MAX_PARTS) {
    return false;
  }
  owner->parts[part->kind]++;
  scrape->part_counts[part->kind]++;
  part_record *record = RW_NEW(part_record);
  rw_text_copy(record->job.tenant, sizeof record->job.tenant, tenant);
  rw_text_copy(record->job.name, sizeof record->job.name, job);
  rw_text_copy(record->name, sizeof record->name, name);
  record->kind = part->kind;
  memcpy(record->values, part->values, sizeof record->values);
  /* Jobs of one name differ in their launch, which is no label. The first is shown. */
  rw_key labels = {record, offsetof(part_record, values)};
  if (rw_map_get(&scrape->part_index, labels) != NULL) {
    free(record);
    return true;
  }
  rw_map_put(&scrape->part_index, labels, record);
  STAILQ_INSERT_TAIL(&scrape->parts[part->kind], record, next);
  return true;
}

bool rw_scrape_snapshot(rw_scrape *scrape, const char *tenant, const char *job, const char *name,
                        rw_snapshot_gauges gauges) {
  return add_part(
      scrape, tenant, job, name,
      &(part_record){.kind = SNAPSHOT, .values = {gauges.version, gauges.bytes, gauges.holders}});
}

void rw_scrape_group(rw_scrape *scrape, const char *tenant, const char *job, const char *name,
                     uint64_t generation, const uint32_t counts[RW_LOST + 1]) {
  part_record group = {.kind = GROUP, .values = {generation}};
  for (int state = RW_UNINITED; state <= RW_LOST; state++) {
    group.values[1 + state] = counts[state];
  }
  add_part(scrape, tenant, job, name, &group);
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

void rw_scrape_limited(rw_scrape *scrape, const char *tenant, const char *source, uint64_t count) {
  limited_record *record = rw_registry_get(&scrape->limited, tenant, source);
  record->count += count;
}

static void write_limited(const rw_registry *limited, struct evbuffer *out) {
  rw_metric_begin(out, "connections_limited_total", "counter",
                  "Connections that were closed, or whose call was refused, at a limit.");
  for (size_t i = 0; i < limited->count; i++) {
    const limited_record *record = limited->records[i];
    evbuffer_add_printf(
        out, "rankwire_connections_limited_total{tenant=%s,source=%s} %" PRIu64 "\n",
        rw_quote(record->key.tenant).text, rw_quote(record->key.name).text, record->count);
  }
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

static void write_snapshots(const rw_scrape *scrape, struct evbuffer *out) {
  static const struct {
    const char *name;
    const char *help;
  } metrics[] = {{"snapshot_version", "The newest version of each snapshot."},
                 {"snapshot_bytes", "The size of that version."},
                 {"snapshot_holders", "Live workers that have that version whole."}};
  for (size_t i = 0; i < RW_COUNT(metrics); i++) {
    rw_metric_begin(out, metrics[i].name, "gauge", metrics[i].help);
    STAILQ_EACH (record, &scrape->parts[SNAPSHOT], next) {
      evbuffer_add_printf(out, "rankwire_%s{tenant=%s,job_name=%s,snapshot=%s} %" PRIu64 "\n",
                          metrics[i].name, rw_quote(record->job.tenant).text,
                          rw_quote(record->job.name).text, rw_quote(record->name).text,
                          record->values[i]);
    }
  }
}

static void write_groups(const rw_scrape *scrape, struct evbuffer *out) {
  rw_metric_begin(out, "group_workers", "gauge", "Workers of each named group, by state.");
  STAILQ_EACH (record, &scrape->parts[GROUP], next) {
    for (int state = RW_UNINITED; state <= RW_LOST; state++) {
      evbuffer_add_printf(
          out, "rankwire_group_workers{tenant=%s,job_name=%s,group=%s,state=\"%s\"} %" PRIu64 "\n",
          rw_quote(record->job.tenant).text, rw_quote(record->job.name).text,
          rw_quote(record->name).text, rw_worker_state_name((rw_worker_state)state),
          record->values[1 + state]);
    }
  }
  rw_metric_begin(out, "group_generation", "gauge", "The generation of each named group.");
  STAILQ_EACH (record, &scrape->parts[GROUP], next) {
    evbuffer_add_printf(out,
                        "rankwire_group_generation{tenant=%s,job_name=%s,group=%s} %" PRIu64 "\n",
                        rw_quote(record->job.tenant).text, rw_quote(record->job.name).text,
                        rw_quote(record->name).text, record->values[0]);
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
  write_limited(&scrape->limited, out);
  write_snapshots(scrape, out);
  write_groups(scrape, out);
  for (part_kind kind = SNAPSHOT; kind < PART_KINDS; kind++) {
    RW_EACH_SAFE (record, STAILQ_FIRST(&scrape->parts[kind]), STAILQ_NEXT(record, next)) {
      free(record);
    }
  }
  rw_map_clear(&scrape->part_index);
  rw_registry_free(&scrape->tenants);
  rw_registry_free(&scrape->jobs);
  rw_registry_free(&scrape->quotas);
  rw_registry_free(&scrape->limited);
  free(scrape);
}
