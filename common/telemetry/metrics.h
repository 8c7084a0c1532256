/* Counters and gauges, and Prometheus's text format. */
#pragma once

#include <event2/buffer.h>

#include "common/telemetry/telemetry.h"

/* Safe from any thread. */
typedef struct rw_metrics rw_metrics;

rw_metrics *rw_metrics_create(void);
void rw_metrics_destroy(rw_metrics *metrics);

void rw_metrics_call(rw_metrics *metrics, const char *tenant, const char *function, rw_status code,
                     rw_time latency);
void rw_metrics_add(rw_metrics *metrics, const char *tenant, uint64_t received, uint64_t sent,
                    uint64_t losses);
void rw_metrics_refusal(rw_metrics *metrics, const char *tenant, rw_status code);
void rw_metrics_write(rw_metrics *metrics, struct evbuffer *out);

/* The lines that come before a metric's samples. `name` lacks the prefix "rankwire_". */
void rw_metric_begin(struct evbuffer *out, const char *name, const char *type, const char *help);

/* Collects the gauges of one scrape. Of two sources that report one job, the first wins. */
rw_scrape *rw_scrape_create(void);
void rw_scrape_next_source(rw_scrape *scrape);
/* Frees `scrape`. */
void rw_scrape_finish(rw_scrape *scrape, struct evbuffer *out);
