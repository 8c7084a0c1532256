#include "coordinator/core/journal.h"

#include <search.h>

#include "common/base/memory.h"
#include "common/base/message.h"

static void begin_blobs(rw_journal *journal) {
  journal->arena = rw_arena_create();
  upb_strtable_init(&journal->blob_numbers, 8, journal->arena);
  upb_inttable_init(&journal->by_serial, journal->arena);
}

rw_journal *rw_journal_create(void) {
  rw_journal *journal = RW_NEW(rw_journal);
  journal->is_new = true;
  TAILQ_INIT(&journal->waits);
  TAILQ_INIT(&journal->ended_waits);
  begin_blobs(journal);
  return journal;
}

void rw_journal_forget_blobs(rw_journal *journal) {
  for (size_t i = 0; journal->blobs != NULL && i < journal->blob_count; i++) {
    rw_buffer_unref(journal->blobs[i]);
  }
  free((void *)journal->blobs);
  journal->blobs = NULL;
  upb_Arena_Free(journal->arena);
  begin_blobs(journal);
}

void rw_journal_forget_ended_waits(rw_journal *journal) {
  for (rw_wait *wait = TAILQ_FIRST(&journal->ended_waits); wait != NULL;) {
    rw_wait *following = TAILQ_NEXT(wait, order);
    free(wait);
    wait = following;
  }
  TAILQ_INIT(&journal->ended_waits);
}

void rw_journal_destroy(rw_job *job) {
  rw_journal *journal = job->journal;
  if (journal == NULL) {
    return;
  }
  tdestroy(journal->wait_index, free);
  rw_journal_forget_ended_waits(journal);
  rw_journal_forget_blobs(journal);
  upb_Arena_Free(journal->arena);
  free(journal);
}

static int compare_waits(const void *left, const void *right) {
  const rw_wait *a = left;
  const rw_wait *b = right;
  if (a->member != b->member) {
    return a->member->serial < b->member->serial ? -1 : 1;
  }
  return (a->id > b->id) - (a->id < b->id);
}

rw_wait *rw_journal_add_wait(rw_job *job, rw_member *member, uint64_t id, upb_StringView request) {
  rw_journal *journal = job->journal;
  rw_wait *wait = gpr_malloc(sizeof *wait + request.size + 1);
  *wait = (rw_wait){.member = member, .id = id, .size = request.size};
  if (*(rw_wait **)tsearch(wait, &journal->wait_index, compare_waits) != wait) {
    free(wait);
    return NULL;
  }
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
  /* What is left, the round or the store has charged. */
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
  rw_wait wanted = {.member = member, .id = id};
  rw_wait *const *found = (rw_wait *const *)tfind(&wanted, &journal->wait_index, compare_waits);
  if (found == NULL) {
    return;
  }
  rw_wait *wait = *found;
  tdelete(wait, &journal->wait_index, compare_waits);
  TAILQ_REMOVE(&journal->waits, wait, order);
  if (wait->saved) {
    rw_wait *ended = RW_NEW(rw_wait);
    *ended = wanted;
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
