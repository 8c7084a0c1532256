/* Collectives that have failed on one member. Calls meet in the order in which each member makes
 * them, so the failure is kept until it has been the answer to one call of every other member. */
#pragma once

#include "coordinator/core/job_internal.h"

typedef struct rw_failed_round {
  TAILQ_ENTRY(rw_failed_round) order;
  char name[RW_MAX_NAME + 1];
  rw_error failure;
  int32_t pending_count;
  uint8_t pending[]; /* a bit for each rank that has yet to call it */
} rw_failed_round;

/* The bytes of `pending`. */
static inline size_t rw_failed_round_bitmap_size(const rw_group *group) {
  return ((size_t)group->size + 7) / 8;
}

/* Adds one with no pending rank. Past the limit it returns NULL, and the group is out of step. */
rw_failed_round *rw_failed_round_add(rw_job *job, rw_group *group, upb_StringView name,
                                     const rw_error *failure);
void rw_failed_round_expect(rw_failed_round *round, rw_rank rank);

/* Fails if this rank's next call under `name` has failed already, and counts that call as made. */
RW_MUST_USE rw_status rw_failed_rounds_take(rw_job *job, rw_group *group, upb_StringView name,
                                            rw_rank rank, rw_error *error);

/* Call it before the group's size changes, on which their quota charge depends. */
void rw_failed_rounds_clear(rw_job *job, rw_group *group);
