/* Fails the waits, for a key, a version or more workers, that no remaining worker can satisfy.
 *
 * The coordinator cannot see a worker's other threads, nor a process that somebody starts by hand.
 * So a wait fails only after it has looked deadlocked for a grace period. */
#include <stdio.h>

#include "coordinator/core/collective_rounds.h"
#include "coordinator/core/waiters.h"

/* Long enough for several heartbeats, which say whether a worker is busy. */
static rw_time grace_period(const rw_job *job) {
  rw_time heartbeats = RW_SPACINGS * rw_heartbeat_spacing(job->slot_count);
  return RW_MIN(job->heartbeat_timeout, RW_MAX(5 * RW_SECOND, heartbeats));
}

/* Returns whether the grace period is over, and if so begins the next. */
static bool is_due(const rw_job *job, bool deadlocked, rw_time *viable_at) {
  bool due = deadlocked && job->detector.awake - *viable_at > grace_period(job);
  if (due || !deadlocked) {
    *viable_at = job->detector.awake;
  }
  return due;
}

/* Waits for a key, which here stands for a version of a snapshot too. */

/* A wait without a timeout is how a worker serves until a client has a handler set the key. */
static unsigned main_thread_waits(const rw_job *job) {
  return RW_WAIT_MAIN_THREAD | (job->lost > 0 ? RW_WAIT_MAIN_THREAD_ENDLESS : 0U);
}

/* Whether its main thread waits for the coordinator, and so sets no key. */
static bool is_blocked(const rw_job *job, const rw_member *member) {
  bool blocked = (member->regroup.id != 0 && member->regroup.main_thread) ||
                 rw_waiters_any(member, main_thread_waits(job));
  LIST_EACH (round, &job->rounds, rounds) {
    blocked |= round->by_rank[member->row.info.rank].main_thread;
  }
  return blocked;
}

static const rw_round *find_shutdown(const rw_job *job) {
  const rw_round *round = LIST_FIRST(&job->rounds);
  while (round != NULL && round->group != rankwire_v1_Arrival_SETTLE) {
    round = LIST_NEXT(round, rounds);
  }
  return round;
}

/* The waits that look deadlocked, as a set of RW_WAIT_ bits. None does until a member is gone,
 * regrouping or shutting down: before that, a thread that we cannot see may well set the key. */
static unsigned find_deadlocked_store_waits(const rw_job *job) {
  if (job->lost + job->completed + job->regrouping == 0 && find_shutdown(job) == NULL) {
    return 0;
  }
  /* The only survivor, with no replacement in sight, may be waiting for one of its threads. */
  bool alone = job->lost > 0 && job->lost + job->completed + 1 == job->size && job->present == 1 &&
               job->regrouping == 0 && !job->config.elastic;
  unsigned which = main_thread_waits(job) | (alone ? RW_WAIT_OTHER_THREAD : 0U);
  bool awaited = false;
  for (rw_rank rank = 0; rank < job->size; rank++) {
    const rw_member *member = job->members[rank];
    if (rw_worker_is_gone(member->row.info.state)) {
      continue;
    }
    if (member->is_offline || !(alone || is_blocked(job, member))) {
      return 0;
    }
    awaited |= rw_waiters_any(member, which);
  }
  return awaited ? which : 0;
}

/* Only the wait that would time out first fails, with those that have the same timeout. Its worker
 * can then act, and may set the key that the others wait for. */
static void fail_store_waits(rw_job *job, unsigned which) {
  rw_wait_limit first = {RW_NEVER, RW_NEVER};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_waiters_find_first_limit(job->members[rank], which, &first);
  }
  if (job->lost == 0 && first.deadline <= job->detector.awake + grace_period(job)) {
    return;
  }
  rw_error cause;
  if (rw_round_check_feasible(job, rankwire_v1_Arrival_BARRIER, &cause) == RW_OK) {
    const rw_round *shutdown = find_shutdown(job);
    rw_rank_list ranks = {0};
    for (rw_rank rank = 0; rank < job->size; rank++) {
      if (shutdown->by_rank[rank].request != 0) {
        rw_rank_list_add(&ranks, rank);
      }
    }
    rw_fail(&cause, RW_FAILED_PRECONDITION, "%s called shutdown", rw_rank_list_format(&ranks).text);
  }
  if (job->lost == 0) {
    cause.rank_count = 0; /* the ranks of such a timeout are the lost ones */
    rw_error_append(&cause, "; to wait for a handler or another thread, give an infinite timeout");
  }
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_waiters_fail(job, job->members[rank], which, first.timeout, &cause);
  }
}

void rw_deadlocks_on_call(rw_job *job, const rw_member *member) {
  /* A handler may set the key, unless it is itself what waits for a lost worker. */
  if (job->lost == 0 || !rw_waiters_any(member, RW_WAIT_OTHER_THREAD)) {
    job->store_viable_at = job->detector.awake;
  }
}

/* Regroups. */

typedef struct forecast {
  int32_t possible; /* workers that are there, or may yet be replaced */
  int32_t most;     /* a regroup that wants more than these counts on newcomers */
  const rw_member *missed;
} forecast;

static forecast count_possible_workers(const rw_job *job) {
  bool closed = job->config.workers != NULL;
  forecast result = {0};
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    bool gone = rw_worker_is_gone(member->row.info.state);
    bool left = member->row.info.state == RW_COMPLETED && member->had_rank;
    if (!gone || !(left || member->abandoned || closed)) {
      result.possible++;
      result.most++;
    } else if (member->abandoned && (!left || member->row.info.rank != RW_NO_RANK)) {
      result.most++;
      result.missed = member;
    }
  }
  result.most = closed ? INT32_MAX : result.most;
  return result;
}

static void review_regroups(rw_job *job) {
  forecast ahead = job->regrouping > 0 ? count_possible_workers(job) : (forecast){0};
  bool deadlocked = false;
  for (rw_rank rank = 0; ahead.possible < ahead.most && rank < job->size; rank++) {
    const rw_member *member = job->members[rank];
    deadlocked |= member->regroup.id != 0 && member->regroup.min_workers > ahead.possible &&
                  member->regroup.min_workers <= ahead.most;
  }
  if (is_due(job, deadlocked, &job->regroup_viable_at)) {
    char reason[RW_MAX_NAME + 64] = "it started from a table, and takes no newcomers";
    if (ahead.missed != NULL) {
      (void)snprintf(reason, sizeof reason, "the launcher will not replace \"%s\"",
                     ahead.missed->row.info.name);
    }
    rw_regroup_fail_short(job, ahead.possible, ahead.most, reason);
  }
}

void rw_deadlocks_tick(rw_job *job) {
  if (rw_job_has_silent_member(job)) {
    job->last_activity = job->store_viable_at = job->detector.awake; /* it may be busy */
  }
  rw_rounds_check_stuck(job);
  if (job->generation == 0) {
    job->store_viable_at = job->regroup_viable_at = job->detector.awake;
    return;
  }
  review_regroups(job);
  unsigned which = find_deadlocked_store_waits(job);
  if (is_due(job, which != 0, &job->store_viable_at)) {
    fail_store_waits(job, which);
  }
}
