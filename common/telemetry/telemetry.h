/* What operators see of a process: Prometheus metrics, and an audit log of JSON lines.
 *
 * Every function but the first does nothing with a NULL `telemetry`, which is what a process that
 * has neither gets. Those that record are safe from any thread and under any lock, never wait for a
 * file or a socket, and keep their memory bounded whatever a peer sends. */
#pragma once

#include <rankwire/identity.h>

#include "common/membership/worker_table.h"
#include "common/tls/credentials.h"

typedef struct rw_telemetry rw_telemetry;

/* Listens at `metrics` unless it is NULL, and opens `audit_log` unless it is empty. `credentials`
 * are borrowed. Free it with rw_telemetry_destroy, after its sources are removed. */
RW_MUST_USE rw_status rw_telemetry_create(const rw_address *metrics, const char *audit_log,
                                          const rw_credentials *credentials,
                                          rw_telemetry **telemetry, rw_error *error);
void rw_telemetry_destroy(rw_telemetry *telemetry);

/* A call that this process has answered. `function` is a name that the process itself chose. */
void rw_telemetry_call(rw_telemetry *telemetry, const char *tenant, const char *function,
                       rw_status code, rw_time latency);
void rw_telemetry_bytes(rw_telemetry *telemetry, const char *tenant, uint64_t received,
                        uint64_t sent);

/* A caller was refused, or disconnected. `caller` and `origin` are NULL if they are not known.
 * `method` is the gRPC path or the function. */
void rw_telemetry_refusal(rw_telemetry *telemetry, const rw_identity *caller,
                          const rw_certificate_id *certificate, const rw_address *origin,
                          const char *method, const rw_error *reason);

typedef enum rw_worker_event {
  RW_WORKER_JOINED,
  RW_WORKER_LEFT,
  RW_WORKER_WAS_LOST,
  RW_WORKER_WAS_EVICTED /* by the coordinator itself, after the loss that this causes */
} rw_worker_event;

/* `certificate` is the one that it joined with. `origin` is where its stream came from, whatever
 * address it claims. */
void rw_telemetry_worker(rw_telemetry *telemetry, rw_worker_event event, const char *tenant,
                         const char *job, const rw_worker_row *worker,
                         const rw_certificate_id *certificate, const rw_address *origin);

/* Counts a loss that another process has found, and has logged. */
void rw_telemetry_loss(rw_telemetry *telemetry, const char *tenant);

typedef enum rw_job_event { RW_JOB_CREATED, RW_JOB_COLLECTED } rw_job_event;

void rw_telemetry_job(rw_telemetry *telemetry, rw_job_event event, const char *tenant,
                      const char *job);
/* `admin`, `certificate` and `origin` are NULL if nobody asked for it. */
void rw_telemetry_removal(rw_telemetry *telemetry, const char *tenant, const char *job,
                          const rw_identity *admin, const rw_certificate_id *certificate,
                          const rw_address *origin, const char *cause);

/* `caller` has acted on a worker: `event` is "stack", "trace", "debug" or "evicted". Or it is
 * "renewed", with no `worker`. `origin` is NULL if it is not known. */
void rw_telemetry_access(rw_telemetry *telemetry, const char *event, const char *tenant,
                         const char *job, const char *worker, const rw_identity *caller,
                         const rw_certificate_id *certificate, const rw_address *origin);

/* Gauges are read at each scrape, on its thread, which holds only RW_LOCK_METRIC_SOURCES. */
typedef struct rw_scrape rw_scrape;
typedef void (*rw_collect_fn)(void *context, rw_scrape *scrape);

void rw_telemetry_add_source(rw_telemetry *telemetry, rw_collect_fn collect, void *context);
/* Waits for a scrape that is under way, so hold no lock that `collect` takes. */
void rw_telemetry_remove_source(rw_telemetry *telemetry, const void *context);

/* `counts` is by rw_worker_state. If two sources report one job, the one added last wins. */
void rw_scrape_workers(rw_scrape *scrape, const char *tenant, const char *job,
                       const uint32_t counts[RW_LOST + 1]);
typedef struct rw_snapshot_gauges {
  uint64_t version;
  uint64_t bytes;
  uint64_t holders;
} rw_snapshot_gauges;

/* Returns false once the scrape has no room for more of this tenant's. */
bool rw_scrape_snapshot(rw_scrape *scrape, const char *tenant, const char *job, const char *name,
                        rw_snapshot_gauges gauges);
void rw_scrape_group(rw_scrape *scrape, const char *tenant, const char *job, const char *name,
                     uint64_t generation, const uint32_t counts[RW_LOST + 1]);
/* How many connections of this tenant and source address have been closed or refused at a limit. */
void rw_scrape_limited(rw_scrape *scrape, const char *tenant, const char *source, uint64_t count);
void rw_scrape_is_leader(rw_scrape *scrape, bool is_leader);
void rw_scrape_quota(rw_scrape *scrape, const char *tenant, const char *quota, uint64_t used,
                     uint64_t limit);
