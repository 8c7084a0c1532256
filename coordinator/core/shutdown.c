/* The waves of a shutdown. Each ends when every worker has reported, and the first in which none
 * has had a call completes the job.
 *
 * A wave waits for the workers of the generation, and for those that have joined one of the job's
 * own groups since, or that the launcher is about to start there. It does not wait for one that has
 * left, for a lost one of a named group, or for a guest. */
#include "coordinator/core/collective_rounds.h"

static bool has_rank(const rw_member *member) { return member->row.info.rank != RW_NO_RANK; }

static void end_wait(rw_job *job, rw_member *member) {
  RW_ASSERT(member->shutdown.request != 0);
  job->settling--;
  job->settling_with_rank -= has_rank(member);
  member->shutdown = (rw_round_entry){.stamp = ++job->last_stamp};
}

static void fail_wait(rw_job *job, rw_member *member, const rw_error *error) {
  rw_member_respond(job, member, member->shutdown.request, error);
  end_wait(job, member);
}

void rw_shutdown_fail(rw_job *job, const rw_error *error) {
  for (int32_t slot = 0; slot < job->slot_count && job->settling > 0; slot++) {
    if (job->slots[slot] != NULL && job->slots[slot]->shutdown.request != 0) {
      fail_wait(job, job->slots[slot], error);
    }
  }
}

bool rw_shutdown_awaits(const rw_job *job, const rw_member *member) {
  if (member->shutdown.request != 0 || rw_member_is_guest(member)) {
    return false;
  }
  bool present = !rw_worker_is_gone(member->row.info.state);
  return member->group != NULL ? present || rw_member_will_be_replaced(job, member)
                               : present && has_rank(member);
}

static bool is_full(const rw_job *job) {
  const rw_group *whole = &job->whole;
  if (job->settling == 0 ||
      job->settling_with_rank + whole->completed + whole->lost < whole->size) {
    return false;
  }
  for (int32_t slot = 0; job->named_groups > 0 && slot < job->slot_count; slot++) {
    if (rw_shutdown_awaits(job, job->slots[slot])) {
      return false;
    }
  }
  return true;
}

static void end_wave(rw_job *job) {
  bool had_calls = false;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    had_calls |= job->slots[slot]->shutdown.had_calls;
  }
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(0, &response);
  rankwire_v1_Response_set_flag(response, had_calls);
  rw_buffer *answer = rw_draft_encode(job, draft);
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (member->shutdown.request != 0) {
      rw_member_respond_shared(job, member, member->shutdown.request, answer);
      end_wait(job, member);
      member->has_shut_down = !had_calls;
    }
  }
  rw_buffer_unref(answer);
  if (!had_calls) {
    rw_job_complete(job);
  }
}

static rw_status check_feasible(rw_job *job, rw_error *error) {
  if (job->whole.lost > job->lost_in_groups) {
    return rw_group_fail_for(job, &job->whole, RW_LOST, error);
  }
  return job->whole.regrouping > 0 ? rw_group_fail_for(job, &job->whole, RW_RUNNING, error) : RW_OK;
}

rw_status rw_shutdown_arrive(rw_job *job, rw_member *member, uint64_t id,
                             const rankwire_v1_Arrival *arrival, rw_error *error) {
  if (!rw_member_is_outsider(member)) {
    RW_TRY(
        rw_generation_check(&job->whole, member, rankwire_v1_Arrival_generation(arrival), error));
  }
  if (member->shutdown.request != 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "another thread of this worker is shutting down");
  }
  RW_TRY(check_feasible(job, error));
  member->shutdown = (rw_round_entry){id, ++job->last_stamp, .kind = rankwire_v1_Arrival_SETTLE,
                                      .had_calls = rankwire_v1_Arrival_had_calls(arrival),
                                      .main_thread = rankwire_v1_Arrival_main_thread(arrival)};
  job->settling++;
  job->settling_with_rank += has_rank(member);
  job->whole.last_activity = job->detector.awake;
  if (is_full(job)) {
    end_wave(job);
  }
  return RW_OK;
}

void rw_shutdown_review(rw_job *job, rw_member *member) {
  rw_error error;
  if (job->settling > 0 && check_feasible(job, &error) != RW_OK) {
    rw_shutdown_fail(job, &error);
  }
  if (member->shutdown.request != 0 && rw_worker_is_gone(member->row.info.state)) {
    rw_worker_fail_gone(&member->row, &error);
    fail_wait(job, member, &error);
  }
  if (is_full(job)) {
    end_wave(job);
  }
}

static void describe_wait(rw_job *job, const rw_member *member, rw_error *answer) {
  rw_missing_ranks absent = {.since = member->shutdown.stamp};
  const rw_member *first = NULL;
  int32_t outside = 0;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *other = job->slots[slot];
    outside += rw_member_is_outsider(other) && !rw_member_is_guest(other) &&
               rw_member_shown_row(job, other).info.rank == RW_NO_RANK;
    if (rw_shutdown_awaits(job, other)) {
      rw_missing_ranks_add(&absent, rw_member_shown_row(job, other).info.rank, other->row.info.name,
                           other->shutdown.stamp);
      first = first == NULL && other->shutdown.stamp <= absent.since ? other : first;
    }
  }
  rw_missing_ranks_describe(&absent, job->whole.size + outside, "arrived", answer);
  if (first != NULL) {
    rw_member_append_location(job, first, NULL, answer);
  }
}

bool rw_shutdown_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer) {
  if (id == 0 || member->shutdown.request != id) {
    return false;
  }
  if (!rw_memo_holds(&job->shutdown_memo, 1, job->whole.size, job->detector.awake)) {
    describe_wait(job, member, &job->shutdown_memo.answer);
  }
  *answer = job->shutdown_memo.answer;
  return true;
}

bool rw_shutdown_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_error error;
  if (!rw_shutdown_describe(job, member, id, &error)) {
    return false;
  }
  fail_wait(job, member, &error);
  return true;
}
