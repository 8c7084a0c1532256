/* What a durable job keeps between saves. For any other job these functions do nothing. */
#pragma once

#include "coordinator/core/job_internal.h"
#include "coordinator/core/persistence.h"

/* A request that has yet to be answered. A restored job serves it again, and so comes to the same
 * rounds, regroup and waiters. */
typedef struct rw_open_request {
  rw_member *member;
  uint64_t id;
  bool saved;
  TAILQ_ENTRY(rw_open_request) order;
  size_t size;
  char request[];
} rw_open_request;

typedef struct rw_journal {
  uint64_t saves;
  uint64_t commits;
  bool is_new; /* it has been neither saved nor restored */

  rw_map wait_index; /* by the member's serial and the request's id */
  TAILQ_HEAD(rw_open_request_list, rw_open_request) waits;
  struct rw_open_request_list ended_waits; /* that were saved; without their requests */
  rw_member *requester; /* of the request that is being served, until it is answered */
  uint64_t request_id;

  /* Since the last save: only its `snapshot_changes` are set. The arena is NULL without any. */
  upb_Arena *snapshot_arena;
  rankwire_storage_Job *snapshot_changes;

  /* Since the last whole save. */
  rw_map blob_numbers; /* by digest */
  uint64_t blob_count;

  /* While it is being restored. */
  rw_map by_serial;
  rw_buffer **blobs;
} rw_journal;

rw_journal *rw_journal_create(void);
void rw_journal_destroy(rw_job *job);
/* Frees `blobs`, and clears `blob_numbers` and `by_serial`. */
void rw_journal_forget_blobs(rw_journal *journal);
void rw_journal_forget_snapshot_changes(rw_journal *journal);

/* Around rw_job_serve. A request that is not answered in between becomes an rw_open_request. */
void rw_journal_begin_request(rw_job *job, rw_member *member, const rankwire_v1_Request *request);
void rw_journal_end_request(rw_job *job, const rankwire_v1_Request *request);
void rw_journal_answer(rw_job *job, rw_member *member, uint64_t id);

/* NULL if that member has a wait with this id already. */
rw_open_request *rw_journal_add_wait(rw_job *job, rw_member *member, uint64_t id,
                                     upb_StringView request);
void rw_journal_forget_ended_waits(rw_journal *journal);

/* The count of received messages that a Beat may confirm: those that no takeover can undo. */
uint64_t rw_journal_report(const rw_job *job, rw_member_session *session);

/* store_persistence.c */

void rw_entries_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena);
RW_MUST_USE rw_status rw_entries_restore(rw_job *job, const rankwire_storage_Job *saved,
                                         rw_error *error);
