/* The structures that the files of the job's state machine share. */
#pragma once

#include <upb/hash/int_table.h>
#include <upb/hash/str_table.h>

#include "common/membership/heartbeat.h"
#include "common/membership/progress.h"
#include "common/membership/session.h"
#include "common/membership/wire.h"
#include "coordinator/core/job.h"
#include "coordinator/core/missing_ranks.h"

typedef struct rw_member_session {
  rw_job_stream *stream; /* NULL between streams */
  rw_session base;

  /* In a durable job. */
  const rw_kept_message *first_unsaved; /* it may have been confirmed, and freed */
  uint64_t saved_sent;
  uint64_t saved_received;
  uint64_t saved_in;         /* the number of that save */
  uint64_t earlier_received; /* as of the save before */
} rw_member_session;

/* One process that has, or had, or waits for, a place in the job. Only a member of the current
 * generation has a rank. */
typedef struct rw_member {
  rw_worker_row row;
  uint64_t serial;
  int32_t slot;
  bool late;
  bool had_rank;  /* it has had a rank; one that never had leaves its seat open, however it ends */
  bool abandoned; /* it is gone, and the launcher will start no other process in its seat */
  SLIST_ENTRY(rw_member) all_members;
  rw_member_session main;
  rw_member_session bulk;
  bool bulk_invited;
  rw_address origin; /* of the stream that it joined on */

  STAILQ_ENTRY(rw_member) table_updates;
  bool update_pending; /* it is among the job's table updates */

  SLIST_ENTRY(rw_member) changes;
  bool changed;      /* since the last save */
  bool reconnecting; /* it may be on its way from another coordinator */

  rw_pulse pulse;
  rw_progress progress;
  LIST_ENTRY(rw_member) offline; /* while it is not gone and has no main line */
  bool is_offline;
  rw_time offline_since;
  rw_time next_probe; /* these two are on the watch's clock */
  /* Its port, at the address that its stream came from. */
  rw_address port;
  bool port_answered;
  bool probing;

  /* Its Regroup, unless `id` is 0. */
  struct {
    uint64_t id;
    uint64_t stamp; /* of its arrival, or else of the end of its last wait */
    int32_t min_workers;
    bool main_thread;
  } regroup;
  LIST_HEAD(, rw_waiter) store_waits;
} rw_member;

typedef struct rw_round rw_round;

struct rw_job {
  rw_job_config config;
  rw_job_output output;
  upb_Arena *arena;     /* holds the two tables */
  upb_strtable by_name; /* the latest process of each name */
  upb_inttable by_incarnation;
  SLIST_HEAD(, rw_member) all_members;
  /* The latest process of each name again, in the order that ranks are given in. The first seats
   * are the ranks that the job started with. NULL where nothing is known yet. */
  rw_member **slots;
  int32_t slot_count;
  int32_t present; /* processes that have joined, and are not gone */

  /* The current generation; or, while that is 0, the workers that have joined. */
  uint64_t generation;
  rw_member **members; /* by rank; NULL where nothing is known yet */
  int32_t size;
  int32_t lost;
  int32_t completed;
  bool last_left_well; /* the latest member to go is COMPLETED; only a launcher asks, so it is not
                          saved */
  int32_t regrouping;
  int32_t waiting; /* those that are regrouping, and the candidates that wait with them */
  int32_t wanted;  /* fewer than these cannot form the next generation; 0 if not known */
  uint64_t last_stamp;
  rw_rank first_lost;
  rw_error *failure; /* why the first generation will never form; or NULL */

  /* These are 0 or empty until a worker has set them. */
  rw_time heartbeat_timeout;
  rw_time stall_timeout;
  char progress_name[RW_MAX_NAME + 1];

  STAILQ_HEAD(, rw_member) table_updates; /* those whose change the others have yet to hear of */
  int32_t update_debt;
  rw_memo regroup_memo;
  rw_memo obstacle_memo;

  rw_watch watch;
  LIST_HEAD(, rw_member) offline;
  bool join_overdue;

  LIST_HEAD(, rw_round) rounds;
  rw_time last_activity; /* when it was last plain that the job is not stuck */
  TAILQ_HEAD(, rw_failed_round) failed_rounds; /* the oldest first */
  int32_t failed_round_count;
  bool out_of_step; /* there were too many to keep, so collectives fail until a regroup */

  void *keys; /* the store: a tree of <search.h> */
  int64_t key_count;

  /* The last times, on the watch's clock, at which it was plain that the waits could still end. */
  rw_time store_viable_at;
  rw_time regroup_viable_at;

  uint64_t last_serial;
  struct rw_journal *journal; /* NULL unless it is durable */
  SLIST_HEAD(, rw_member) changed_members;
  SLIST_HEAD(, rw_entry) changed_entries;
  rw_time reconnect_deadline; /* until then, silence is not held against those that are returning;
                                 or 0 */
};

/* What a process that joins late costs the store's quota, since the job remembers it to the end. */
enum { RW_MEMBER_FOOTPRINT = 1024 };

/* members.c: who is in the job, and whether they are alive. */

/* An UNINITED worker. With RW_NO_RANK in `row` it waits for the next generation. */
rw_member *rw_member_add(rw_job *job, const rw_worker_row *row);
rw_member *rw_member_find(const rw_job *job, uint64_t incarnation);
rw_member *rw_member_named(const rw_job *job, const char *name);
/* Changes a worker's state, and tells the others and whatever waits for it. */
void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause);
/* Moves every live member to COMPLETED. They hear of it from their last round. */
void rw_job_complete(rw_job *job);
void rw_member_attach(rw_job *job, rw_member *member, rw_member_session *session,
                      rw_job_stream *stream);
/* A message has come on its main line. `beat` is NULL unless it was one. */
void rw_member_beat(rw_job *job, rw_member *member, const rankwire_v1_Beat *beat);
/* Reports to the output, for the record. */
void rw_member_report(rw_job *job, const rw_member *member, rw_worker_event event);
/* Something of it that a durable job saves has changed. */
void rw_member_mark_changed(rw_job *job, rw_member *member);
/* It belonged to the job under another coordinator, and has no stream yet. */
void rw_member_await_reconnect(rw_job *job, rw_member *member);
/* Forgets its messages, and hangs up on it. */
void rw_member_disconnect(rw_job *job, rw_member *member);

static inline bool rw_member_is_candidate(const rw_member *member) {
  return member != NULL && member->row.info.rank == RW_NO_RANK &&
         member->row.info.state == RW_UNINITED;
}

/* outbox.c: what the job sends. */

/* A ToWorker under construction. */
typedef struct rw_draft {
  upb_Arena *arena;
  rankwire_v1_ToWorker *message;
} rw_draft;

rw_draft rw_draft_begin(void);
/* A Response, which `*response` points to. */
rw_draft rw_draft_response(uint64_t id, rankwire_v1_Response **response);

/* Each of these ends the draft. An encoded message is in flight for as long as it lasts. */
rw_buffer *rw_draft_encode(rw_job *job, rw_draft draft);
/* For a message that is not counted. */
void rw_draft_send_once(rw_job *job, rw_job_stream *stream, rw_draft draft);
/* For a Response. */
void rw_draft_send(rw_job *job, rw_member *member, rw_draft draft);
/* For one that must keep its place among the news, however large it is. */
void rw_draft_send_main(rw_job *job, rw_member *member, rw_draft draft);
void rw_draft_broadcast(rw_job *job, rw_draft draft);

/* For a message that was kept, or is not counted. */
void rw_job_send(rw_job *job, rw_job_stream *stream, rw_buffer *message);

/* Success if `failure` is NULL. */
void rw_member_respond(rw_job *job, rw_member *member, uint64_t id, const rw_error *failure);
/* A Response with id 0 and these values; or NULL if memory ran out. */
rw_buffer *rw_job_encode_values(rw_job *job, const rw_bytes *values, size_t count);
/* `shared` is an encoded Response with id 0, which many workers get without a copy. */
void rw_member_respond_shared(rw_job *job, rw_member *member, uint64_t id, rw_buffer *shared);
void rw_job_describe_pace(const rw_job *job, rankwire_v1_Pace *pace);

/* table updates.c */

/* The member's state has changed. The others hear of it at once, or within a few ticks. */
void rw_table_updates_add(rw_job *job, rw_member *member);
void rw_table_updates_flush(rw_job *job);
void rw_table_updates_tick(rw_job *job);
/* One that started from a table has the addresses, and lacks only the states. */
void rw_table_updates_catch_up(rw_job *job, rw_member *member);
void rw_table_updates_send_table(rw_job *job);

/* job.c */

/* Answers a request, now or later. */
RW_MUST_USE rw_status rw_job_serve(rw_job *job, rw_member *member,
                                   const rankwire_v1_Request *request, rw_error *error);

/* admission.c */

void rw_job_admit(rw_job *job, rw_job_stream *stream, const rankwire_v1_Hello *hello);

/* In the rest, a function that takes a request answers it, now or later, unless it fails. One that
 * withdraws or describes a request returns whether that was waiting there. */

/* generations.c */

RW_MUST_USE rw_status rw_regroup_arrive(rw_job *job, rw_member *member, uint64_t id,
                                        const rankwire_v1_Regroup *regroup, rw_error *error);
bool rw_regroup_withdraw(rw_job *job, rw_member *member, uint64_t id);
bool rw_regroup_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer);
/* `member`, or with NULL every live one, has just become LOST or COMPLETED. */
void rw_regroup_member_gone(rw_job *job, rw_member *member);
/* Fails the regroups of the members that want more than `possible` workers, and at most `most`. */
void rw_regroup_fail_short(rw_job *job, int32_t possible, int32_t most, const char *reason);
/* Fails unless the member belongs to `generation`, and that is the current one. */
RW_MUST_USE rw_status rw_generation_check(const rw_job *job, const rw_member *member,
                                          uint64_t generation, rw_error *error);

/* rounds.c */

RW_MUST_USE rw_status rw_rounds_arrive(rw_job *job, rw_member *member, uint64_t id,
                                       const rankwire_v1_Arrival *arrival, rw_error *error);
RW_MUST_USE rw_status rw_rounds_abort(rw_job *job, rw_member *member, uint64_t id,
                                      const rankwire_v1_CollectiveAbort *aborted, rw_error *error);
bool rw_rounds_withdraw(rw_job *job, rw_member *member, uint64_t id);
bool rw_rounds_describe(const rw_job *job, const rw_member *member, uint64_t id, rw_error *answer);
/* Ends the rounds that no longer can end well, or now have: `member` is gone, or is regrouping. */
void rw_rounds_review(rw_job *job, rw_member *member);
void rw_rounds_fail(rw_job *job, const rw_error *error);
/* Fails the waits of a job in which everybody waits for somebody else. */
void rw_rounds_check_stuck(rw_job *job);
void rw_rounds_clear(rw_job *job);

/* store/ */

RW_MUST_USE rw_status rw_store_serve(rw_job *job, rw_member *member, uint64_t id,
                                     const rankwire_v1_StoreRequest *request, rw_error *error);
bool rw_store_withdraw(rw_job *job, rw_member *member, uint64_t id);
/* `member` has just become LOST or COMPLETED. */
void rw_store_member_gone(rw_job *job, rw_member *member);

/* Sets of these say which of a member's waits for a key are meant. */
enum {
  RW_WAIT_MAIN_THREAD = 1, /* in the thread that started its agent, with a timeout */
  RW_WAIT_MAIN_THREAD_ENDLESS = 2,
  RW_WAIT_OTHER_THREAD = 4,
};
bool rw_store_is_awaited(const rw_member *member, unsigned which);
/* A wait's timeout, and when that passes by the job's clock. Both are RW_NEVER if there is none. */
typedef struct rw_wait_limit {
  rw_time timeout, deadline;
} rw_wait_limit;
/* Replaces `*first` if one of those waits times out before it. */
void rw_store_find_first_limit(const rw_member *member, unsigned which, rw_wait_limit *first);
/* Fails those that have this timeout. */
void rw_store_fail_waits(rw_job *job, rw_member *member, unsigned which, rw_time timeout,
                         const rw_error *cause);

/* hopeless_waits.c */

/* The member has handled or made a call. */
void rw_deadlocks_on_call(rw_job *job, const rw_member *member);
void rw_deadlocks_tick(rw_job *job);
