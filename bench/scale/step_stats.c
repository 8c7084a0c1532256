/* Collects the times and failures of one step, and prints them as JSON. */
#include "bench/scale/step_stats.h"

#include <pthread.h>

#include "bench/faults/require.h"
#include "common/base/memory.h"

typedef struct step {
  int32_t unfinished;
  int32_t failures;
  rw_time first[MILESTONES];
  rw_time last[MILESTONES];
  size_t table_bytes;
  rw_time reading;
} step;

struct step_stats {
  pthread_mutex_t lock;
  pthread_cond_t finished;
  step step;
  int32_t world_size;
  bool lost[]; /* as any member has heard, in any step */
};

step_stats *step_stats_create(int32_t world_size) {
  step_stats *counts = calloc(1, sizeof *counts + ((size_t)world_size * sizeof(bool)));
  require(counts != NULL, "no memory for the statistics");
  pthread_mutex_init(&counts->lock, NULL);
  pthread_cond_init(&counts->finished, NULL);
  counts->world_size = world_size;
  return counts;
}

void step_stats_destroy(step_stats *counts) { free(counts); }

void step_stats_begin(step_stats *counts, int32_t members) {
  pthread_mutex_lock(&counts->lock);
  counts->step = (step){.unfinished = members};
  pthread_mutex_unlock(&counts->lock);
}

void step_stats_record(step_stats *counts, milestone reached) {
  pthread_mutex_lock(&counts->lock);
  counts->step.last[reached] = rw_now();
  if (counts->step.first[reached] == 0) {
    counts->step.first[reached] = counts->step.last[reached];
  }
  pthread_mutex_unlock(&counts->lock);
}

void step_stats_table(step_stats *counts, size_t bytes, rw_time reading) {
  step_stats_record(counts, MILESTONE_TABLE);
  pthread_mutex_lock(&counts->lock);
  counts->step.table_bytes = RW_MAX(counts->step.table_bytes, bytes);
  counts->step.reading += reading;
  pthread_mutex_unlock(&counts->lock);
}

void step_stats_loss(step_stats *counts, rw_rank rank) {
  pthread_mutex_lock(&counts->lock);
  counts->lost[rank] = true;
  pthread_mutex_unlock(&counts->lock);
}

void step_stats_finish(step_stats *counts, const char *failure) {
  step_stats_record(counts, MILESTONE_DONE);
  pthread_mutex_lock(&counts->lock);
  if (failure != NULL && counts->step.failures++ == 0) {
    (void)fprintf(stderr, "a member failed: %s\n", failure);
  }
  if (--counts->step.unfinished == 0) {
    pthread_cond_signal(&counts->finished);
  }
  pthread_mutex_unlock(&counts->lock);
}

void step_stats_report(step_stats *counts) {
  static const char *const names[MILESTONES] = {"asked", "connected", "table", "done"};
  const step *taken = &counts->step;
  pthread_mutex_lock(&counts->lock);
  while (taken->unfinished > 0) {
    pthread_cond_wait(&counts->finished, &counts->lock);
  }
  printf("{\"failures\": %d, \"table_bytes\": %zu, \"reading\": %.6f", taken->failures,
         taken->table_bytes, rw_seconds(taken->reading));
  for (size_t i = 0; i < MILESTONES; i++) {
    printf(", \"first_%s\": %.6f, \"last_%s\": %.6f", names[i], rw_seconds(taken->first[i]),
           names[i], rw_seconds(taken->last[i]));
  }
  printf(", \"lost\": [");
  const char *separator = "";
  for (rw_rank rank = 0; rank < counts->world_size; rank++) {
    if (counts->lost[rank]) {
      printf("%s%d", separator, rank);
      separator = ", ";
    }
  }
  pthread_mutex_unlock(&counts->lock);
  require(puts("]}") >= 0 && fflush(stdout) == 0, "no output");
}
