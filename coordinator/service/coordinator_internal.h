/* The structures that the files of the coordinator's gRPC service share. All are guarded by the
 * coordinator's lock, which the functions here need unless they say otherwise. A `context` is the
 * coordinator. */
#pragma once

#include "common/base/mutex.h"
#include "common/grpc/fragments.h"
#include "coordinator/core/job.h"
#include "coordinator/service/leader.h"
#include "proto/storage/state.upb.h"
#include "server/listener.h"

typedef struct rw_tenant rw_tenant;

/* One run of a job. */
typedef struct rw_job_driver {
  rw_coordinator *coordinator;
  rw_tenant *tenant;
  char name[RW_MAX_NAME + 1];
  uint64_t instance;
  rw_job *job;
  rw_usage *usage;
  rw_time next_tick;
  rw_time period;
  rw_time empty_since; /* RW_NEVER while anybody is in it */
  TAILQ_ENTRY(rw_job_driver) jobs;
} rw_job_driver;

/* An open call: a control stream, or a query. */
typedef struct rw_worker_stream {
  rw_job_stream job_stream;
  rw_coordinator *coordinator;
  rw_stream *stream;
  rw_method method;
  rw_identity caller;
  rw_tenant *tenant;
  rw_job_driver *driver; /* only while `line` has a member */
  LIST_ENTRY(rw_worker_stream) worker_streams;
  bool awaiting_first_message; /* it owes its first message */
  rw_time cancel_at;           /* 0 unless it is silent, or has been hung up on */
  LIST_ENTRY(rw_worker_stream) with_deadline;

  /* The message that is arriving, or waits for its turn. While it arrives, only the polling thread
   * touches these. */
  rw_fragments fragments;
  rw_fragments_state state;
  int64_t charged;
  rw_time arrived_at;
  rw_time next_priority_beat;            /* when a Beat may next pass those that wait */
  const rankwire_v1_FromWorker *message; /* NULL for a query, and for one that was not read */
  rw_error *declined;                    /* why it was not; or NULL if it is malformed */
  uint64_t declined_id;
  bool deferred;
  TAILQ_ENTRY(rw_worker_stream) backlog;

  STAILQ_HEAD(, rw_held) held; /* what waits for a commit */
  TAILQ_ENTRY(rw_worker_stream) awaiting_commit;
  bool awaiting_leader;    /* its Hello waits for this standby to lead */
  rw_time leader_deadline; /* 0 unless it does, or has */
  TAILQ_ENTRY(rw_worker_stream) leader_queue;
} rw_worker_stream;

typedef struct rw_removal {
  const rw_tenant *tenant;
  uint64_t instance;
  rw_time until;
  rw_error reason;
  STAILQ_ENTRY(rw_removal) removals;
} rw_removal;

/* What only a durable coordinator has. */
typedef struct rw_failover {
  rw_usage *etcd_budget;
  bool is_leader;
  rw_error standby_reason; /* unless it is */
  TAILQ_HEAD(, rw_worker_stream) awaiting_leader;

  uint64_t batches;         /* that have been saved */
  rw_time committing_since; /* RW_NEVER between batches */
  upb_Arena *arena;
  rankwire_storage_Batch *next; /* with the endings so far */
  bool awaited;                 /* something is held for it */
  pthread_cond_t work;
  TAILQ_HEAD(, rw_worker_stream) awaiting_commit;
} rw_failover;

/* It lasts as long as the coordinator. Callers without a tenant share the one named "". */
struct rw_tenant {
  char name[RW_MAX_NAME + 1];
  rw_usage *usage;
  TAILQ_HEAD(, rw_job_driver) jobs; /* by name */
  TAILQ_ENTRY(rw_tenant) tenants;
  rw_time paid_until; /* when the time that it has taken will have been its fair share */
  TAILQ_HEAD(, rw_worker_stream) backlog;
  rw_time within_bounds_at; /* when it last had no more than twice its bytes in flight */
};

struct rw_coordinator {
  rw_runtime *runtime;
  rw_listener *listener; /* NULL if it shares a worker's */
  rw_prober *prober;
  rw_timer ticker;
  rw_timer backlog_timer;
  rw_task backlog_task;
  const rw_tenancy *tenancy; /* NULL if it serves one job */
  rw_job_config config;
  rw_failover *failover; /* NULL unless it is durable */

  rw_mutex lock;
  pthread_cond_t idle;
  TAILQ_HEAD(, rw_tenant) tenants; /* by name */
  size_t job_count;
  rw_job_driver *only; /* without a tenancy */
  LIST_HEAD(, rw_probe) probes;
  STAILQ_HEAD(, rw_removal) removals;
  LIST_HEAD(, rw_worker_stream) worker_streams;
  LIST_HEAD(, rw_worker_stream) with_deadline;
  bool serving_backlog; /* `turn_timer` is armed, or `turn_task` is yet to end */
  bool stopping;
};

/* tenants.c */

rw_tenant *rw_tenant_of(rw_coordinator *coordinator, const char *name);
/* Removes a job of a tenant that is far past its bytes in flight. */
void rw_tenant_enforce(rw_tenant *tenant);

/* hosted.c: one run of a job. These leave no record. */

rw_job_driver *rw_job_driver_create(rw_coordinator *coordinator, rw_tenant *tenant,
                                    const char *name, upb_StringView launch, int32_t world_size,
                                    uint64_t instance);
void rw_job_driver_destroy(rw_job_driver *driver);
/* An rw_probed_fn, without the lock. */
void rw_job_driver_probed(void *context, uint64_t token, rw_probe_result result);
/* Once the prober has stopped. */
void rw_job_driver_forget_probes(rw_coordinator *coordinator);

/* jobs.c: the jobs from creation to collection. */

/* The job after `after`, of any tenant; or with NULL the first. */
rw_job_driver *rw_jobs_next(const rw_coordinator *coordinator, const rw_job_driver *after);
/* It leaves no record. */
void rw_jobs_drop_all(rw_coordinator *coordinator);
void rw_jobs_remember_removal(rw_coordinator *coordinator, const rw_tenant *tenant,
                              uint64_t instance, const rw_error *reason);
/* Starts the one job of a coordinator without a tenancy, or starts it afresh. */
void rw_jobs_start_only(rw_coordinator *coordinator);
/* The job that a Hello is for, which it may create. */
RW_MUST_USE rw_status rw_jobs_find(const rw_worker_stream *from, const rankwire_v1_Hello *hello,
                                   rw_job_driver **driver, rw_error *error);
/* Fails for a worker whose job is kept by other coordinators. */
RW_MUST_USE rw_status rw_jobs_check_group(const rw_worker_stream *from,
                                          const rankwire_v1_Hello *hello, rw_error *error);
/* NULL if the tenant has no such run. */
rw_job_driver *rw_jobs_find_run(const rw_tenant *tenant, uint64_t instance);
/* Why that run of a job was removed; or NULL. */
const rw_error *rw_jobs_removal(const rw_worker_stream *from, uint64_t instance);
/* `admin` is NULL if the coordinator itself has decided it. */
void rw_job_driver_remove(rw_job_driver *driver, const rw_worker_stream *admin,
                          const rw_error *reason);
/* Returns how long to wait before the next tick. */
rw_time rw_jobs_tick(rw_coordinator *coordinator, rw_time now);
void rw_jobs_clear(rw_coordinator *coordinator);

/* worker streams.c: messages in and out. */

/* An rw_service_fn, without the lock. */
void rw_worker_streams_serve(void *context, const rw_incoming *incoming);
/* Acts on the message that has arrived, and clears it. */
void rw_worker_stream_handle(rw_worker_stream *from);
/* Ends the call after what was sent, or cancels it if that is not read soon. */
void rw_worker_stream_finish(rw_worker_stream *to, const rw_error *failure);
void rw_worker_stream_send(rw_worker_stream *to, rw_buffer *message);
/* Past the gate. */
void rw_worker_stream_send_now(rw_worker_stream *to, rw_buffer *message);
/* After a message that had to wait has been handled. */
void rw_worker_stream_read_on(const rw_worker_stream *from);
void rw_worker_stream_record_refusal(const rw_worker_stream *from, const rw_error *reason);
void rw_worker_streams_tick(rw_coordinator *coordinator, rw_time now);

/* turns.c: sharing the coordinator's time among the tenants. */

void rw_fair_share_init(rw_coordinator *coordinator);
/* Keeps the worker stream's message for later, if its tenant has had more than its share. */
bool rw_fair_share_defer(rw_worker_stream *from);
void rw_fair_share_forget(rw_worker_stream *from);
/* For the time from `start` until now. */
void rw_fair_share_charge(const rw_coordinator *coordinator, rw_tenant *tenant, rw_time start);

/* change log.c: the functions of leading.h. */

rw_failover *rw_failover_create(uint64_t etcd_quota);
void rw_failover_destroy(rw_failover *failover);
/* `change_log` may be NULL, and so is `removal` for a job that was merely collected. */
void rw_failover_record_ending(rw_failover *failover, const rw_tenant *tenant, uint64_t instance,
                               const rw_error *removal);

/* gate.c: what a leader holds back until a commit. */

/* `message`, or if that is NULL the end of the call. False if it need not wait. */
bool rw_commit_queue_hold(rw_worker_stream *to, rw_buffer *message, const rw_error *failure);
/* The last batch that was saved is committed. */
void rw_commit_queue_release(rw_failover *failover);
void rw_commit_queue_forget(rw_worker_stream *to);

/* standby.c */

/* What to tell callers, or NULL if this coordinator serves them. */
const rw_error *rw_standby_reason(const rw_coordinator *coordinator);
/* Keeps the worker stream's message for later, or returns false. */
bool rw_standby_defer(rw_worker_stream *from, const rankwire_v1_Hello *hello);
void rw_standby_forget(rw_worker_stream *from);
/* Handles those whose time is up at `now`. */
void rw_standby_serve_deferred(rw_failover *failover, rw_time now);

/* queries.c */

void rw_query_answer(rw_worker_stream *from);
/* An rw_collect_fn, without the lock. */
void rw_query_gauges(void *context, rw_scrape *scrape);
