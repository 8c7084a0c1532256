/* Keeps the workers' reports, and acts on their diagnosis: logs a stall, and evicts its cause. */
#include "coordinator/core/collective_rounds.h"
#include "coordinator/core/waiters.h"
#include "coordinator/diagnosis/wording.h"

/* So many of a stall's culprits log their stacks. */
enum { MOST_STACKS = 3 };
/* A review reads every report, so a large job gets fewer. */
static const rw_time pause_for_each_worker = 200 * RW_MICROSECOND;
/* A breakpoint counts for this many heartbeats after the last that reported it. */
enum { PAUSED_BEATS = 3 };

static int32_t find_worker(const void *job, upb_StringView name) {
  const rw_member *member =
      rw_map_get(&((const rw_job *)job)->by_name, (rw_key){name.data, name.size});
  return member == NULL ? RW_NO_WORKER : member->slot;
}

void rw_stalls_forget(rw_member *member) {
  free(member->report);
  member->report = NULL;
}

void rw_stalls_take_report(rw_job *job, rw_member *member, const rankwire_v1_Activity *activity) {
  rw_stalls_forget(member);
  if (activity == NULL) {
    return;
  }
  member->report = rw_report_from_wire(activity, job->detector.awake, find_worker, job);
  job->stalls.review_due |=
      member->row.info.state == RW_STALLED || rw_report_has_long_wait(member->report);
  if (member->report->at_breakpoint) {
    job->stalls.paused_at = RW_MAX(job->detector.awake, 1);
  }
}

bool rw_job_is_paused(const rw_job *job) {
  return job->stalls.paused_at != 0 &&
         job->detector.awake - job->stalls.paused_at < PAUSED_BEATS * rw_job_limits(job).interval;
}

/* A key is a round's address plus 1, a group's for its regroup, or 0 for the shutdown. */
static rw_request_need find_request(const void *context, int32_t slot, uint64_t id,
                                    uintptr_t *key) {
  rw_job *job = (rw_job *)context;
  const rw_member *member = job->slots[slot];
  const rw_round *round = rw_round_of_request(job, member, id);
  if (round != NULL) {
    *key = (uintptr_t)round | 1U;
    return RW_NEEDS_ALL_NOW;
  }
  RW_EACH_GROUP_OF (group, job, member) {
    if (id != 0 && member->regroups[rw_group_is_named(group)].id == id) {
      *key = (uintptr_t)group;
      return RW_NEEDS_ALL_LATER;
    }
  }
  if (id != 0 && member->shutdown.request == id) {
    return RW_NEEDS_ALL_LATER;
  }
  return rw_waiters_find(member, id) != NULL ? RW_NEEDS_ANYONE : RW_REQUEST_IS_OVER;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
static bool lacks(const void *context, uintptr_t key, int32_t slot) {
  const rw_job *job = context;
  const rw_member *member = job->slots[slot];
  if (member == NULL || rw_worker_is_gone(member->row.info.state)) {
    return false;
  }
  if (key == 0) {
    return rw_shutdown_awaits(job, member);
  }
  if ((key & 1U) == 0) {
    return rw_regroup_awaits(job, (const rw_group *)key, member);
  }
  const rw_round *round = (const rw_round *)(key - 1);
  rw_rank rank = rw_group_has(round->group, member) ? rw_rank_in(round->group, member) : RW_NO_RANK;
  return rank != RW_NO_RANK && round->by_rank[rank].request == 0;
}
// NOLINTEND(performance-no-int-to-ptr)

rw_diagnosis_input rw_job_diagnose(const rw_job *job, rw_diagnosis *diagnosis) {
  rw_time now = job->detector.awake;
  bool has_timeout = job->stall_timeout != 0 && job->stall_timeout != RW_NEVER;
  rw_diagnosis_input input = {
      .workers = gpr_zalloc((size_t)job->slot_count * sizeof(rw_diagnosed_worker)),
      .count = job->slot_count,
      .now = now,
      .paused_at = job->stalls.paused_at != 0 ? job->stalls.paused_at : -RW_NEVER / 2,
      .stall_timeout = has_timeout ? job->stall_timeout : RW_NEVER,
      .tolerated = job->stalls.tolerated,
      .evicts_before_timeouts = has_timeout && job->config.launcher_is_elastic,
      .find_request = find_request,
      .lacks = lacks,
      .context = job};
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    if (member != NULL) {
      input.workers[slot] = (rw_diagnosed_worker){
          member->report,
          member->row.info.name,
          rw_member_shown_row(job, member).info.rank,
          (uintptr_t)member->group,
          .progress_age = member->progress.reported ? now - member->progress.moved : -1,
          .held_up_at = member->held_up_at};
    }
  }
  *diagnosis = (rw_diagnosis){0};
  rw_find_culprits(&input, diagnosis);
  return input;
}

static void log_line(const rw_job *job, const char *text) {
  if (job->output.stall != NULL) {
    job->output.stall(job->output.context, text);
  }
}

/* A culprit logs the verdict too, unless its output goes where the coordinator's does. */
static void ask_for_stack(rw_job *job, const rw_member *culprit, const char *verdict) {
  rw_text_line text = {""};
  bool shares_log = job->config.in_launcher || (job->config.in_rank_zero && culprit->slot == 0);
  rw_sentence_add(&text, "the job waits for this worker%s%s", shares_log ? "" : ": ",
                  shares_log ? "" : verdict);
  if (culprit->main.stream != NULL) {
    rw_job_send_stall(job, culprit->main.stream, text.text);
  }
}

/* Once for each culprit, so a stall that goes on is not logged again. */
static void log_stall(rw_job *job, const rw_diagnosis_input *input, const rw_diagnosis *diagnosis) {
  bool is_news = job->stalls.logged_since == 0;
  for (int32_t slot = 0, stacks = 0; slot < input->count; slot++) {
    rw_member *member = job->slots[slot];
    if (input->workers[slot].blocking && !member->blamed) {
      is_news = member->blamed = true;
      if (stacks++ < MOST_STACKS) {
        ask_for_stack(job, member, diagnosis->verdicts[0].text);
      }
    }
  }
  for (size_t i = 0; is_news && i < diagnosis->stalls; i++) {
    log_line(job, diagnosis->verdicts[i].text);
  }
  if (job->stalls.logged_since == 0) {
    job->stalls.logged_since = RW_MAX(input->now - diagnosis->longest_wait, 1);
  }
}

/* One that has ended by itself, as for a checkpoint, will probably come again. */
static void end_stall(rw_job *job) {
  rw_time lasted = job->detector.awake - job->stalls.logged_since;
  bool by_itself = !rw_job_is_paused(job);
  SLIST_EACH (member, &job->all_members, all_members) {
    by_itself &= !(member->blamed && rw_worker_is_gone(member->row.info.state));
    member->blamed = false;
  }
  job->stalls.logged_since = 0;
  if (by_itself) {
    rw_text_line text = {"that wait has ended after "};
    rw_sentence_add_time(&text, lasted);
    log_line(job, text.text);
    job->stalls.tolerated = RW_MAX(job->stalls.tolerated, 2 * lasted);
  }
}

static void evict_culprits(rw_job *job, const rw_diagnosis_input *input) {
  const rw_member *evicted = NULL;
  for (int32_t slot = 0; slot < input->count; slot++) {
    rw_worker_row row;
    if (input->workers[slot].to_evict &&
        rw_job_evict(job, job->slots[slot]->row.info.name, "because the job was stuck on it", &row,
                     NULL) == RW_OK) {
      evicted = job->slots[slot];
      rw_text_line text = {""};
      rw_sentence_add(&text, "evicted %s", rw_worker_describe(&row.info).text);
      log_line(job, text.text);
      rw_member_report(job, evicted, RW_WORKER_WAS_EVICTED);
    }
  }
  for (int32_t slot = 0; evicted != NULL && slot < input->count; slot++) {
    if (input->workers[slot].held_up) { /* even if it is blocking too, as the rest of a cycle is */
      job->slots[slot]->held_up_at = input->now;
    }
    uint64_t id = input->workers[slot].doomed_request;
    rw_waiter *waiter = id == 0 ? NULL : rw_waiters_find(job->slots[slot], id);
    if (waiter != NULL) {
      rw_error loss;
      rw_worker_fail_gone(&evicted->row, &loss);
      rw_waiter_fail(job, waiter, &loss);
    }
  }
}

void rw_stalls_tick(rw_job *job) {
  rw_stalls *stalls = &job->stalls;
  rw_time now = job->detector.awake;
  if (now < stalls->next_review || !(stalls->review_due || stalls->logged_since != 0)) {
    return;
  }
  stalls->next_review = now + (job->slot_count * pause_for_each_worker);
  rw_diagnosis diagnosis;
  rw_diagnosis_input input = rw_job_diagnose(job, &diagnosis);
  stalls->review_due = false;
  for (int32_t slot = 0; slot < input.count; slot++) {
    const rw_report *report = input.workers[slot].report;
    stalls->review_due |= report != NULL && rw_report_has_long_wait(report);
    if (input.workers[slot].held_up && !input.workers[slot].blocking) {
      job->slots[slot]->held_up_at = now;
    }
  }
  if (diagnosis.worth_logging) {
    log_stall(job, &input, &diagnosis);
    evict_culprits(job, &input);
  } else if (diagnosis.stalls == 0 && stalls->logged_since != 0) {
    end_stall(job);
  }
  free(input.workers);
}
