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

/* What has happened that may have left a wait without anybody to end it. */
typedef struct departures {
  rw_group *broken; /* one with a member that is gone or regrouping; or NULL */
  int32_t lost;
  bool replacement_due;
} departures;

/* In a named group a loss counts until the worker is replaced, or that group has regrouped. */
static departures find_departures(rw_job *job) {
  rw_group *whole = &job->whole;
  if (job->named_groups == 0) {
    return (departures){whole->lost + whole->completed + whole->regrouping > 0 ? whole : NULL,
                        .lost = whole->lost};
  }
  departures found = {.broken = whole->regrouping > 0 ? whole : NULL};
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    rw_worker_row row = rw_member_shown_row(job, member);
    rw_group *group = member->group != NULL ? member->group : whole;
    bool gone = rw_worker_is_gone(row.info.state) && !rw_member_is_guest(member) &&
                (member->group != NULL ? row.group_rank : row.info.rank) != RW_NO_RANK;
    bool lost = gone && row.info.state == RW_LOST;
    if (found.lost == 0 && (gone || (group->initial && group->regrouping > 0))) {
      found.broken = group;
    }
    found.lost += lost;
    found.replacement_due |= member->group != NULL && rw_member_will_be_replaced(job, member);
  }
  return found;
}

/* A wait without a timeout is how a worker serves until a client has a handler set the key. */
static unsigned main_thread_waits(const departures *past) {
  return RW_WAIT_MAIN_THREAD | (past->lost > 0 ? RW_WAIT_MAIN_THREAD_ENDLESS : 0U);
}

/* Whether its main thread waits for the coordinator, and so sets no key. */
static bool is_blocked(rw_job *job, const rw_member *member, const departures *past) {
  bool blocked =
      rw_waiters_any(member, main_thread_waits(past)) || rw_member_waits_in_round(job, member);
  for (size_t i = 0; i < RW_COUNT(member->regroups); i++) {
    blocked |= member->regroups[i].id != 0 && member->regroups[i].main_thread;
  }
  return blocked;
}

/* Whether a named group's regroup lacks only newcomers. It may then go on, and set any key. */
static bool awaits_only_newcomers(const rw_job *job, const rw_group *group) {
  bool only = rw_group_is_named(group) && group->waiting > 0;
  for (int32_t slot = 0; only && slot < job->slot_count; slot++) {
    only = !rw_regroup_awaits(job, group, job->slots[slot]);
  }
  return only;
}

/* The waits that look deadlocked, as a set of RW_WAIT_ bits. None does until a member is gone,
 * regrouping or shutting down: before that, a thread that we cannot see may well set the key. */
static unsigned find_deadlocked_store_waits(rw_job *job, const departures *past) {
  if ((past->broken == NULL && job->settling == 0) || past->replacement_due) {
    return 0;
  }
  TAILQ_EACH (group, &job->groups, groups) {
    if (awaits_only_newcomers(job, group) && group->waiting < job->present) {
      return 0;
    }
  }
  /* The only survivor, with no replacement in sight, may be waiting for one of its threads. */
  bool alone = past->broken != NULL && past->lost > 0 && job->present == 1 &&
               past->broken->regrouping == 0 && !job->config.elastic;
  unsigned which = main_thread_waits(past) | (alone ? RW_WAIT_OTHER_THREAD : 0U);
  bool awaited = false;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    if (rw_worker_is_gone(member->row.info.state) ||
        (member->row.info.rank == RW_NO_RANK && member->group == NULL)) {
      continue;
    }
    if (member->is_offline || !(alone || is_blocked(job, member, past))) {
      return 0;
    }
    awaited |= rw_waiters_any(member, which);
  }
  return awaited ? which : 0;
}

static void describe_shutdown(const rw_job *job, rw_error *cause) {
  rw_rank_list ranks = {0};
  for (rw_rank rank = 0; rank < job->whole.size; rank++) {
    if (rw_job_shown_member(job, rank)->shutdown.request != 0) {
      rw_rank_list_add(&ranks, rank);
    }
  }
  rw_fail(cause, RW_FAILED_PRECONDITION, "%s called shutdown",
          ranks.count > 0 ? rw_rank_list_format(&ranks).text : "a worker");
}

/* Only the wait that would time out first fails, with those that have the same timeout. Its worker
 * can then act, and may set the key that the others wait for. */
static void fail_store_waits(rw_job *job, const departures *past, unsigned which) {
  rw_wait_limit first = {RW_NEVER, RW_NEVER};
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_waiters_find_first_limit(job->slots[slot], which, &first);
  }
  if (past->lost == 0 && first.deadline <= job->detector.awake + grace_period(job)) {
    return;
  }
  rw_error cause;
  if (past->broken == NULL || rw_round_check_feasible(job, past->broken, &cause) == RW_OK) {
    describe_shutdown(job, &cause);
  } else if (rw_group_is_named(past->broken)) {
    rw_error_prefix(&cause, "in group \"%s\"", past->broken->name);
  }
  if (past->lost == 0) {
    cause.rank_count = 0; /* the ranks of such a timeout are the lost ones */
    rw_error_append(&cause, "; to wait for a handler or another thread, give an infinite timeout");
  }
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_waiters_fail(job, job->slots[slot], which, first.timeout, &cause);
  }
}

void rw_deadlocks_on_call(rw_job *job, const rw_member *member) {
  /* A handler may set the key, unless it is itself what waits for a lost worker. */
  if (job->whole.lost == 0 || !rw_waiters_any(member, RW_WAIT_OTHER_THREAD)) {
    job->store_viable_at = job->detector.awake;
  }
}

/* Regroups. */

typedef struct forecast {
  int32_t possible; /* workers that are there, or may yet be replaced */
  int32_t most;     /* a regroup that wants more than these counts on newcomers */
  const rw_member *missed;
} forecast;

static forecast count_possible_workers(const rw_job *job, const rw_group *group) {
  bool closed = job->config.workers != NULL;
  forecast result = {0};
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    if (!rw_group_has(group, member) || (rw_member_is_guest(member) && member->group != group)) {
      continue;
    }
    bool gone = rw_worker_is_gone(member->row.info.state);
    bool left = member->row.info.state == RW_COMPLETED && member->had_rank;
    if (!gone || !(left || member->abandoned || closed)) {
      result.possible++;
      result.most++;
    } else if (member->abandoned && (!left || rw_rank_in(group, member) != RW_NO_RANK)) {
      result.most++;
      result.missed = member;
    }
  }
  result.most = closed ? INT32_MAX : result.most;
  return result;
}

static void review_regroups(rw_job *job, rw_group *group) {
  forecast ahead = group->waiting > 0 ? count_possible_workers(job, group) : (forecast){0};
  bool deadlocked = false;
  for (int32_t slot = 0; ahead.possible < ahead.most && slot < job->slot_count; slot++) {
    const rw_regroup_wait *wait = &job->slots[slot]->regroups[rw_group_is_named(group)];
    deadlocked |= rw_group_has(group, job->slots[slot]) && wait->id != 0 &&
                  wait->min_workers > ahead.possible && wait->min_workers <= ahead.most;
  }
  if (is_due(job, deadlocked, &group->regroup_viable_at)) {
    char reason[RW_MAX_NAME + 64] = "it started from a table, and takes no newcomers";
    if (ahead.missed != NULL) {
      (void)snprintf(reason, sizeof reason, "the launcher will not replace \"%s\"",
                     ahead.missed->row.info.name);
    }
    rw_regroup_fail_short(job, group, ahead.possible, ahead.most, reason);
  }
}

/* Only the regroup of one that has a rank in the whole job, and is for that, fails a shutdown. */
static void review_shutdown(rw_job *job, rw_group *group) {
  const rw_member *settling = NULL;
  bool both = job->named_groups > 0 && job->settling > 0 && group->waiting > 0;
  for (int32_t slot = 0; both && settling == NULL && slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    settling =
        member->shutdown.main_thread && rw_regroup_awaits(job, group, member) ? member : NULL;
  }
  if (is_due(job, settling != NULL, &group->shutdown_viable_at) && settling != NULL) {
    rw_regroup_fail_for_shutdown(job, group, settling);
  }
}

void rw_deadlocks_tick(rw_job *job) {
  if (rw_job_has_silent_member(job) || rw_job_is_paused(job)) {
    job->last_call = job->store_viable_at = job->detector.awake; /* it may be busy */
  }
  if (job->whole.generation == 0) {
    job->store_viable_at = job->whole.regroup_viable_at = job->detector.awake;
    return;
  }
  TAILQ_EACH (group, &job->groups, groups) {
    /* A shutdown keeps waiting: the others will join it once they have their error. */
    rw_error error;
    if (rw_round_check_apart(job, group, &error) != RW_OK) {
      rw_rounds_fail(job, group, &error);
    }
    review_regroups(job, group);
    review_shutdown(job, group);
  }
  departures past = find_departures(job);
  unsigned which = find_deadlocked_store_waits(job, &past);
  if (is_due(job, which != 0, &job->store_viable_at)) {
    fail_store_waits(job, &past, which);
  }
}
