/* Lists of ranks in messages. */
#pragma once

#include <rankwire/error.h>

/* Counts every rank added, and remembers the first RW_ERROR_RANKS. Start from {0}. */
typedef struct rw_rank_list {
  size_t count;
  rw_rank ranks[RW_ERROR_RANKS];
} rw_rank_list;

typedef struct rw_rank_text {
  char text[(RW_ERROR_RANKS * sizeof "1048575, ") + 48];
} rw_rank_text;

void rw_rank_list_add(rw_rank_list *list, rw_rank rank);

/* "rank 3", "ranks 3, 5" or "ranks 0, 1, ... and 70 more". */
rw_rank_text rw_rank_list_format(const rw_rank_list *list);

/* Records the list in `error`, and returns its code. */
rw_status rw_rank_list_blame(const rw_rank_list *list, rw_error *error);
