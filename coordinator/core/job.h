/* One job as its coordinator holds it. It is a state machine with no I/O, thread, lock or clock:
 * events and the time go in, and what to send comes out through rw_job_output. */
#pragma once

#include "common/base/clock.h"
#include "common/membership/silence.h"
#include "common/membership/worker_table.h"
#include "common/net/port_prober.h"
#include "common/telemetry/telemetry.h"
#include "proto/coordinator.upb.h"
#include "server/quota.h"

typedef struct rw_job rw_job;

/* The job's view of one control stream, embedded in the caller's. Start from {.origin = ...}. */
typedef struct rw_job_stream {
  rw_address origin;             /* the peer's address; an empty IP if that is not known */
  rw_certificate_id certificate; /* the peer's, for the audit log */
  struct rw_member *member;      /* NULL until its Hello is accepted, and after it has ended */
  struct rw_member_session *session;
  bool hung_up;
  rw_status outcome; /* for the metrics: set when one of its messages fails at once */
} rw_job_stream;

/* `message` is an encoded ToWorker, and borrowed. */
typedef void rw_send_fn(void *context, rw_job_stream *stream, rw_buffer *message);

/* None of these may call back into the job. */
typedef struct rw_job_output {
  rw_send_fn *send;
  /* Ends the stream after what was sent. The job has forgotten it. */
  void (*hang_up)(void *context, rw_job_stream *stream);
  /* Starts a connection to a worker's port. The result goes to rw_job_probed. */
  void (*probe)(void *context, const rw_address *address, bool suspect, uint64_t incarnation);
  void *context;
  /* For the audit log and the metrics. These may be NULL. */
  void (*worker)(void *context, rw_worker_event event, const rw_worker_row *row,
                 const rw_certificate_id *certificate, const rw_address *origin);
  void (*refusal)(void *context, rw_job_stream *stream, const rw_error *reason);
  /* In a durable job, `send` and `hang_up` must take effect only once the next save is committed.
   * This sends a message that need not wait, and may overtake those. */
  rw_send_fn *send_now;
  /* For the debug log: `event` continues a sentence about the worker. It may be NULL. */
  void (*trace)(void *context, const rw_worker_row *row, const char *event);
  /* Whether bytes have come on the stream that the caller has yet to read. It may be NULL. */
  bool (*has_unread)(void *context, const rw_job_stream *stream);
  bool (*host_is_overloaded)(void); /* It may be NULL. */
  /* A sentence for the log: the job is stuck, or goes on. It may be NULL. */
  void (*stall)(void *context, const char *text);
} rw_job_output;

typedef struct rw_job_config {
  uint64_t instance;            /* tells this run of the job from others */
  char launch[RW_MAX_NAME + 1]; /* of its first workers, as in a Hello */
  int32_t world_size;
  bool in_rank_zero;
  char host_name[RW_MAX_NAME + 1]; /* rank 0's, if it hosts the job */
  bool in_launcher;
  bool reusable; /* another run replaces it once it is empty, so early workers are told to retry */
  bool elastic; /* a loss before the first generation frees that rank, and does not fail the join */
  bool launcher_is_elastic; /* it replaces workers, so an outage gets only the heartbeat timeout */
  bool durable;             /* it keeps track of its changes, for persistence.h */
  uint64_t group;           /* of the coordinators that share a durable job; else 0 */
  uint64_t max_value;
  rw_usage *usage; /* for this job alone; the caller has checked that its workers fit */
  /* The workers, if the job starts from a table. One that has not joined within `join_timeout` is
   * then lost. */
  const rw_worker_table *workers;
  rw_time join_timeout;
} rw_job_config;

RW_MUST_USE rw_status rw_job_check_world_size(int32_t size, rw_error *error);
rw_status rw_job_fail_for_memory(rw_error *error);

/* Free it with rw_job_destroy, which hangs up on every stream. */
rw_job *rw_job_create(const rw_job_config *config, const rw_job_output *output);
void rw_job_destroy(rw_job *job);

/* `size` is that of the encoded message. */
void rw_job_receive(rw_job *job, rw_job_stream *stream, const rankwire_v1_FromWorker *message,
                    size_t size);
/* Sends the reason as a refusal, and hangs up. */
void rw_job_refuse(rw_job *job, rw_job_stream *stream, const rw_error *reason);
/* Fails a member's request `id` of `size` bytes, which the caller had no room to read. */
void rw_job_decline(rw_job *job, rw_job_stream *stream, uint64_t id, size_t size,
                    const rw_error *reason);
/* Tells the workers to cancel their calls. The job is then to be destroyed. */
void rw_job_announce_removal(rw_job *job, const rw_error *reason);
/* A ToWorker with a refusal, or a removal. */
rw_buffer *rw_job_encode_refusal(const rw_error *reason, bool removal);
/* The stream has ended. Not needed after `hang_up`. */
void rw_job_disconnected(rw_job *job, rw_job_stream *stream);
void rw_job_probed(rw_job *job, uint64_t incarnation, rw_probe_result result);
/* Returns how long to wait before the next tick. */
rw_time rw_job_tick(rw_job *job, rw_time now);

/* For the launcher, as service/coordinator.h describes them. Each rank here is the one that a
 * worker was started as, whatever its rank is by now. */
void rw_job_exited(rw_job *job, rw_rank rank, const char *how);
void rw_job_abandon(rw_job *job, rw_rank rank);
void rw_job_expect_no_replacement(rw_job *job);
rw_silence_limits rw_job_limits(const rw_job *job);
rw_rank rw_job_first_lost(const rw_job *job);
rw_worker_state rw_job_state_of(const rw_job *job, rw_rank started_as);
bool rw_job_has_left(const rw_job *job, rw_rank started_as);
bool rw_job_has_ended(const rw_job *job);
bool rw_job_has_completed(const rw_job *job);
/* The same for launchers on other hosts. `job` is NULL if theirs does not exist. */
RW_MUST_USE rw_status rw_job_answer_node(rw_job *job, const rankwire_v1_NodeReport *report,
                                         rankwire_v1_NodeStatus *status, upb_Arena *arena,
                                         rw_error *error);

/* Declares a worker LOST, and gives its row. `worker` is a name or, if none has that name, a rank.
 * `cause` goes on from "it was evicted ". */
RW_MUST_USE rw_status rw_job_evict(rw_job *job, const char *worker, const char *cause,
                                   rw_worker_row *row, rw_error *error);

/* Whether no worker is in it, or waits to be. */
bool rw_job_is_empty(const rw_job *job);
/* Whether the job is empty, and this Hello is the first of a new run that should replace it. */
bool rw_job_is_superseded_by(const rw_job *job, const rankwire_v1_Hello *hello);
/* Whether this Hello's process has joined the job before. */
bool rw_job_knows(const rw_job *job, const rankwire_v1_Hello *hello);
/* Whether the Hello asks to join this job, even though it may be of another launch. */
bool rw_job_is_requested_by(const rw_job *job, const rankwire_v1_Hello *hello);
const char *rw_job_launch(const rw_job *job);
/* Frees the keys and the snapshots of a job that is empty. */
void rw_job_clear_store(rw_job *job);

uint64_t rw_job_generation(const rw_job *job);
/* `name` is the job's. */
void rw_job_report_groups(const rw_job *job, rw_scrape *scrape, const char *tenant,
                          const char *name);
void rw_job_count_states(const rw_job *job, uint32_t counts[RW_LOST + 1]);
/* `name` is the job's. */
void rw_job_report_snapshots(const rw_job *job, rw_scrape *scrape, const char *tenant,
                             const char *name);
void rw_job_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena);
