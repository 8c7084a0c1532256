/* Answers the launchers of a job on a standalone coordinator, and acts on the exits that they
 * report. After a takeover, their next reports say again whose each node is. */
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

static bool has_live_worker(const rw_job *job, rw_rank first, int32_t count) {
  for (rw_rank rank = first; rank < first + count; rank++) {
    const rw_member *member = rw_job_launched_member(job, rank);
    if (member != NULL && !rw_worker_is_gone(member->row.info.state)) {
      return true;
    }
  }
  return false;
}

/* Returns whether the node is this launcher's. One that starts gets it once the workers of the last
 * are gone, so that one, should it wake up, can neither report nor replace the new workers. */
static bool claim_node(rw_job *job, const rankwire_v1_NodeReport *report) {
  rw_rank first = rankwire_v1_NodeReport_first_rank(report);
  bool starting = rankwire_v1_NodeReport_starting(report);
  if (job->launchers == NULL) {
    job->launchers = gpr_zalloc((size_t)job->config.world_size * sizeof *job->launchers);
  }
  job->place_claimed |= starting;
  if (starting ? !has_live_worker(job, first, rankwire_v1_NodeReport_workers(report))
               : job->launchers[first] == 0) {
    job->launchers[first] = rankwire_v1_NodeReport_launcher(report);
  }
  return job->launchers[first] == rankwire_v1_NodeReport_launcher(report);
}

static void take_exit(rw_job *job, const rankwire_v1_NodeExit *exit) {
  /* Such a process may have been of the run before this one. */
  if (job->whole.generation == 0 && !rankwire_v1_NodeExit_failed(exit)) {
    return;
  }
  char how[128];
  rw_view_to_string(how, sizeof how, rankwire_v1_NodeExit_how(exit));
  if (rankwire_v1_NodeExit_last(exit)) {
    rw_job_expect_no_replacement(job);
  }
  rw_job_exited(job, rankwire_v1_NodeExit_rank(exit), how);
  if (rankwire_v1_NodeExit_last(exit)) {
    rw_job_abandon(job, rankwire_v1_NodeExit_rank(exit));
  }
}

static int32_t phase_of(const rw_job *job) {
  if (rw_job_has_ended(job)) {
    return rw_job_has_completed(job) ? rankwire_v1_NodeStatus_COMPLETED
                                     : rankwire_v1_NodeStatus_FAILED;
  }
  return job->whole.generation == 0 ? rankwire_v1_NodeStatus_FORMING
                                    : rankwire_v1_NodeStatus_RUNNING;
}

static rw_status check_report(const rw_job *job, const rankwire_v1_NodeReport *report,
                              rw_error *error) {
  int64_t first = rankwire_v1_NodeReport_first_rank(report);
  int64_t end = first + rankwire_v1_NodeReport_workers(report);
  int32_t world_size = rankwire_v1_NodeReport_world_size(report);
  const rankwire_v1_NodeExit *exit = rankwire_v1_NodeReport_exit(report);
  int64_t exited = exit == NULL ? first : rankwire_v1_NodeExit_rank(exit);
  if (first < 0 || exited < first || exited >= end || end > world_size) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the report names ranks that its node cannot have");
  }
  if (job != NULL && world_size != job->config.world_size) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this launcher's job has %d workers, and the running one of that name has %d: "
                   "give every node the same -n and --nnodes",
                   world_size, job->config.world_size);
  }
  return rw_job_check_world_size(world_size, error);
}

rw_status rw_job_answer_node(rw_job *job, const rankwire_v1_NodeReport *report,
                             rankwire_v1_NodeStatus *status, upb_Arena *arena, rw_error *error) {
  RW_TRY(check_report(job, report, error));
  if (job == NULL) {
    return RW_OK;
  }
  for (int32_t local = 0; local < rankwire_v1_NodeReport_workers(report); local++) {
    rw_rank rank = rankwire_v1_NodeReport_first_rank(report) + local;
    rankwire_v1_NodeWorker *worker = rankwire_v1_NodeStatus_add_workers(status, arena);
    const rw_member *member = rw_job_launched_member(job, rank);
    if (member != NULL) {
      rankwire_v1_NodeWorker_set_incarnation(worker, member->row.incarnation);
      rankwire_v1_NodeWorker_set_lost(worker, member->row.info.state == RW_LOST);
      rankwire_v1_NodeWorker_set_left(worker, rw_job_has_left(job, rank));
    }
  }
  job->config.elastic = job->config.launcher_is_elastic = true;
  bool owns = claim_node(job, report);
  if (owns && rankwire_v1_NodeReport_has_exit(report)) {
    take_exit(job, rankwire_v1_NodeReport_exit(report));
  }
  rankwire_v1_NodeStatus_set_taken(status, !owns);
  rankwire_v1_NodeStatus_set_phase(status, phase_of(job));
  rankwire_v1_NodeStatus_set_loss_timeout(status, rw_seconds(job->heartbeat_timeout));
  return RW_OK;
}
