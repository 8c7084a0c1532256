/* Whom a job waits for, and who is slow. It is a function of the workers' reports and of the
 * coordinator's open requests, with no I/O, clock or state. */
#pragma once

#include <rankwire/worker_table.h>

#include "common/base/text.h"
#include "coordinator/diagnosis/report.h"

/* A wait in words, as in `all_reduce 4,112` or `call "step" to rank 3`. */
typedef struct rw_wait_text {
  char text[RW_MAX_OPERATION + RW_MAX_SUBJECT + RW_MAX_NAME + 48];
} rw_wait_text;

typedef struct rw_diagnosed_worker {
  /* The caller sets these. */
  const rw_report *report; /* NULL unless it is live, and has sent one */
  const char *name;
  rw_rank rank;
  uintptr_t cohort;     /* steps are compared among the workers that have this in common */
  rw_time progress_age; /* since its counter last moved; negative if it has none */
  rw_time held_up_at;   /* when `held_up` was last found of it; or 0 */

  /* The results. */
  const rw_reported_wait *wait; /* what it waits in, to show; or NULL */
  rw_time waited;
  bool blocking;
  bool held_up; /* it waits, directly or not, for one that is blocking */
  bool slow;
  bool to_evict;
  uint64_t doomed_request; /* one that waits for a worker to evict, and must be failed; or 0 */
} rw_diagnosed_worker;

/* Whom a request that waits in the coordinator needs. */
typedef enum rw_request_need {
  RW_REQUEST_IS_OVER,
  RW_NEEDS_ALL_NOW,   /* a collective, which the others should reach at about the same time */
  RW_NEEDS_ALL_LATER, /* a shutdown or a regroup, which may be called long before the others do */
  RW_NEEDS_ANYONE,    /* a key or a version */
} rw_request_need;

typedef struct rw_diagnosis_input {
  rw_diagnosed_worker *workers; /* in the order of their ranks */
  int32_t count;
  rw_time now;
  rw_time paused_at;     /* when a worker was last at a breakpoint; waits count from then */
  rw_time stall_timeout; /* or RW_NEVER */
  rw_time tolerated;     /* a shorter wait is not worth logging, unless it passes that timeout */
  bool evicts_before_timeouts;

  /* Requests with one `*key` wait for the same thing. */
  rw_request_need (*find_request)(const void *context, int32_t worker, uint64_t request,
                                  uintptr_t *key);
  /* For a key of a request that needs all: whether it lacks this worker. */
  bool (*lacks)(const void *context, uintptr_t key, int32_t worker);
  const void *context;
} rw_diagnosis_input;

enum { RW_MAX_VERDICTS = 5 };

typedef struct rw_diagnosis {
  size_t count;
  rw_text_line verdicts[RW_MAX_VERDICTS]; /* those of stalls come first */
  size_t stalls;
  rw_time longest_wait; /* of those */
  bool worth_logging;
} rw_diagnosis;

/* Each adds to `diagnosis`, which starts from {0}, and to the workers' results. */
void rw_find_culprits(const rw_diagnosis_input *input, rw_diagnosis *diagnosis);
void rw_find_stragglers(const rw_diagnosis_input *input, rw_diagnosis *diagnosis);

/* Whether the report has a wait that is long enough to be worth rw_find_culprits. */
bool rw_report_has_long_wait(const rw_report *report);

rw_wait_text rw_wait_describe(const rw_diagnosis_input *input, const rw_reported_wait *wait);
