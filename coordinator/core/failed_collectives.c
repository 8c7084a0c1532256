/* Remembers a collective that failed on one member, until the others have called it. */
#include "coordinator/core/failed_collectives.h"

enum { MAX_FAILED_ROUNDS = 1024 };

static size_t footprint(const rw_group *group) {
  return sizeof(rw_failed_round) + rw_failed_round_bitmap_size(group);
}

static uint8_t bit_of(rw_rank rank) { return (uint8_t)(1U << ((unsigned)rank % 8)); }

static void forget(rw_job *job, rw_group *group, rw_failed_round *round) {
  TAILQ_REMOVE(&group->failed_rounds, round, order);
  group->failed_round_count--;
  rw_usage_add(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, -(int64_t)footprint(group));
  free(round);
}

void rw_failed_rounds_clear(rw_job *job, rw_group *group) {
  TAILQ_EACH_SAFE (round, &group->failed_rounds, order) {
    forget(job, group, round);
  }
  group->out_of_step = false;
}

rw_failed_round *rw_failed_round_add(rw_job *job, rw_group *group, upb_StringView name,
                                     const rw_error *failure) {
  if (group->failed_round_count == MAX_FAILED_ROUNDS) {
    rw_failed_rounds_clear(job, group);
    group->out_of_step = true;
    return NULL;
  }
  rw_failed_round *round = gpr_zalloc(footprint(group));
  rw_view_to_string(round->name, sizeof round->name, name);
  round->failure = *failure;
  TAILQ_INSERT_TAIL(&group->failed_rounds, round, order);
  group->failed_round_count++;
  /* No quota may refuse it: the failure is often that of a quota. */
  rw_usage_add(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, (int64_t)footprint(group));
  return round;
}

void rw_failed_round_expect(rw_failed_round *round, rw_rank rank) {
  round->pending[rank / 8] |= bit_of(rank);
  round->pending_count++;
}

rw_status rw_failed_rounds_take(rw_job *job, rw_group *group, upb_StringView name, rw_rank rank,
                                rw_error *error) {
  if (group->out_of_step) {
    return rw_fail(error, RW_ABORTED,
                   "more than %d collectives have failed on some workers before others called "
                   "them, so the workers are out of step: regroup",
                   MAX_FAILED_ROUNDS);
  }
  TAILQ_EACH (round, &group->failed_rounds, order) {
    if ((round->pending[rank / 8] & bit_of(rank)) != 0 && rw_view_equals(name, round->name)) {
      rw_status status = rw_fail_with(error, &round->failure);
      round->pending[rank / 8] ^= bit_of(rank);
      if (--round->pending_count == 0) {
        forget(job, group, round);
      }
      return status;
    }
  }
  return RW_OK;
}
