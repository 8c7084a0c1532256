/* The parts of a verdict's sentences. */
#pragma once

#include "common/base/error.h"
#include "coordinator/diagnosis/diagnosis.h"

/* Indexes into the input's workers, in rising order. */
typedef struct rw_worker_set {
  int32_t *workers;
  size_t count;
} rw_worker_set;

/* Each appends as much as fits. */
RW_PRINTF(2) void rw_sentence_add(rw_text_line *sentence, const char *format, ...);
/* "rank 2", "ranks 0, 1 and 3", "ranks 0-499 and 501-999". One without a rank has its name. */
void rw_sentence_add_workers(rw_text_line *sentence, const rw_diagnosis_input *input,
                             rw_worker_set set);
/* "35 ms", "1.2 s" or "12 s" */
void rw_sentence_add_time(rw_text_line *sentence, rw_time span);
/* `all_reduce 4,112` or `call "step"` */
void rw_sentence_add_wait(rw_text_line *sentence, const rw_reported_wait *wait);

static inline const char *rw_by_number(rw_worker_set set, const char *one, const char *several) {
  return set.count == 1 ? one : several;
}
