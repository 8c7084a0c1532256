/* One job as its coordinator holds it. A state machine with no I/O, thread, lock or clock: events
 * and the time go in, and what to send comes out. */
#pragma once

#include "common/base/clock.h"
#include "common/membership/worker_table.h"
#include "common/net/port_prober.h"
#include "common/telemetry/telemetry.h"
#include "proto/coordinator.upb.h"
#include "server/quota.h"

typedef struct rw_job rw_job;

/* One stream from a worker, embedded in whatever carries it. Start from {.origin = ...}. */
typedef struct rw_job_stream {
  rw_address origin; /* where it came from; an empty IP if that is not known */
  struct rw_member *member;
  struct rw_member_session *session;
  bool hung_up;
  rw_status outcome; /* set when a message of its fails at once */
} rw_job_stream;

/* None of these may call back into the job. */
typedef struct rw_job_output {
  /* `message` is an encoded ToWorker, and borrowed. */
  void (*send)(void *context, rw_job_stream *stream, rw_buffer *message);
  /* Ends the stream after what was sent. The job has forgotten the line. */
  void (*hang_up)(void *context, rw_job_stream *stream);
  /* To be answered through rw_job_probed. */
  void (*probe)(void *context, const rw_address *address, bool suspect, uint64_t incarnation);
  void *context;
  /* For the record. These may be NULL. */
  void (*worker)(void *context, rw_worker_event event, const rw_worker_row *row,
                 const rw_address *origin);
  void (*refusal)(void *context, rw_job_stream *stream, const rw_error *reason);
  /* In a durable job, `send` and `hang_up` must take effect only once the next save is committed.
   * This sends a message that need not wait, and may overtake those. */
  void (*send_now)(void *context, rw_job_stream *stream, rw_buffer *message);
} rw_job_output;

typedef struct rw_job_config {
  uint64_t instance;
  char launch[RW_MAX_NAME + 1]; /* of its first workers, as in a Hello */
  int32_t world_size;
  bool in_rank_zero;
  bool reusable;  /* once it is deserted another run takes its place, so a newcomer may wait */
  bool elastic;   /* a worker that is lost before the first generation only frees its place */
  bool durable;   /* it keeps track of its changes, for durable/saving.h */
  uint64_t group; /* of the coordinators that share a durable job; else 0 */
  uint64_t max_value;
  rw_usage *usage; /* for this job alone; the caller has checked that its workers fit */
  /* The workers, if the job starts from a table. One that has not joined within `join_timeout` is
   * then lost. */
  const rw_worker_table *workers;
  rw_time join_timeout;
} rw_job_config;

/* Free it with rw_job_destroy, which hangs up on every line. */
rw_job *rw_job_create(const rw_job_config *config, const rw_job_output *output);
void rw_job_destroy(rw_job *job);

/* `size` is that of the encoded message. */
void rw_job_receive(rw_job *job, rw_job_stream *stream, const rankwire_v1_FromWorker *message,
                    size_t size);
/* Tells the line why it is not served, and hangs up. */
void rw_job_refuse(rw_job *job, rw_job_stream *stream, const rw_error *reason);
/* Fails the request `id` of `size` bytes, which an admitted line has sent and nobody has read. */
void rw_job_decline(rw_job *job, rw_job_stream *stream, uint64_t id, size_t size,
                    const rw_error *reason);
/* Tells the workers to cancel their calls. The job is then to be destroyed. */
void rw_job_announce_removal(rw_job *job, const rw_error *reason);
/* A ToWorker with a refusal, or a removal. */
rw_buffer *rw_job_encode_refusal(const rw_error *reason, bool removal);
/* The line's stream has ended. Not needed after `hang_up`. */
void rw_job_disconnected(rw_job *job, rw_job_stream *stream);
void rw_job_probed(rw_job *job, uint64_t incarnation, rw_probe_result result);
/* The process that was started as `rank` has ended. */
void rw_job_exited(rw_job *job, rw_rank rank, const char *how);
/* That, and the launcher will start no other. It may say so any number of times. */
void rw_job_abandon(rw_job *job, rw_rank rank);

/* Returns how long to wait before the next tick. */
rw_time rw_job_tick(rw_job *job, rw_time now);

/* These three speak of the ranks that the workers were started as. */
rw_rank rw_job_first_lost(const rw_job *job);
rw_worker_state rw_job_state_of(const rw_job *job, rw_rank started_as);
/* Whether it has been a member, and is COMPLETED. */
bool rw_job_has_left(const rw_job *job, rw_rank started_as);

/* Turns `elastic` off. */
void rw_job_expect_no_replacement(rw_job *job);

/* Whether the job has run, and every worker is gone. */
bool rw_job_has_ended(const rw_job *job);
/* That, and the last of them was not lost. */
bool rw_job_has_completed(const rw_job *job);

/* Whether no worker is in it, or waits to be. */
bool rw_job_is_empty(const rw_job *job);
/* Whether this Hello is the first of another run, to which a deserted job should give way. */
bool rw_job_is_superseded_by(const rw_job *job, const rankwire_v1_Hello *hello);
/* Whether this Hello's process has joined the job before. */
bool rw_job_knows(const rw_job *job, const rankwire_v1_Hello *hello);
/* Whether the Hello asks for a place in this job, even though it may be of another launch. */
bool rw_job_is_requested_by(const rw_job *job, const rankwire_v1_Hello *hello);
const char *rw_job_launch(const rw_job *job);
void rw_job_clear_store(rw_job *job);

uint64_t rw_job_generation(const rw_job *job);
void rw_job_count_states(const rw_job *job, uint32_t counts[RW_LOST + 1]);
void rw_job_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena);
