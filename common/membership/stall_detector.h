/* Telling a worker that is alive from one that is also getting somewhere. */
#pragma once

#include <rankwire/worker_table.h>

#include "common/base/clock.h"

#define RW_DEFAULT_COUNTER "step"

/* Start from {0}. Times are on a watch's clock. */
typedef struct rw_progress {
  bool reported;
  uint64_t value;
  rw_time moved;
} rw_progress;

void rw_progress_report(rw_progress *progress, uint64_t value, rw_time now);

/* RUNNING or STALLED. */
rw_worker_state rw_progress_state(const rw_progress *progress, rw_time now, rw_time stall_timeout);
