/* A job's life, and the requests that come in. */
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "coordinator/core/failed_rounds.h"
#include "coordinator/core/journal.h"

rw_job *rw_job_create(const rw_job_config *config, const rw_job_output *output) {
  rw_job *job = RW_NEW(rw_job);
  job->config = *config;
  job->output = *output;
  job->arena = rw_arena_create();
  upb_strtable_init(&job->by_name, 8, job->arena);
  upb_inttable_init(&job->by_incarnation, job->arena);
  job->size = config->world_size;
  job->seat_count = job->size;
  job->members = (rw_member **)gpr_zalloc((size_t)job->size * sizeof(rw_member *));
  job->seats = (rw_member **)gpr_zalloc((size_t)job->size * sizeof(rw_member *));
  rw_usage_add(config->usage, RW_QUOTA_WORKERS, job->size);
  job->first_lost = RW_NO_RANK;
  STAILQ_INIT(&job->table_updates);
  TAILQ_INIT(&job->failed_rounds);
  job->journal = config->durable ? rw_journal_create() : NULL;
  rw_watch_init(&job->watch, rw_heartbeat_tick(RW_NEVER));
  if (config->workers != NULL) {
    job->generation = 1;
    rw_worker_row row;
    for (rw_rank rank = 0;
         rank < job->size && rw_worker_table_find(config->workers, NULL, rank, &row, NULL) == RW_OK;
         rank++) {
      rw_member_add(job, &row);
    }
  }
  return job;
}

void rw_job_destroy(rw_job *job) {
  rw_rounds_clear(job);
  rw_failed_rounds_clear(job);
  rw_job_clear_store(job);
  while (!SLIST_EMPTY(&job->everyone)) {
    rw_member *member = SLIST_FIRST(&job->everyone);
    SLIST_REMOVE_HEAD(&job->everyone, everyone);
    rw_member_cut_off(job, member);
    free(member);
  }
  rw_journal_destroy(job);
  rw_usage_clear(job->config.usage, RW_QUOTA_WORKERS);
  free((void *)job->members);
  free((void *)job->seats);
  free(job->failure);
  upb_Arena_Free(job->arena);
  free(job);
}

static void record_refusal(rw_job *job, rw_job_stream *line, const rw_error *reason) {
  if (job->output.refusal != NULL) {
    job->output.refusal(job->output.context, line, reason);
  }
}

void rw_job_announce_removal(rw_job *job, const rw_error *reason) {
  rw_buffer *message = rw_job_encode_farewell(reason, true);
  const rw_member *member = NULL;
  SLIST_FOREACH (member, &job->everyone, everyone) {
    if (member->main.line != NULL) {
      rw_job_send(job, member->main.line, message);
    }
  }
  rw_buffer_unref(message);
}

void rw_job_refuse(rw_job *job, rw_job_stream *line, const rw_error *reason) {
  rw_buffer *message = rw_job_encode_farewell(reason, false);
  line->outcome = reason->code;
  record_refusal(job, line, reason);
  rw_job_send(job, line, message);
  rw_buffer_unref(message);
  rw_job_disconnected(job, line);
  job->output.hang_up(job->output.context, line);
}

rw_rank rw_job_first_lost(const rw_job *job) { return job->first_lost; }

rw_worker_state rw_job_state_of(const rw_job *job, rw_rank started_as) {
  bool known =
      started_as >= 0 && started_as < job->config.world_size && job->seats[started_as] != NULL;
  return known ? job->seats[started_as]->row.info.state : RW_UNINITED;
}

bool rw_job_has_left(const rw_job *job, rw_rank started_as) {
  return rw_job_state_of(job, started_as) == RW_COMPLETED && job->seats[started_as]->let_in;
}

void rw_job_expect_no_replacement(rw_job *job) { job->config.elastic = false; }

bool rw_job_has_ended(const rw_job *job) {
  return job->generation > 0 && job->lost + job->completed == job->size;
}

bool rw_job_has_completed(const rw_job *job) {
  return rw_job_has_ended(job) && job->last_left_well;
}

bool rw_job_is_empty(const rw_job *job) { return job->present == 0; }

bool rw_job_knows(const rw_job *job, const rankwire_v1_Hello *hello) {
  const rankwire_v1_Worker *worker = rankwire_v1_Hello_worker(hello);
  return worker != NULL && rw_member_find(job, rankwire_v1_Worker_incarnation(worker)) != NULL;
}

bool rw_job_is_outlived_by(const rw_job *job, const rankwire_v1_Hello *hello) {
  return rw_job_is_empty(job) && rankwire_v1_Hello_instance(hello) == 0 &&
         !(rw_job_has_ended(job) && rankwire_v1_Hello_join_running(hello)) &&
         rankwire_v1_Hello_has_worker(hello) && !rw_job_knows(job, hello);
}

const char *rw_job_launch(const rw_job *job) { return job->config.launch; }

uint64_t rw_job_generation(const rw_job *job) { return job->generation; }

static void send_beat(rw_job *job, rw_job_stream *line) {
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Beat *beat = rankwire_v1_ToWorker_mutable_beat(draft.message, draft.arena);
  rankwire_v1_Beat_set_received(beat, rw_journal_report(job, line->channel));
  rw_job_describe_pace(job, rankwire_v1_Beat_mutable_pace(beat, draft.arena));
  rw_buffer *message = rw_draft_encode(job, draft);
  (job->config.durable ? job->output.send_now : job->output.send)(job->output.context, line,
                                                                  message);
  rw_buffer_unref(message);
}

static void fail_request(rw_job *job, rw_job_stream *line, uint64_t id, const rw_error *reason) {
  line->outcome = reason->code;
  if (reason->code == RW_RESOURCE_EXHAUSTED) {
    record_refusal(job, line, reason);
  }
  if (line->member != NULL) {
    rw_member_respond(job, line->member, id, reason);
  }
}

static rw_status inquire(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer) {
  if (rw_regroup_describe(job, member, id, answer) || rw_rounds_describe(job, member, id, answer)) {
    return answer->code;
  }
  return rw_fail(answer, RW_NOT_FOUND, "the wait is over");
}

rw_status rw_job_serve(rw_job *job, rw_member *member, const rankwire_v1_Request *request,
                       rw_error *error) {
  uint64_t id = rankwire_v1_Request_id(request);
  rankwire_v1_Request_kind_oneofcases kind = rankwire_v1_Request_kind_case(request);
  if (kind == rankwire_v1_Request_kind_withdraw) {
    uint64_t target = rankwire_v1_Request_withdraw(request);
    (void)(rw_store_withdraw(job, member, target) || rw_regroup_withdraw(job, member, target) ||
           rw_rounds_withdraw(job, member, target));
    job->store_viable_at = job->watch.awake; /* the thread that waited may now set a key */
    return RW_OK;
  }
  if (kind == rankwire_v1_Request_kind_leave) {
    if (member->row.info.state != RW_COMPLETED) {
      rw_member_set_state(job, member, RW_COMPLETED, "");
    }
    rw_member_respond(job, member, id, NULL);
    return RW_OK;
  }
  if (member->row.info.state == RW_COMPLETED) {
    return rw_worker_fail_gone(&member->row, error);
  }
  if (id == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the request has no id");
  }
  switch (kind) {
    case rankwire_v1_Request_kind_arrival:
      return rw_rounds_arrive(job, member, id, rankwire_v1_Request_arrival(request), error);
    case rankwire_v1_Request_kind_collective_abort:
      return rw_rounds_abstain(job, member, id, rankwire_v1_Request_collective_abort(request),
                               error);
    case rankwire_v1_Request_kind_regroup:
      return rw_regroup_arrive(job, member, id, rankwire_v1_Request_regroup(request), error);
    case rankwire_v1_Request_kind_store:
      return rw_store_serve(job, member, id, rankwire_v1_Request_store(request), error);
    case rankwire_v1_Request_kind_describe_wait:
      return inquire(job, member, rankwire_v1_Request_describe_wait(request), error);
    default:
      return rw_fail(error, RW_UNIMPLEMENTED,
                     "the coordinator does not know this request: upgrade it");
  }
}

void rw_job_receive(rw_job *job, rw_job_stream *line, const rankwire_v1_FromWorker *message,
                    size_t size) {
  if (line->hung_up) {
    return;
  }
  rw_member *member = line->member;
  const rankwire_v1_Beat *beat = rankwire_v1_FromWorker_beat(message);
  const rankwire_v1_Request *request = rankwire_v1_FromWorker_request(message);
  rw_error error;
  if (member == NULL && rankwire_v1_FromWorker_has_hello(message)) {
    rw_job_admit(job, line, rankwire_v1_FromWorker_hello(message));
    return;
  }
  if (member == NULL || rankwire_v1_FromWorker_has_hello(message) ||
      (beat != NULL &&
       !rw_session_confirm(&line->channel->session, rankwire_v1_Beat_received(beat)))) {
    rw_fail(&error, RW_INVALID_ARGUMENT, "the control stream broke its protocol");
    rw_job_refuse(job, line, &error);
    return;
  }
  if (beat != NULL || (request != NULL && rw_session_receive(&line->channel->session, size))) {
    send_beat(job, line);
  }
  if (line->channel == &member->main) {
    rw_member_beat(job, member, beat);
  }
  if (request == NULL) {
    return;
  }
  rw_member_touch(job, member);
  rw_journal_begin_request(job, member, request);
  if (rw_job_serve(job, member, request, &error) != RW_OK) {
    fail_request(job, line, rankwire_v1_Request_id(request), &error);
  }
  rw_journal_end_request(job, request);
}

void rw_job_decline(rw_job *job, rw_job_stream *line, uint64_t id, size_t size,
                    const rw_error *reason) {
  if (rw_session_receive(&line->channel->session, size)) {
    send_beat(job, line);
  }
  rw_member_touch(job, line->member);
  fail_request(job, line, id, reason);
}
