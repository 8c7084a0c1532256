/* The structures that the files of the job's state machine share. */
#ifndef RW_SERVER_COORDINATOR_STATE_H
#define RW_SERVER_COORDINATOR_STATE_H

#include <upb/hash/int_table.h>
#include <upb/hash/str_table.h>

#include "common/membership/heartbeat.h"
#include "common/membership/session.h"
#include "server/coordinator/job.h"

/* One process that has, or had, a place in the job. */
typedef struct rw_member {
  rw_worker_row row;
  rw_line *line; /* NULL between streams */
  rw_session session;
  rw_pulse pulse;
  LIST_ENTRY(rw_member) offline; /* while it is live and has no line */
  bool is_offline;
  /* Its port, at the address that its stream came from. */
  rw_address port;
  bool port_answered;
  bool probing;
} rw_member;

typedef struct rw_round rw_round;

struct rw_job {
  rw_job_config config;
  rw_job_output output;
  upb_Arena *arena; /* holds the two tables */
  upb_strtable by_name;
  upb_inttable by_incarnation;
  rw_member **members; /* by rank; NULL where nothing is known yet */
  int32_t size;
  int32_t lost;
  int32_t completed;
  rw_rank first_lost;
  uint64_t generation; /* 0 until every worker has joined */
  rw_error *failure;   /* why the first generation will never form; or NULL */

  rw_time heartbeat_timeout; /* 0 until a worker has joined */
  rw_watch watch;
  LIST_HEAD(, rw_member) offline;
  bool join_overdue;

  LIST_HEAD(, rw_round) rounds;
};

/* job.c */

/* A member in the UNINITED state, at the row's rank. */
rw_member *rw_member_add(rw_job *job, const rw_worker_row *row);
rw_member *rw_member_find(const rw_job *job, uint64_t incarnation);
/* Moves a member to RUNNING, COMPLETED or LOST, and tells the others and the rounds. */
void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause);
/* Moves every live member to COMPLETED. They hear of it from their last round. */
void rw_job_complete(rw_job *job);
void rw_member_attach(rw_job *job, rw_member *member, rw_line *line);

/* outbox.c */

/* A ToWorker under construction. */
typedef struct rw_draft {
  upb_Arena *arena;
  rankwire_v1_ToWorker *message;
} rw_draft;

rw_draft rw_draft_begin(void);
/* Each of these ends the draft. The first is for messages that are not counted. */
void rw_draft_send_once(rw_job *job, rw_line *line, rw_draft draft);
void rw_draft_send(rw_job *job, rw_member *member, rw_draft draft);
void rw_draft_broadcast(rw_job *job, rw_draft draft);

/* A draft of a Response, which `*response` points into. */
rw_draft rw_draft_response(uint64_t id, rankwire_v1_Response **response);
/* Success if `failure` is NULL. */
void rw_member_respond(rw_job *job, rw_member *member, uint64_t id, const rw_error *failure);
rw_draft rw_draft_change(const rw_member *member);
void rw_job_broadcast_table(rw_job *job);

/* admission.c */

void rw_job_admit(rw_job *job, rw_line *line, const rankwire_v1_Hello *hello);

/* rounds.c */

void rw_rounds_arrive(rw_job *job, rw_member *member, uint64_t id,
                      const rankwire_v1_Arrival *arrival);
void rw_rounds_withdraw(rw_job *job, rw_member *member, uint64_t id);
/* Describes what the member's request `id` waits for. */
void rw_rounds_inquire(const rw_job *job, const rw_member *member, uint64_t id, rw_error *answer);
/* `member` has just become LOST or COMPLETED. */
void rw_rounds_member_gone(rw_job *job, rw_member *member);
void rw_rounds_clear(rw_job *job);

#endif
