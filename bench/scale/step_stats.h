/* What the members of one process have to report of the step that they are taking together. Safe
 * from any thread, and under a member's lock. */
#ifndef RW_BENCH_SCALE_STEP_STATS_H
#define RW_BENCH_SCALE_STEP_STATS_H

#include <rankwire/worker_table.h>

#include "common/base/clock.h"

typedef struct tally tally;

typedef enum milestone {
  MILESTONE_ASKED,
  MILESTONE_CONNECTED,
  MILESTONE_TABLE,
  MILESTONE_DONE,
  MILESTONES,
} milestone;

tally *tally_create(int32_t world_size);
void tally_destroy(tally *counts);

void tally_begin(tally *counts, int32_t members);
void tally_note(tally *counts, milestone reached);
void tally_table(tally *counts, size_t bytes, rw_time reading);
void tally_loss(tally *counts, rw_rank rank);
/* Each member does this once in each step. `failure` is NULL if all went well. */
void tally_finish(tally *counts, const char *failure);

/* Waits until every member has finished, and prints one line of JSON. Its instants are seconds of
 * the monotonic clock, which all processes share. */
void tally_report(tally *counts);

#endif
