/* The structures of a job and its members, and the functions that the files of this folder share.
 */
#pragma once

#include "common/base/assert.h"
#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/membership/features.h"
#include "common/membership/heartbeat.h"
#include "common/membership/proto_conversions.h"
#include "common/membership/session.h"
#include "common/membership/silence.h"
#include "common/membership/stall_detector.h"
#include "coordinator/core/job.h"
#include "coordinator/core/missing_ranks.h"
#include "coordinator/diagnosis/diagnosis.h"

/* A member's counted messages, which outlast the streams that carry them. */
typedef struct rw_member_session {
  rw_job_stream *stream; /* NULL between streams */
  rw_session base;

  /* In a durable job: how much of `base` has been saved. */
  const rw_kept_message *first_unsaved; /* it may have been confirmed, and freed */
  uint64_t saved_sent;
  uint64_t saved_received;
  uint64_t saved_in;         /* the number of that save */
  uint64_t earlier_received; /* as of the save before */
} rw_member_session;

/* A worker's arrival at a round, or at a wave of the shutdown. */
typedef struct rw_round_entry {
  uint64_t request; /* 0 for a worker that has not arrived */
  uint64_t stamp;   /* of its arrival, or else of its last withdrawal */
  rw_buffer *value;
  int32_t kind;
  rw_rank root;
  bool had_calls;
  bool main_thread;
} rw_round_entry;

typedef struct rw_regroup_wait {
  uint64_t id;    /* of the request; 0 if there is none */
  uint64_t stamp; /* of its arrival, or else of the end of its last wait */
  int32_t min_workers;
  bool main_thread;
} rw_regroup_wait;

/* One process that is in the job, was in it, or waits to be. Only a member of the current
 * generation has a rank. A live one without that, in a named group, is an *outsider*: it calls and
 * is called like any other. An outsider of a group that the job did not start with is a *guest*,
 * whom the job never waits for. */
typedef struct rw_member {
  rw_worker_row row;
  struct rw_group *group; /* its named one, or NULL */
  bool unnamed;           /* its name is provisional, until the first generation */
  bool has_shut_down;     /* it was in the last wave; not saved */
  uint64_t serial;        /* identifies it in the saved state */
  int32_t slot;
  bool late;      /* it joined after the first generation had formed */
  bool had_rank;  /* without this, its slot stays open to a replacement however it ends */
  bool abandoned; /* it is gone, and the launcher will start no other process in its slot */
  /* If it has taken, in a named group, the slot of a process that the launcher started and will not
   * replace: that one, of which alone the launcher knows. Otherwise NULL. Not saved. */
  struct rw_member *launched;
  SLIST_ENTRY(rw_member) all_members;
  rw_member_session main;
  rw_member_session bulk;        /* for messages above 64 KiB */
  bool bulk_invited;             /* it has opened its bulk stream, or has been told to */
  rw_address origin;             /* of the stream that it joined on */
  rw_certificate_id certificate; /* likewise */
  char bulk_problem[160];        /* from its last heartbeat; not saved */
  rw_report *report;             /* likewise; NULL unless it is live, and has sent one */
  bool blamed;                   /* for the stall that has been logged */
  rw_time held_up_at;            /* when a review last found it waiting for a culprit; or 0 */

  STAILQ_ENTRY(rw_member) table_updates;
  bool update_pending; /* it is on that list */
  SLIST_ENTRY(rw_member) changes;
  bool changed; /* since the last save */

  /* For loss_detection.c. Times are on the detector's clock. */
  rw_detector_entry liveness;
  rw_progress progress;
  LIST_ENTRY(rw_member) offline; /* while it is not gone and has no main stream */
  bool is_offline;
  bool reconnecting; /* it may be trying other coordinators, so its silence does not count yet */
  rw_time offline_since;
  rw_time probed_at;
  rw_reachability host;
  rw_address port; /* where to probe it: its port, at the address that its stream came from */
  bool port_answered;
  bool probing;

  rw_regroup_wait regroups[2]; /* of the whole job, and of its named group */
  rw_round_entry shutdown;
  LIST_HEAD(, rw_waiter) waiters;
  LIST_HEAD(, rw_replica) replicas;
} rw_member;

typedef struct rw_round rw_round;

/* Workers that have generations, ranks and collectives in common: the whole job, or a named group.
 */
typedef struct rw_group {
  char name[RW_MAX_GROUP_NAME + 1]; /* empty for the whole job */
  bool initial;                     /* the job started with it */
  TAILQ_ENTRY(rw_group) groups;

  /* The current generation; or, while that of the whole job is 0, the workers that have joined. */
  uint64_t generation;
  rw_member **members; /* by rank; NULL where nothing is known yet */
  int32_t size;
  int32_t lost;
  int32_t completed;
  int32_t regrouping;
  int32_t waiting; /* those that are regrouping, and the candidates that wait with them */
  int32_t wanted;  /* the highest min_workers among those; 0 if it must be counted again */
  rw_memo regroup_memo;
  rw_memo obstacle_memo;

  LIST_HEAD(, rw_round) rounds;
  LIST_HEAD(, rw_waiter) waiters;              /* those that belong to its generation */
  TAILQ_HEAD(, rw_failed_round) failed_rounds; /* the oldest first */
  int32_t failed_round_count;
  bool out_of_step; /* there were too many to keep, so collectives fail until a regroup */

  /* The last times at which its rounds and its regroups did not look deadlocked. */
  rw_time last_activity;
  rw_time regroup_viable_at;
  rw_time
      shutdown_viable_at; /* likewise for a regroup and the shutdown, which wait for each other */
} rw_group;

/* For stalls.c. None of it is saved. */
typedef struct rw_stalls {
  bool review_due; /* some worker may be stuck */
  rw_time next_review;
  rw_time logged_since; /* when the stall that has been logged began; or 0 */
  rw_time tolerated;    /* as in rw_diagnosis_input */
  rw_time paused_at;    /* when a worker last reported a breakpoint; or 0 */
} rw_stalls;

struct rw_job {
  rw_job_config config;
  rw_job_output output;
  rw_map by_name; /* the latest process of each name */
  rw_map by_incarnation;
  SLIST_HEAD(, rw_member) all_members;
  /* The latest process of each name again, in the order that ranks are given in. The first slots
   * are the ranks that the job started with. NULL where nothing is known yet. */
  rw_member **slots;
  int32_t slot_count;
  int32_t present; /* processes that have joined, and are not gone */

  rw_group whole;
  TAILQ_HEAD(, rw_group) groups; /* `whole` comes first */
  int32_t named_groups;
  int32_t lost_in_groups; /* of `whole.lost` */
  int32_t outsiders;      /* guests apart */
  int32_t settling;       /* workers that wait in a wave of the shutdown */
  int32_t settling_with_rank;
  rw_memo shutdown_memo;
  bool last_left_well; /* the last member to go is COMPLETED; not saved, as only a launcher asks */
  uint64_t last_stamp;
  rw_rank first_lost;
  rw_error *failure; /* why the first generation will never form; or NULL */

  /* These are 0 or empty until a worker has set them. */
  rw_time heartbeat_timeout;
  rw_time outage_timeout;
  rw_time join_timeout;
  rw_time stall_timeout;
  char progress_name[RW_MAX_NAME + 1];
  /* The release of the worker that joined while nobody else was present. */
  rw_version version;
  uint64_t features;

  STAILQ_HEAD(, rw_member) table_updates; /* members whose new state is yet to be sent */
  int32_t update_debt;                    /* updates sent, less what the ticks since have allowed */

  rw_detector detector; /* its `awake` is the job's clock */
  LIST_HEAD(, rw_member) offline;
  bool join_overdue;
  rw_time reconnect_deadline; /* when the silence of reconnecting members starts to count; or 0 */
  rw_time last_heard;         /* from any member */
  rw_time resumed_at;         /* when the job's last suspension ended; or 0 */
  rw_time last_return;        /* when a member was last heard for the first time since then */
  rw_time overloaded_at;      /* as in rw_silence_limits */
  bool place_claimed;         /* a new process has asked to join since `last_heard` */

  uint64_t *launchers; /* the id of each node's, by its first rank; NULL until one has reported */

  void *keys;                     /* the store: a tree of <search.h> */
  TAILQ_HEAD(, rw_entry) entries; /* the same, in the order of their making */
  int64_t key_count;

  rw_map snapshots_by_name;
  TAILQ_HEAD(rw_snapshot_list, rw_snapshot) snapshots; /* in the order of their publication */
  struct rw_snapshot_list retired_snapshots;           /* the one that was used longest ago first */
  int32_t retired_snapshot_count;
  rw_map replicas; /* the newest of each snapshot and member */

  rw_time store_viable_at; /* the last time at which the waiters did not look deadlocked */
  rw_time last_call; /* when a worker last reported one, or was silent and so may have been busy */

  rw_stalls stalls;
  struct rw_recent_event *events; /* a ring; NULL until there is one */
  size_t event_count;

  uint64_t last_serial;
  struct rw_journal *journal; /* NULL unless it is durable */
  SLIST_HEAD(, rw_member) changed_members;
  SLIST_HEAD(, rw_entry) changed_entries;
};

/* What a process that joins late costs the store's quota, since the job remembers it to the end:
 * its record, and an allowance for its slot and its entries in the maps. */
enum { RW_MEMBER_FOOTPRINT = sizeof(rw_member) + 128 };

static inline bool rw_group_is_named(const rw_group *group) { return group->name[0] != '\0'; }

/* `member` may be NULL. */
static inline bool rw_group_has(const rw_group *group, const rw_member *member) {
  return member != NULL && (member->group == group || !rw_group_is_named(group));
}

static inline rw_rank rw_rank_in(const rw_group *group, const rw_member *member) {
  return rw_group_is_named(group) ? member->row.group_rank : member->row.info.rank;
}

static inline bool rw_member_is_outsider(const rw_member *member) {
  return member->group != NULL && member->row.info.rank == RW_NO_RANK &&
         rw_worker_is_live(member->row.info.state);
}

/* The whole job, and then the member's named group if it has one. */
#define RW_EACH_GROUP_OF(each, job, member) \
  RW_EACH(each, &(job)->whole, (each) == &(job)->whole ? (member)->group : NULL)

/* groups.c */

void rw_group_init(rw_job *job, rw_group *group);
void rw_groups_destroy(rw_job *job);
/* The empty name is the whole job's. */
rw_group *rw_group_find(const rw_job *job, upb_StringView name);
/* For a worker of that group, which itself takes `footprint` of the store's quota. */
RW_MUST_USE rw_status rw_group_check_room(const rw_job *job, const char *name, size_t footprint,
                                          rw_error *error);
rw_group *rw_group_find_or_add(rw_job *job, upb_StringView name);
/* The group that a member's request is for. */
RW_MUST_USE rw_status rw_group_of_request(rw_job *job, const rw_member *member, bool own_group,
                                          rw_group **group, rw_error *error);
/* Names the unnamed members of the first generation after their groups, and their ranks there. */
void rw_job_name_first_members(rw_job *job);
/* Names an unnamed worker that joins a running job: after the one that it replaces, or else with
 * the first number that is free. */
void rw_job_name_late_joiner(const rw_job *job, rw_worker_row *row, bool join_running);
/* Its row as others see it, with the ranks that it has inherited. */
rw_worker_row rw_member_shown_row(const rw_job *job, const rw_member *member);
/* The worker that others know by this rank of the job; or NULL. */
const rw_member *rw_job_shown_member(const rw_job *job, rw_rank rank);
/* The last process that the launcher started as this rank; or NULL. */
rw_member *rw_job_launched_member(const rw_job *job, rw_rank started_as);
bool rw_member_is_guest(const rw_member *member);
bool rw_member_will_be_replaced(const rw_job *job, const rw_member *member);

/* members.c */

void rw_job_grow_slots(rw_job *job, int32_t count);
/* A blank member, which has no slot yet. */
rw_member *rw_member_create(rw_job *job, uint64_t serial);
/* An UNINITED worker. With RW_NO_RANK in `row` it waits for the next generation. */
rw_member *rw_member_add(rw_job *job, const rw_worker_row *row);
rw_member *rw_member_find(const rw_job *job, uint64_t incarnation);
rw_member *rw_member_named(const rw_job *job, const char *name);
/* Changes a worker's state, tells the other workers, and ends the waits that depend on it. */
void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause);
/* Moves every live member to COMPLETED. The answer to their last shutdown round tells them. */
void rw_job_complete(rw_job *job);
/* Sets `outsiders` and `lost_in_groups` from the members. */
void rw_job_count_outsiders(rw_job *job);
void rw_member_attach(rw_job *job, rw_member *member, rw_member_session *session,
                      rw_job_stream *stream);
/* Drops its unconfirmed messages, and hangs up on it. */
void rw_member_disconnect(rw_job *job, rw_member *member);
/* These call the output's `worker` and `trace`, if it has them. */
void rw_member_report(rw_job *job, const rw_member *member, rw_worker_event event);
void rw_member_trace(rw_job *job, const rw_member *member, const char *event);
/* Puts it in a durable job's next save. */
void rw_member_mark_changed(rw_job *job, rw_member *member);

/* loss_detection.c. The first three are about the member's main stream. */

void rw_loss_detection_connected(rw_job *job, rw_member *member);
void rw_loss_detection_disconnected(rw_job *job, rw_member *member);
/* A message has come. `beat` is NULL unless it was one. */
void rw_member_beat(rw_job *job, rw_member *member, const rankwire_v1_Beat *beat);
/* After a takeover: it joined under another coordinator, and has no stream to this one yet. */
void rw_member_await_reconnect(rw_job *job, rw_member *member);
void rw_loss_detection_forget(rw_job *job, rw_member *member);
/* It advances the job's clock too. */
void rw_loss_detection_tick(rw_job *job, rw_time now);
/* Whether some member's heartbeats are overdue, so that what it is doing is not known. */
bool rw_job_has_silent_member(const rw_job *job);
/* Whether it has no stream or its host does not answer, so that it may soon be lost. */
bool rw_member_is_unreachable(const rw_member *member);

/* outbox.c */

/* A ToWorker under construction. */
typedef struct rw_draft {
  upb_Arena *arena;
  rankwire_v1_ToWorker *message;
} rw_draft;

rw_draft rw_draft_begin(void);
/* A Response, which `*response` points to. */
rw_draft rw_draft_response(uint64_t id, rankwire_v1_Response **response);

/* Each of these frees the draft. An encoded message counts as bytes in flight until it is freed. */
rw_buffer *rw_draft_encode(rw_job *job, rw_draft draft);
/* For a message that is not sent again after a reconnect. */
void rw_draft_send_once(rw_job *job, rw_job_stream *stream, rw_draft draft, rw_send_fn *send);
/* For a Response. A large one goes on the bulk stream. */
void rw_draft_send(rw_job *job, rw_member *member, rw_draft draft);
/* For a message that must stay in order with the table updates, however large it is. */
void rw_draft_send_main(rw_job *job, rw_member *member, rw_draft draft);
/* To the live workers of a group, outsiders included. */
void rw_draft_send_to_group(rw_job *job, const rw_group *group, rw_draft draft);

/* Sends a message without adding it to a session. */
void rw_job_send(rw_job *job, rw_job_stream *stream, rw_buffer *message);

/* Success if `failure` is NULL. */
void rw_member_respond(rw_job *job, rw_member *member, uint64_t id, const rw_error *failure);
/* A Response with id 0 and these values; or NULL if memory ran out. */
rw_buffer *rw_job_encode_values(rw_job *job, const rw_bytes *values, size_t count);
/* `shared` is an encoded Response with id 0, which many workers get without a copy. */
void rw_member_respond_shared(rw_job *job, rw_member *member, uint64_t id, rw_buffer *shared);
void rw_job_describe_pace(const rw_job *job, rankwire_v1_Pace *pace);

/* table_updates.c */

/* The member's state has changed. The others hear of it at once, or within a few ticks. */
void rw_table_updates_add(rw_job *job, rw_member *member);
void rw_table_updates_flush(rw_job *job);
void rw_table_updates_tick(rw_job *job);
/* Sends the states to a worker that started from a table, and so has the addresses already. */
void rw_table_updates_catch_up(rw_job *job, rw_member *member);
/* Every worker of the group is in the next update. Call it before they get new ranks. */
void rw_table_updates_defer_group(rw_job *job, const rw_group *group);
/* The group has a new generation. With `first` it is the job's first, and so each named group's. */
void rw_table_updates_send_generation(rw_job *job, const rw_group *group, bool first);
/* Tells all of an outsider that has joined, and it of all. */
void rw_table_updates_introduce(rw_job *job, rw_member *member);

/* admission.c */

/* Sends a Welcome, unless it fails. */
RW_MUST_USE rw_status rw_job_admit(rw_job *job, rw_job_stream *stream,
                                   const rankwire_v1_Hello *hello, rw_error *error);

/* From here on, a function that takes a request answers it, now or later, unless it fails. One that
 * withdraws or describes a request returns whether that was waiting there. */

/* job.c */

void rw_job_send_beat(rw_job *job, rw_job_stream *stream, bool behind);
/* Has that worker log `text` and its stack. */
void rw_job_send_stall(rw_job *job, rw_job_stream *stream, const char *text);
RW_MUST_USE rw_status rw_job_serve(rw_job *job, rw_member *member,
                                   const rankwire_v1_Request *request, rw_error *error);

/* generations.c */

RW_MUST_USE rw_status rw_regroup_arrive(rw_job *job, rw_member *member, uint64_t id,
                                        const rankwire_v1_Regroup *regroup, rw_error *error);
bool rw_regroup_withdraw(rw_job *job, rw_member *member, uint64_t id);
bool rw_regroup_describe(rw_job *job, rw_member *member, uint64_t id, rw_error *answer);
/* The job has ended. */
void rw_regroups_end(rw_job *job);
/* `member` has just become LOST or COMPLETED. */
void rw_regroup_member_gone(rw_job *job, rw_member *member);
/* Fails the regroups of the members that want more than `possible` workers, and at most `most`. */
void rw_regroup_fail_short(rw_job *job, rw_group *group, int32_t possible, int32_t most,
                           const char *reason);
/* They wait for `settling`, which is in the shutdown. Fails those that this waits for in turn. */
void rw_regroup_fail_for_shutdown(rw_job *job, rw_group *group, const rw_member *settling);
/* Whether the next generation needs this worker, the latest of its slot, which has yet to call. */
bool rw_regroup_awaits(const rw_job *job, const rw_group *group, const rw_member *member);
/* Fails unless the member belongs to `generation`, and that is the current one. */
RW_MUST_USE rw_status rw_generation_check(const rw_group *group, const rw_member *member,
                                          uint64_t generation, rw_error *error);

/* collective_rounds.c */

RW_MUST_USE rw_status rw_rounds_arrive(rw_job *job, rw_member *member, uint64_t id,
                                       const rankwire_v1_Arrival *arrival, rw_error *error);
RW_MUST_USE rw_status rw_rounds_abort(rw_job *job, rw_member *member, uint64_t id,
                                      const rankwire_v1_CollectiveAbort *aborted, rw_error *error);
bool rw_rounds_withdraw(rw_job *job, rw_member *member, uint64_t id);
bool rw_rounds_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer);
/* Fails the group's rounds if a member is gone or regrouping. */
void rw_rounds_review(rw_job *job, rw_group *group);
/* With NULL, it frees them without an answer. */
void rw_rounds_fail(rw_job *job, rw_group *group, const rw_error *error);

/* shutdown.c */

RW_MUST_USE rw_status rw_shutdown_arrive(rw_job *job, rw_member *member, uint64_t id,
                                         const rankwire_v1_Arrival *arrival, rw_error *error);
/* Whether the wave needs this worker, the latest of its slot, which has yet to arrive. */
bool rw_shutdown_awaits(const rw_job *job, const rw_member *member);
bool rw_shutdown_withdraw(rw_job *job, rw_member *member, uint64_t id);
bool rw_shutdown_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer);
/* `member` is gone or regrouping, or will not be replaced: fails the wave, or may end it. */
void rw_shutdown_review(rw_job *job, rw_member *member);
void rw_shutdown_fail(rw_job *job, const rw_error *error);

/* store_requests.c and store_entries.c */

RW_MUST_USE rw_status rw_store_serve(rw_job *job, rw_member *member, uint64_t id,
                                     const rankwire_v1_StoreRequest *request, rw_error *error);
void rw_store_clear(rw_job *job);

/* snapshot_requests.c and snapshot_entries.c */

RW_MUST_USE rw_status rw_snapshots_serve(rw_job *job, rw_member *member, uint64_t id,
                                         const rankwire_v1_SnapshotRequest *request,
                                         rw_error *error);
/* `member` has just become LOST or COMPLETED. */
void rw_snapshots_member_gone(rw_job *job, rw_member *member);
/* Every member has arrived at a PUBLISH round. */
RW_MUST_USE rw_status rw_snapshots_publish_shards(rw_job *job, const rw_round *round,
                                                  uint64_t *number, rw_error *error);
void rw_snapshots_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena);
void rw_snapshots_clear(rw_job *job);

/* stalls.c */

/* `activity` is of a live member's heartbeat, and may be NULL. */
void rw_stalls_take_report(rw_job *job, rw_member *member, const rankwire_v1_Activity *activity);
void rw_stalls_forget(rw_member *member);
void rw_stalls_tick(rw_job *job);
/* Whether some worker is stopped in a debugger. */
bool rw_job_is_paused(const rw_job *job);
/* Finds the culprits. Release the result's `workers`, which are by slot, with free(). */
rw_diagnosis_input rw_job_diagnose(const rw_job *job, rw_diagnosis *diagnosis);

/* recent_events.c */

RW_PRINTF(3)
void rw_recent_events_add(rw_job *job, rankwire_v1_JobEvent_Kind kind, const char *format, ...);
void rw_recent_events_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena);

/* deadlocks.c */

/* The member has handled or made a call. */
void rw_deadlocks_on_call(rw_job *job, const rw_member *member);
void rw_deadlocks_tick(rw_job *job);
