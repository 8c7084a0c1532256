/* The times of a worker's last steps, and how much of each was work and not waiting. No lock or
 * clock. */
#pragma once

#include <stddef.h>

#include "common/base/clock.h"

enum { RW_STEP_SAMPLES = 24 };

/* Short steps are taken together, so that a sample lasts a quarter of a second at least. */
typedef struct rw_step_sample {
  rw_time time, waited;
  int64_t steps;
} rw_step_sample;

/* Start from {0}. */
typedef struct rw_steps {
  rw_step_sample samples[RW_STEP_SAMPLES];
  size_t count; /* of all that there have been */
  rw_step_sample open;
} rw_steps;

/* Each is for one step, and as in rankwire.v1.Steps. */
typedef struct rw_step_summary {
  rw_time median_time, median_work, low_work;
} rw_step_summary;

void rw_steps_add(rw_steps *steps, rw_time time, rw_time waited);
/* All 0 before the first step. */
rw_step_summary rw_steps_summarize(const rw_steps *steps);
