/* Forms each generation, which gives the workers their ranks: at the start, and at each regroup. */
#include <inttypes.h>

#include "coordinator/core/failed_collectives.h"

static bool has_rank(const rw_member *member) { return member->row.info.rank != RW_NO_RANK; }

static bool is_waiting(const rw_member *member) {
  return member != NULL && member->regroup.id != 0;
}

static void end_wait(rw_job *job, rw_member *member, const rw_error *failure) {
  RW_ASSERT(is_waiting(member) && job->waiting > 0);
  rw_member_respond(job, member, member->regroup.id, failure);
  member->regroup.id = 0;
  member->regroup.stamp = ++job->last_stamp;
  job->regrouping -= has_rank(member);
  job->waiting--;
  job->wanted = 0;
}

static void fail_waits(rw_job *job, bool candidates, const rw_error *error) {
  for (int32_t slot = 0; slot < job->slot_count && job->waiting > 0; slot++) {
    if (is_waiting(job->slots[slot]) && has_rank(job->slots[slot]) != candidates) {
      end_wait(job, job->slots[slot], error);
    }
  }
}

/* The first generation needs every worker, so when one gives up or dies, all are told the same. */
static void fail_join(rw_job *job, const rw_error *error) {
  if (job->failure == NULL) {
    job->failure = RW_NEW(rw_error);
    *job->failure = *error;
  }
  fail_waits(job, false, job->failure);
}

/* The highest min_workers among those that wait. */
static int32_t count_wanted(const rw_job *job) {
  int32_t wanted = 1;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (is_waiting(job->slots[slot])) {
      wanted = RW_MAX(wanted, job->slots[slot]->regroup.min_workers);
    }
  }
  return wanted;
}

static void form(rw_job *job, int32_t size) {
  rw_error stale = rw_error_of(RW_ABORTED, "the job has regrouped");
  rw_rounds_fail(job, &stale);
  rw_failed_rounds_clear(job);
  rw_table_updates_flush(job);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    job->members[rank]->row.info.rank = RW_NO_RANK;
    rw_member_mark_changed(job, job->members[rank]);
  }
  job->members =
      (rw_member **)gpr_realloc((void *)job->members, (size_t)size * sizeof(rw_member *));
  job->size = 0;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (is_waiting(member)) {
      rw_worker_info *info = &member->row.info;
      info->state = info->state == RW_UNINITED ? RW_RUNNING : info->state;
      info->rank = job->size;
      member->had_rank = true;
      job->members[job->size++] = member;
    }
  }
  RW_ASSERT(job->size == size);
  job->generation++;
  job->lost = 0;
  job->completed = 0;
  job->regrouping = 0;
  job->waiting = 0;
  job->wanted = 0;
  job->regroup_memo.subject = job->obstacle_memo.subject = 0;
  rw_table_updates_send_table(job);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_member_respond(job, job->members[rank], job->members[rank]->regroup.id, NULL);
    job->members[rank]->regroup.id = 0;
    rw_member_trace(job, job->members[rank], "is a member of this new generation");
  }
}

static void form_if_ready(rw_job *job) {
  if (job->regrouping == 0 || job->regrouping + job->lost + job->completed < job->size ||
      job->waiting < job->wanted) {
    return;
  }
  job->wanted = count_wanted(job);
  if (job->waiting >= job->wanted) {
    form(job, job->waiting);
  }
}

rw_status rw_generation_check(const rw_job *job, const rw_member *member, uint64_t generation,
                              rw_error *error) {
  if (!has_rank(member) || job->generation == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "this worker is still joining");
  }
  if (generation != job->generation) {
    return rw_fail(error, RW_ABORTED,
                   "the job has regrouped: this belongs to generation %" PRIu64
                   ", and the job is at %" PRIu64,
                   generation, job->generation);
  }
  return RW_OK;
}

static rw_status fail_ended(rw_error *error) {
  return rw_fail(error, RW_ABORTED, "the job ended before it let this worker in");
}

rw_status rw_regroup_arrive(rw_job *job, rw_member *member, uint64_t id,
                            const rankwire_v1_Regroup *regroup, rw_error *error) {
  uint64_t generation = rankwire_v1_Regroup_generation(regroup);
  bool joining = job->generation == 0 || !has_rank(member);
  if (job->failure != NULL) {
    return rw_fail_with(error, job->failure);
  }
  if (rw_job_has_ended(job)) {
    return fail_ended(error);
  }
  if (!joining || generation != 0) {
    RW_TRY(rw_generation_check(job, member, generation, error));
  }
  if (is_waiting(member)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "another thread of this worker is regrouping");
  }
  member->regroup.id = id;
  member->regroup.stamp = ++job->last_stamp;
  member->regroup.min_workers = joining ? 0 : rankwire_v1_Regroup_min_workers(regroup);
  member->regroup.main_thread = rankwire_v1_Regroup_main_thread(regroup);
  job->regrouping += has_rank(member);
  job->waiting++;
  rw_rounds_review(job, member);
  form_if_ready(job);
  return RW_OK;
}

static void describe_shortfall(const rw_job *job, int32_t present, int32_t wanted,
                               rw_error *answer) {
  rw_fail(answer, RW_DEADLINE_EXCEEDED, "min_workers is %d, and the job has %d", wanted, present);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    const rw_member *former = job->members[rank];
    if (former != NULL && former->row.info.state == RW_LOST &&
        !is_waiting(job->slots[former->slot])) {
      rw_fail(answer, answer->code, "%s; nobody has replaced \"%s\"", answer->message,
              former->row.info.name);
      return;
    }
  }
}

static void describe_wait(const rw_job *job, const rw_member *member, rw_error *answer) {
  rw_missing_ranks absent = {.since = member->regroup.stamp};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    const rw_member *other = job->members[rank];
    if (other == NULL || (!is_waiting(other) && !rw_worker_is_gone(other->row.info.state))) {
      rw_missing_ranks_add(&absent, rank, other == NULL ? 0 : other->regroup.stamp);
    }
  }
  int32_t wanted = count_wanted(job);
  int32_t present = job->waiting + (int32_t)absent.gave_up.count;
  if (absent.missing.count == 0 && (absent.gave_up.count == 0 || present < wanted)) {
    describe_shortfall(job, present, wanted, answer);
  } else {
    rw_missing_ranks_describe(&absent, job->size - job->lost - job->completed,
                              job->generation == 0 ? "joined" : "have called regroup", answer);
  }
}

bool rw_regroup_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer) {
  if (!is_waiting(member) || member->regroup.id != id) {
    return false;
  }
  if (!rw_memo_holds(&job->regroup_memo, 1, job->size, job->detector.awake)) {
    describe_wait(job, member, &job->regroup_memo.answer);
  }
  *answer = job->regroup_memo.answer;
  if (!has_rank(member)) {
    rw_error_prefix(answer, "the job is running, and lets a worker in only when it regroups");
  }
  return true;
}

bool rw_regroup_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_error error;
  if (!rw_regroup_describe(job, member, id, &error)) {
    return false;
  }
  if (job->generation == 0) {
    fail_join(job, &error);
  } else {
    end_wait(job, member, &error);
  }
  return true;
}

void rw_regroup_fail_short(rw_job *job, int32_t possible, int32_t most, const char *reason) {
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_member *member = job->members[rank];
    int32_t wanted = member->regroup.min_workers;
    if (is_waiting(member) && wanted > possible && wanted <= most) {
      /* The code of a timeout, since the caller has the same choice as after one. */
      rw_error error =
          rw_error_of(RW_DEADLINE_EXCEEDED,
                      "min_workers is %d, and the job can have %d, since %s: ask for fewer", wanted,
                      possible, reason);
      end_wait(job, member, &error);
    }
  }
}

/* Frees its rank and name before the first generation, for the launcher to start another. */
static void vacate(rw_job *job, rw_member *member) {
  rw_worker_info *info = &member->row.info;
  job->lost -= info->state == RW_LOST;
  job->completed -= info->state == RW_COMPLETED;
  job->members[info->rank] = NULL;
  info->rank = RW_NO_RANK;
  rw_map_remove(&job->by_name, RW_TEXT_KEY(info->name));
}

void rw_regroup_member_gone(rw_job *job, rw_member *member) {
  rw_error error;
  if (member != NULL) {
    rw_worker_fail_gone(&member->row, &error);
    if (is_waiting(member)) {
      end_wait(job, member, &error);
    }
  }
  if (job->generation == 0 && member != NULL) {
    if (job->config.elastic) {
      vacate(job, member);
    } else {
      fail_join(job, &error);
    }
  } else if (rw_job_has_ended(job)) {
    fail_ended(&error);
    fail_waits(job, false, &error);
    fail_waits(job, true, &error);
  } else {
    form_if_ready(job);
  }
}
