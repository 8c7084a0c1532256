/* A round: one barrier, gather, broadcast or other wait that ends when every member has arrived. */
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
  int32_t group; /* arrivals of one group and name share a round; see `kinds` */
  char name[RW_MAX_NAME + 1];
  int32_t arrivals;
  int32_t main_threads;
  uint64_t last_stamp;
  size_t bytes;
  rw_memo memo;
  rw_round_entry by_rank[];
};

/* `kind` is a rankwire.v1.Arrival.Round that we know. */
const char *rw_round_kind_name(int32_t kind);

/* Fails if a member that a round of this group needs is gone or regrouping. */
RW_MUST_USE rw_status rw_round_check_feasible(rw_job *job, int32_t group, rw_error *error);
/* Fails unless all that have arrived called the same operation. */
RW_MUST_USE rw_status rw_round_check_agreed(const rw_job *job, const rw_round *round,
                                            rw_error *error);
/* Fails once all the workers have waited in different rounds for a heartbeat timeout. */
RW_MUST_USE rw_status rw_round_check_apart(rw_job *job, rw_error *error);
/* The error for a timeout of `member`, which names the ranks that have not arrived. */
void rw_round_describe_wait(const rw_job *job, const rw_round *round, const rw_member *member,
                            rw_error *answer);
