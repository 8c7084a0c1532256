/* Keeps a durable job's unanswered requests, so that a save can include them. */
#include "coordinator/core/unsaved_changes.h"

#define WAIT_KEY(member, id) ((rw_key){(uint64_t[]){(member)->serial, (id)}, 2 * sizeof(uint64_t)})

rw_journal *rw_journal_create(void) {
  rw_journal *journal = RW_NEW(rw_journal);
  journal->is_new = true;
  TAILQ_INIT(&journal->waits);
  TAILQ_INIT(&journal->ended_waits);
  return journal;
}

void rw_journal_forget_blobs(rw_journal *journal) {
  for (size_t i = 0; journal->blobs != NULL && i < journal->blob_count; i++) {
    rw_buffer_unref(journal->blobs[i]);
  }
  free((void *)journal->blobs);
  journal->blobs = NULL;
  rw_map_clear(&journal->blob_numbers);
  rw_map_clear(&journal->by_serial);
}

void rw_journal_forget_snapshot_changes(rw_journal *journal) {
  if (journal->snapshot_arena != NULL) {
    upb_Arena_Free(journal->snapshot_arena);
    journal->snapshot_arena = NULL;
  }
}

void rw_journal_forget_ended_waits(rw_journal *journal) {
  TAILQ_EACH_SAFE (wait, &journal->ended_waits, order) {
    free(wait);
  }
  TAILQ_INIT(&journal->ended_waits);
}

void rw_journal_destroy(rw_job *job) {
  rw_journal *journal = job->journal;
  if (journal == NULL) {
    return;
  }
  rw_map_clear(&journal->wait_index);
  TAILQ_CONCAT(&journal->ended_waits, &journal->waits, order);
  rw_journal_forget_ended_waits(journal);
  rw_journal_forget_blobs(journal);
  rw_journal_forget_snapshot_changes(journal);
  free(journal);
}

rw_open_request *rw_journal_add_wait(rw_job *job, rw_member *member, uint64_t id,
                                     upb_StringView request) {
  rw_journal *journal = job->journal;
  if (rw_map_get(&journal->wait_index, WAIT_KEY(member, id)) != NULL) {
    return NULL;
  }
  rw_open_request *wait = gpr_malloc(sizeof *wait + request.size + 1);
  *wait = (rw_open_request){.member = member, .id = id, .size = request.size};
  rw_map_put(&journal->wait_index, WAIT_KEY(member, id), wait);
  rw_view_to_string(wait->request, request.size + 1, request);
  TAILQ_INSERT_TAIL(&journal->waits, wait, order);
  return wait;
}

void rw_journal_begin_request(rw_job *job, rw_member *member, const rankwire_v1_Request *request) {
  if (job->journal != NULL && !rankwire_v1_Request_has_withdraw(request)) {
    job->journal->requester = member;
    job->journal->request_id = rankwire_v1_Request_id(request);
  }
}

void rw_journal_end_request(rw_job *job, const rankwire_v1_Request *request) {
  rw_journal *journal = job->journal;
  if (journal == NULL || journal->requester == NULL) {
    return;
  }
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes;
  /* Unknown fields are dropped, since no quota was charged for them. */
  bytes.data =
      rankwire_v1_Request_serialize_ex(request, kUpb_EncodeOption_SkipUnknown, arena, &bytes.size);
  rw_journal_add_wait(job, journal->requester, journal->request_id, bytes);
  upb_Arena_Free(arena);
  journal->requester = NULL;
}

void rw_journal_answer(rw_job *job, rw_member *member, uint64_t id) {
  rw_journal *journal = job->journal;
  if (journal == NULL) {
    return;
  }
  if (journal->requester == member && journal->request_id == id) {
    journal->requester = NULL;
  }
  rw_open_request *wait = rw_map_get(&journal->wait_index, WAIT_KEY(member, id));
  if (wait == NULL) {
    return;
  }
  rw_map_remove(&journal->wait_index, WAIT_KEY(member, id));
  TAILQ_REMOVE(&journal->waits, wait, order);
  if (wait->saved) {
    rw_open_request *ended = RW_NEW(rw_open_request);
    *ended = (rw_open_request){.member = member, .id = id};
    TAILQ_INSERT_TAIL(&journal->ended_waits, ended, order);
    rw_member_mark_changed(job, member);
  }
  free(wait);
}

uint64_t rw_journal_report(const rw_job *job, rw_member_session *session) {
  uint64_t received = rw_session_report(&session->base);
  if (job->journal == NULL) {
    return received;
  }
  return session->saved_in <= job->journal->commits ? session->saved_received
                                                    : session->earlier_received;
}
