/* The ranks that had not arrived when a wait timed out, for its error message. Workers that share a
 * timeout withdraw one after the other, and the last of them must not name the first as missing. */
#pragma once

#include "common/base/clock.h"
#include "common/membership/worker_table.h"

/* Stamps put arrivals and withdrawals in order. Start from {.since = ...}. */
typedef struct rw_missing_ranks {
  uint64_t since; /* the stamp of the arrival that timed out */
  rw_rank_list missing;
  rw_rank_list gave_up; /* ranks that arrived, and withdrew after `since` */
  size_t unranked;      /* missing workers that have no rank, and the name of the first */
  char name[RW_MAX_NAME + 1];
} rw_missing_ranks;

/* `name` counts only with RW_NO_RANK. `withdrew` is the stamp of that worker's last withdrawal, or
 * 0. */
void rw_missing_ranks_add(rw_missing_ranks *absent, rw_rank rank, const char *name,
                          uint64_t withdrew);

/* "6 of 8 workers joined; missing ranks 3, 5". Somebody must be absent. */
void rw_missing_ranks_describe(const rw_missing_ranks *absent, int32_t expected, const char *verb,
                               rw_error *error);

/* A cached error. Finding the ranks to name means reading every rank, and every rank may ask, so a
 * large job gives the same answer until its next tick. Start from {0}. */
typedef struct rw_memo {
  int64_t subject; /* never 0 once it holds an answer */
  rw_time at;
  rw_error answer;
} rw_memo;

/* Whether `answer` is still good. If not, the caller is to write it anew. */
bool rw_memo_holds(rw_memo *memo, int64_t subject, int32_t ranks, rw_time now);
