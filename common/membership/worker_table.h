/* The worker table, as the library sees and changes it. */
#pragma once

#include <rankwire/worker_table.h>

#include "common/base/rank_list.h"
#include "common/net/address.h"

enum { RW_CAUSE_SIZE = 128 };

typedef struct rw_worker_row {
  rw_worker_info info;
  uint64_t incarnation;      /* 0 if not known */
  char cause[RW_CAUSE_SIZE]; /* how it was lost: "it was silent for 5 s" */
  /* As in rankwire.v1.Worker. The last two mean nothing without a group. */
  char group[RW_MAX_GROUP_NAME + 1];
  rw_rank group_rank;
  bool inherited;
} rw_worker_row;

/* The worker whose agent owns the table. All empty if none does. */
typedef struct rw_worker_self {
  char name[RW_MAX_NAME + 1];
  uint64_t incarnation;
  uint64_t instance; /* of the job; 0 if not known */
  uint64_t joined;   /* as in the last rankwire.v1.Table */
  bool supervised;   /* a coordinator is watching the workers, and reports their losses */
} rw_worker_self;

/* Looks up `name`, or `rank` if that is NULL. */
RW_MUST_USE rw_status rw_worker_table_find(const rw_worker_table *table, const char *name,
                                           rw_rank rank, rw_worker_row *row, rw_error *error);
RW_MUST_USE rw_status rw_worker_table_insert(rw_worker_table *table, const rw_worker_row *row,
                                             rw_error *error);

/* Gives the worker of that name, if any, the row's state, incarnation and cause. */
void rw_worker_table_update(rw_worker_table *table, const rw_worker_row *row);

/* For a worker of a named group: adds the row, or puts it in the place of its namesake. It may have
 * no rank. */
RW_MUST_USE rw_status rw_worker_table_put(rw_worker_table *table, const rw_worker_row *row,
                                          rw_error *error);

/* Makes every worker COMPLETED that is not LOST. The observer hears nothing of it. */
void rw_worker_table_complete_all(rw_worker_table *table);

/* What rw_worker_table_group gives, or with a `group` of NULL rw_worker_table_all, for free(). NULL
 * if memory ran out. */
rw_worker_info *rw_worker_table_list(const rw_worker_table *table, const char *group,
                                     size_t *count);

/* Hears of each change of state, in order. It runs under the table's lock and others, so it may
 * only start a timer or submit a task. */
typedef void (*rw_worker_observer_fn)(void *context, const rw_worker_row *row);
void rw_worker_table_observe(rw_worker_table *table, rw_worker_observer_fn observer, void *context);

/* Tells the observer of a worker that is not in the table. */
void rw_worker_table_announce(rw_worker_table *table, const rw_worker_row *row);

/* Takes the rows of `next`, which gets the old ones, and tells the observer of the newcomers. */
void rw_worker_table_replace(rw_worker_table *table, rw_worker_table *next, uint64_t generation);

RW_MUST_USE rw_status rw_worker_table_copy(rw_worker_table *to, const rw_worker_table *from,
                                           rw_error *error);

/* Checks that the ranks are 0 to size - 1, and gives a digest, never 0, of names and addresses. */
RW_MUST_USE rw_status rw_worker_table_digest(const rw_worker_table *table, uint64_t *digest,
                                             rw_error *error);

/* 0 until rw_worker_table_replace, and 1 for a copy. It takes no lock. */
uint64_t rw_worker_table_generation(const rw_worker_table *table);

rw_worker_self rw_worker_table_self(const rw_worker_table *table);
void rw_worker_table_set_self(rw_worker_table *table, const rw_worker_self *self);

/* RW_WORKER_LOST, naming them, if any members of the generation are LOST or have been replaced.
 * Those of named groups count only with `of_groups`. */
RW_MUST_USE rw_status rw_worker_table_check_losses(const rw_worker_table *table, bool of_groups,
                                                   rw_error *error);
/* Makes the row of a replacement stand for the member whose rank it has inherited. */
void rw_worker_row_as_member(rw_worker_row *row);

typedef struct rw_worker_text {
  char text[RW_MAX_NAME + 32];
} rw_worker_text;
/* For errors: `worker "a" (rank 1)`, or as much of that as it has. */
rw_worker_text rw_worker_describe(const rw_worker_info *info);

/* The error for needing a worker that is LOST or COMPLETED. */
rw_status rw_worker_fail_gone(const rw_worker_row *row, rw_error *error);

/* The same for the first of the lost workers in `lost`, naming the others too. */
rw_status rw_worker_fail_lost(const rw_worker_row *first, const rw_rank_list *lost,
                              rw_error *error);

rw_address rw_worker_address(const rw_worker_info *info);

static inline bool rw_worker_is_live(rw_worker_state state) {
  return state == RW_RUNNING || state == RW_STALLED;
}

static inline bool rw_worker_is_gone(rw_worker_state state) {
  return state == RW_COMPLETED || state == RW_LOST;
}
