/* Keeps samples of step times, and takes their quantiles. */
#include "common/telemetry/steps.h"

#include <stdlib.h>

#include "common/base/memory.h"

static const rw_time shortest_sample = RW_SECOND / 4;
/* A summary reaches back this far, and further if that takes fewer samples than these. */
static const rw_time window = 6 * RW_SECOND;
enum { FEWEST_SAMPLES = 5 };

void rw_steps_add(rw_steps *steps, rw_time time, rw_time waited) {
  rw_step_sample *open = &steps->open;
  *open = (rw_step_sample){open->time + time, open->waited + waited, open->steps + 1};
  if (open->time >= shortest_sample) {
    steps->samples[steps->count++ % RW_STEP_SAMPLES] = *open;
    *open = (rw_step_sample){0};
  }
}

static int compare_times(const void *one, const void *other) {
  rw_time first = *(const rw_time *)one;
  rw_time second = *(const rw_time *)other;
  return (first > second) - (first < second);
}

rw_step_summary rw_steps_summarize(const rw_steps *steps) {
  const rw_step_sample *open = &steps->open;
  if (steps->count == 0) {
    rw_time count = RW_MAX(open->steps, 1);
    return (rw_step_summary){open->time / count, (open->time - open->waited) / count, 0};
  }
  rw_time times[RW_STEP_SAMPLES];
  rw_time works[RW_STEP_SAMPLES];
  rw_time covered = 0;
  size_t used = 0;
  for (; used < RW_MIN(steps->count, (size_t)RW_STEP_SAMPLES) &&
         (covered < window || used < FEWEST_SAMPLES);
       used++) {
    const rw_step_sample *sample = &steps->samples[(steps->count - 1 - used) % RW_STEP_SAMPLES];
    times[used] = sample->time / sample->steps;
    works[used] = (sample->time - sample->waited) / sample->steps;
    covered += sample->time;
  }
  qsort(times, used, sizeof *times, compare_times);
  qsort(works, used, sizeof *works, compare_times);
  bool enough = used >= FEWEST_SAMPLES && covered >= window / 2;
  size_t middle = (used - 1) / 2;
  return (rw_step_summary){times[middle], works[middle], enough ? works[(used - 1) / 4] : 0};
}
