/* Who gets a place in the job, and who may resume one. */
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/membership/wire.h"
#include "server/coordinator/state.h"

static rw_status check_resume(rw_member *member, const rankwire_v1_Hello *hello, rw_error *error) {
  if (member->row.info.state == RW_LOST) {
    return rw_fail(error, RW_ABORTED,
                   "the job has declared this worker (\"%s\") lost, because %s: restart it",
                   member->row.info.name, member->row.cause);
  }
  if (!rw_session_confirm(&member->session, rankwire_v1_Hello_received(hello))) {
    /* A Hello that was overtaken by a later one. */
    return rw_fail(error, RW_UNAVAILABLE, "the control stream is out of date");
  }
  return RW_OK;
}

static rw_status check_job(const rw_job *job, const rankwire_v1_Hello *hello,
                           const rw_worker_info *info, rw_error *error) {
  uint64_t instance = rankwire_v1_Hello_instance(hello);
  int32_t world_size = rankwire_v1_Hello_world_size(hello);
  if (world_size != job->config.world_size) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has a world size of %d, and the job has %d: give all the same",
                   info->name, world_size, job->config.world_size);
  }
  if (job->config.workers != NULL && instance != job->config.instance) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has another worker table than rank 0: give all the same",
                   info->name);
  }
  if (job->config.workers == NULL && instance != 0) {
    return rw_fail(error, RW_ABORTED, "worker \"%s\" is left over from an earlier run of the job",
                   info->name);
  }
  if (info->rank < 0 || info->rank >= world_size) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%s\" has rank %d in a world of %d",
                   info->name, info->rank, world_size);
  }
  if (rw_job_has_ended(job)) {
    return rw_fail(error, RW_UNAVAILABLE, "the last run of the job is still ending");
  }
  return job->failure == NULL ? RW_OK : rw_fail_with(error, job->failure);
}

static rw_status check_place(const rw_job *job, const rw_worker_info *info, rw_error *error) {
  const rw_member *holder = job->members[info->rank];
  if (holder != NULL && holder->row.info.state != RW_UNINITED) {
    rw_address address = rw_worker_address(&holder->row.info);
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "worker \"%s\" claims rank %d, which \"%s\" at %s has already: give each worker "
                   "its own rank, and each job its own port",
                   info->name, info->rank, holder->row.info.name, rw_address_format(&address).text);
  }
  upb_value found;
  const rw_member *namesake =
      upb_strtable_lookup(&job->by_name, info->name, &found) ? upb_value_getptr(found) : NULL;
  if (namesake != NULL && namesake != holder) {
    return rw_fail(
        error, RW_ALREADY_EXISTS,
        "rank %d claims the name \"%s\", which rank %d has already: give each worker its "
        "own name",
        info->rank, info->name, namesake->row.info.rank);
  }
  return RW_OK;
}

static rw_status check_newcomer(const rw_job *job, const rankwire_v1_Hello *hello,
                                const rw_worker_row *row, rw_error *error) {
  double timeout = rankwire_v1_Hello_heartbeat_timeout(hello);
  if (row->incarnation == 0 || !(timeout >= 0.01 && timeout <= 1e6)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the Hello lacks an incarnation or a usable heartbeat timeout");
  }
  RW_TRY(check_job(job, hello, &row->info, error));
  return check_place(job, &row->info, error);
}

static void welcome(rw_job *job, rw_member *member, rw_line *line) {
  rw_member_attach(job, member, line);
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Welcome *message = rankwire_v1_ToWorker_mutable_welcome(draft.message, draft.arena);
  rankwire_v1_Welcome_set_instance(message, job->config.instance);
  rankwire_v1_Welcome_set_received(message, rw_session_report(&member->session));
  rankwire_v1_Welcome_set_in_rank_zero(message, job->config.in_rank_zero);
  rw_draft_send_once(job, line, draft);
  const rw_kept_message *kept = NULL;
  STAILQ_FOREACH (kept, &member->session.kept, next) {
    job->output.send(job->output.context, line, kept->message);
  }
}

static void join(rw_job *job, rw_line *line, const rw_worker_row *row, rw_time timeout) {
  rw_member *member = job->members[row->info.rank];
  if (member == NULL) {
    member = rw_member_add(job, row);
  }
  member->row.incarnation = row->incarnation;
  upb_inttable_insert(&job->by_incarnation, row->incarnation, upb_value_ptr(member), job->arena);
  job->heartbeat_timeout = RW_MAX(job->heartbeat_timeout, timeout);
  job->watch.period = rw_heartbeat_tick(job->heartbeat_timeout);
  welcome(job, member, line);
  /* One that started from a table has the addresses, and lacks only the states. */
  for (rw_rank rank = 0; job->generation > 0 && rank < job->size; rank++) {
    if (job->members[rank]->row.info.state != RW_UNINITED) {
      rw_draft_send(job, member, rw_draft_change(job->members[rank]));
    }
  }
  rw_member_set_state(job, member, RW_RUNNING, "");
}

static rw_status admit(rw_job *job, rw_line *line, const rankwire_v1_Hello *hello,
                       rw_error *error) {
  if (!rankwire_v1_Hello_has_worker(hello)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the Hello names no worker");
  }
  rw_worker_row row;
  RW_TRY(rw_worker_from_wire(rankwire_v1_Hello_worker(hello), &row, error));
  rw_member *known = rw_member_find(job, row.incarnation);
  if (known != NULL) {
    RW_TRY(check_resume(known, hello, error));
    welcome(job, known, line);
    return RW_OK;
  }
  RW_TRY(check_newcomer(job, hello, &row, error));
  join(job, line, &row, rw_span(rankwire_v1_Hello_heartbeat_timeout(hello)));
  return RW_OK;
}

void rw_job_admit(rw_job *job, rw_line *line, const rankwire_v1_Hello *hello) {
  rw_error error;
  if (admit(job, line, hello, &error) != RW_OK) {
    rw_job_refuse(job, line, &error);
  }
}
