/* Writes workers' spans in Chrome's JSON trace format, which Perfetto opens. */
#pragma once

#include <stdio.h>

#include "cli/job_view.h"
#include "proto/inspect.upb.h"

/* When the worker's clock read `at`, it was ahead of ours by between `low` and `high`. */
typedef struct rw_clock_offset {
  rw_time at, low, high;
} rw_clock_offset;

typedef struct rw_timeline {
  FILE *file;
  rw_time zero;   /* on our clock */
  size_t last_id; /* of a track or an async slice; start it at the number of workers */
} rw_timeline;

void rw_timeline_begin(const rw_timeline *timeline);
/* `offsets` are from before and after the recording. It reorders the reply's spans. */
void rw_timeline_add(rw_timeline *timeline, size_t index, const rw_job_row *worker,
                     const rw_clock_offset offsets[2], rankwire_v1_TraceReply *reply);
void rw_timeline_end(const rw_timeline *timeline);
