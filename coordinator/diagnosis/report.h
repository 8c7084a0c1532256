/* A worker's last rankwire.v1.Activity, as its coordinator keeps it. Its text is cleaned, its size
 * is bounded, and its times are on the job's clock. */
#pragma once

#include "common/telemetry/activity.h"

enum { RW_NO_WORKER = -1 };

/* The fields are as in rankwire.v1.Wait. */
typedef struct rw_reported_wait {
  rankwire_v1_Wait_Kind kind;
  rankwire_v1_Wait_Thread thread;
  bool presumed;
  int32_t peer; /* of a CALL: the callee's index among the job's workers, or RW_NO_WORKER */
  uint64_t request, group, sequence;
  rw_time since;
  rw_time deadline; /* or RW_NEVER */
  char operation[RW_MAX_OPERATION + 1];
  char subject[RW_MAX_SUBJECT + 1];
} rw_reported_wait;

typedef struct rw_reported_group {
  uint64_t id;
  int32_t rank;
  uint64_t entered;
} rw_reported_group;

typedef struct rw_report {
  rw_time at;
  rw_time main_idle, handlers_idle;
  rw_time usual_step, median_time, median_work, low_work; /* 0 if they are not known */
  bool at_breakpoint;
  bool evict_stalled;
  size_t group_count;
  rw_reported_group *groups;
  size_t wait_count;
  rw_reported_wait waits[];
} rw_report;

typedef int32_t rw_find_worker_fn(const void *context, upb_StringView name);

/* Release it with free(). */
rw_report *rw_report_from_wire(const rankwire_v1_Activity *activity, rw_time now,
                               rw_find_worker_fn *find_worker, const void *context);
