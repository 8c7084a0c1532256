/* The messages that a job sends. */
#include "common/base/message.h"
#include "common/membership/wire.h"
#include "server/coordinator/state.h"

rw_draft rw_draft_begin(void) {
  upb_Arena *arena = rw_arena_create();
  return (rw_draft){arena, rankwire_v1_ToWorker_new(arena)};
}

static rw_buffer *encode(rw_draft draft) {
  return rw_message_encode(draft.message, &rankwire__v1__ToWorker_msg_init, draft.arena);
}

static void deliver(rw_job *job, rw_member *member, rw_buffer *message) {
  rw_session_keep(&member->session, message);
  if (member->line != NULL) {
    job->output.send(job->output.context, member->line, message);
  }
}

void rw_draft_send_once(rw_job *job, rw_line *line, rw_draft draft) {
  rw_buffer *message = encode(draft);
  job->output.send(job->output.context, line, message);
  rw_buffer_unref(message);
}

void rw_draft_send(rw_job *job, rw_member *member, rw_draft draft) {
  rw_buffer *message = encode(draft);
  deliver(job, member, message);
  rw_buffer_unref(message);
}

void rw_draft_broadcast(rw_job *job, rw_draft draft) {
  rw_buffer *message = encode(draft);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_member *member = job->members[rank];
    if (member != NULL && rw_worker_is_live(member->row.info.state)) {
      deliver(job, member, message);
    }
  }
  rw_buffer_unref(message);
}

rw_draft rw_draft_response(uint64_t id, rankwire_v1_Response **response) {
  rw_draft draft = rw_draft_begin();
  *response = rankwire_v1_ToWorker_mutable_response(draft.message, draft.arena);
  rankwire_v1_Response_set_id(*response, id);
  return draft;
}

void rw_member_respond(rw_job *job, rw_member *member, uint64_t id, const rw_error *failure) {
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(id, &response);
  if (failure != NULL) {
    rw_error_to_wire(failure, rankwire_v1_Response_mutable_failure(response, draft.arena),
                     draft.arena);
  }
  rw_draft_send(job, member, draft);
}

rw_draft rw_draft_change(const rw_member *member) {
  rw_draft draft = rw_draft_begin();
  rw_worker_to_wire(&member->row, rankwire_v1_ToWorker_mutable_change(draft.message, draft.arena),
                    draft.arena);
  return draft;
}

void rw_job_broadcast_table(rw_job *job) {
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Table *table = rankwire_v1_ToWorker_mutable_table(draft.message, draft.arena);
  rankwire_v1_Table_set_generation(table, job->generation);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_worker_to_wire(&job->members[rank]->row, rankwire_v1_Table_add_workers(table, draft.arena),
                      draft.arena);
  }
  rw_draft_broadcast(job, draft);
}

void rw_job_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena) {
  rankwire_v1_JobStatus_set_generation(status, job->generation);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    const rw_member *member = job->members[rank];
    rankwire_v1_WorkerStatus *worker = rankwire_v1_JobStatus_add_workers(status, arena);
    rw_worker_to_wire(member == NULL ? &(rw_worker_row){.info.rank = rank} : &member->row,
                      rankwire_v1_WorkerStatus_mutable_worker(worker, arena), arena);
    if (member != NULL && member->pulse.watched) {
      rankwire_v1_WorkerStatus_set_heartbeat_age(
          worker, rw_seconds(rw_watch_silence(&job->watch, &member->pulse)));
    }
  }
}
