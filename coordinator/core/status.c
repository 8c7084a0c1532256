/* Describes a job's workers and groups, for `rankwire status` and the metrics. */
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

static void describe_activity(const rw_diagnosis_input *input, const rw_diagnosed_worker *worker,
                              rankwire_v1_WorkerStatus *status, upb_Arena *arena) {
  const rw_report *report = worker->report;
  if (worker->wait != NULL) {
    rankwire_v1_WorkerStatus_set_waits_in(
        status, rw_view_copy(rw_wait_describe(input, worker->wait).text, arena));
    rankwire_v1_WorkerStatus_set_waited(status, (float)rw_seconds(worker->waited));
  }
  if (report->median_time > 0) {
    double work = (double)RW_MIN(report->median_work, report->median_time);
    rankwire_v1_WorkerStatus_set_step_time(status, (float)rw_seconds(report->median_time));
    rankwire_v1_WorkerStatus_set_wait_share(status,
                                            (float)(1 - (work / (double)report->median_time)));
  }
  rankwire_v1_WorkerStatus_set_blocking(status, worker->blocking);
  rankwire_v1_WorkerStatus_set_slow(status, worker->slow);
  rankwire_v1_WorkerStatus_set_at_breakpoint(status, report->at_breakpoint);
}

static void describe(const rw_job *job, const rw_diagnosis_input *input, const rw_member *member,
                     rankwire_v1_WorkerStatus *status, upb_Arena *arena) {
  if (member->report != NULL && job->slots[member->slot] == member) {
    describe_activity(input, &input->workers[member->slot], status, arena);
  }
  rw_worker_row row = rw_member_shown_row(job, member);
  rw_worker_to_wire(&row, rankwire_v1_WorkerStatus_mutable_worker(status, arena), arena);
  if (member->liveness.watched) {
    rankwire_v1_WorkerStatus_set_heartbeat_age(
        status, rw_seconds(rw_detector_silence(&job->detector, &member->liveness)));
    char problem[sizeof member->bulk_problem];
    rw_text_clean(problem, sizeof problem, member->bulk_problem);
    rankwire_v1_WorkerStatus_set_bulk_problem(status, rw_view_copy(problem, arena));
  }
  if (member->progress.reported) {
    rankwire_v1_WorkerStatus_set_progress(status, member->progress.value);
  }
}

/* Whether it is shown after those that have a rank. `member` is the latest of its slot, or NULL. */
static bool is_shown_without_rank(const rw_job *job, const rw_member *member) {
  return member != NULL && !rw_worker_is_gone(member->row.info.state) &&
         member->row.info.rank == RW_NO_RANK &&
         rw_member_shown_row(job, member).info.rank == RW_NO_RANK;
}

void rw_job_count_states(const rw_job *job, uint32_t counts[RW_LOST + 1]) {
  memset(counts, 0, (RW_LOST + 1) * sizeof *counts);
  for (rw_rank rank = 0; rank < job->whole.size; rank++) {
    const rw_member *member = rw_job_shown_member(job, rank);
    counts[member == NULL ? RW_UNINITED : member->row.info.state]++;
  }
  for (int32_t slot = 0; job->named_groups > 0 && slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    if (is_shown_without_rank(job, member) && member->group != NULL) {
      counts[member->row.info.state]++;
    }
  }
}

/* Counts the live workers of a named group, and those of its generation that are gone. Returns
 * false if that leaves nothing to show. */
static bool count_group(const rw_job *job, const rw_group *group, uint32_t counts[RW_LOST + 1]) {
  memset(counts, 0, (RW_LOST + 1) * sizeof *counts);
  bool any_live = false;
  for (int32_t slot = 0; rw_group_is_named(group) && slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    if (rw_group_has(group, member)) {
      bool live = rw_worker_is_live(member->row.info.state);
      counts[member->row.info.state] +=
          live || rw_member_shown_row(job, member).group_rank != RW_NO_RANK;
      any_live |= live;
    }
  }
  return any_live || group->initial;
}

void rw_job_report_groups(const rw_job *job, rw_scrape *scrape, const char *tenant,
                          const char *name) {
  TAILQ_EACH (group, &job->groups, groups) {
    uint32_t counts[RW_LOST + 1];
    if (count_group(job, group, counts)) {
      rw_scrape_group(scrape, tenant, name, group->name, group->generation, counts);
    }
  }
}

static void describe_groups(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena) {
  TAILQ_EACH (group, &job->groups, groups) {
    uint32_t counts[RW_LOST + 1];
    if (count_group(job, group, counts)) {
      rankwire_v1_GroupStatus *shown = rankwire_v1_JobStatus_add_groups(status, arena);
      rankwire_v1_GroupStatus_set_name(shown, rw_view_copy(group->name, arena));
      rankwire_v1_GroupStatus_set_generation(shown, group->generation);
      memcpy(rankwire_v1_GroupStatus_resize_workers(shown, RW_COUNT(counts), arena), counts,
             sizeof counts);
    }
  }
}

void rw_job_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena) {
  rankwire_v1_JobStatus_set_generation(status, job->whole.generation);
  rw_diagnosis diagnosis;
  rw_diagnosis_input input = rw_job_diagnose(job, &diagnosis);
  rw_find_stragglers(&input, &diagnosis);
  for (size_t i = 0; i < diagnosis.count; i++) {
    rankwire_v1_JobStatus_add_verdict(status, rw_view_copy(diagnosis.verdicts[i].text, arena),
                                      arena);
  }
  for (rw_rank rank = 0; rank < job->whole.size; rank++) {
    const rw_member *member = rw_job_shown_member(job, rank);
    describe(job, &input, member != NULL ? member : &(rw_member){.row.info.rank = rank},
             rankwire_v1_JobStatus_add_workers(status, arena), arena);
  }
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (is_shown_without_rank(job, job->slots[slot])) {
      describe(job, &input, job->slots[slot], rankwire_v1_JobStatus_add_candidates(status, arena),
               arena);
    }
  }
  free(input.workers);
  rw_recent_events_describe(job, status, arena);
  describe_groups(job, status, arena);
  rw_snapshots_describe(job, status, arena);
}
