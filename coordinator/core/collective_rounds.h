/* What rounds.c and round_faults.c share. */
#pragma once

#include "coordinator/core/job_internal.h"

typedef struct rw_round_entry {
  uint64_t request; /* 0 for a worker that has not arrived */
  uint64_t stamp;   /* of its arrival, or else of its last withdrawal */
  rw_buffer *value;
  int32_t kind;
  rw_rank root;
  bool had_calls;
  bool main_thread;
} rw_round_entry;

struct rw_round {
  LIST_ENTRY(rw_round) rounds;
  int32_t group; /* the first kind of those that meet each other */
  char name[RW_MAX_NAME + 1];
  int32_t arrivals;
  int32_t main_threads;
  uint64_t last_stamp;
  size_t bytes;
  rw_memo memo;
  rw_round_entry by_rank[]; /* by rank */
};

/* `kind` is a rankwire.v1.Arrival.Round that we know. */
const char *rw_round_kind_name(int32_t kind);

/* Whether a round of this group can still end well. */
RW_MUST_USE rw_status rw_round_check_feasible(rw_job *job, int32_t group, rw_error *error);
/* Whether all that have arrived called the same operation. */
RW_MUST_USE rw_status rw_round_check_agreed(const rw_job *job, const rw_round *round,
                                            rw_error *error);
/* Whether the workers have waited in different rounds for too long. */
RW_MUST_USE rw_status rw_round_check_apart(rw_job *job, rw_error *error);
/* Whom `member` is waiting for. */
void rw_round_describe_wait(const rw_job *job, const rw_round *round, const rw_member *member,
                            rw_error *answer);
