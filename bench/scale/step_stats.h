/* What the members of one process have to report of the step that they are taking together. Safe
 * from any thread, and under a member's lock. */
#pragma once

#include <rankwire/worker_table.h>

#include "common/base/clock.h"

typedef struct step_stats step_stats;

typedef enum milestone {
  MILESTONE_ASKED,
  MILESTONE_CONNECTED,
  MILESTONE_TABLE,
  MILESTONE_DONE,
  MILESTONES,
} milestone;

step_stats *step_stats_create(int32_t world_size);
void step_stats_destroy(step_stats *counts);

void step_stats_begin(step_stats *counts, int32_t members);
void step_stats_record(step_stats *counts, milestone reached);
void step_stats_table(step_stats *counts, size_t bytes, rw_time reading);
void step_stats_loss(step_stats *counts, rw_rank rank);
/* Each member does this once in each step. `failure` is NULL if all went well. */
void step_stats_finish(step_stats *counts, const char *failure);

/* Waits until every member has finished, and prints one line of JSON. Its instants are seconds of
 * the monotonic clock, which all processes share. */
void step_stats_report(step_stats *counts);
