/* The structures of the coordinator, its tenants, jobs and streams, and the functions that the
 * files of this folder share. The coordinator's lock protects them all. A function with a
 * `context`, which is the coordinator, takes that lock itself. */
#pragma once

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/grpc/message_fragments.h"
#include "coordinator/core/job.h"
#include "coordinator/service/leader.h"
#include "proto/storage/state.upb.h"
#include "server/listener.h"

typedef struct rw_tenant rw_tenant;

/* One run of a job: its state machine, and what it takes to drive that. */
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

/* A probe of a worker's port that has not ended. */
typedef struct rw_probe {
  rw_job_driver *driver; /* NULL once that is gone */
  uint64_t incarnation;
  LIST_ENTRY(rw_probe) probes;
} rw_probe;

/* An open call: a control stream, or a query. */
typedef struct rw_worker_stream {
  rw_job_stream job_stream;
  rw_coordinator *coordinator;
  rw_stream *stream;
  rw_method method;
  rw_identity caller;
  rw_tenant *tenant;
  rw_job_driver *driver; /* valid only while `job_stream` has a member */
  LIST_ENTRY(rw_worker_stream) worker_streams;
  bool awaiting_first_message;
  rw_time cancel_at; /* 0 unless it awaits its first message, or has been hung up on */
  LIST_ENTRY(rw_worker_stream) with_deadline;

  /* The message that is arriving, or is deferred. While it arrives, only the polling thread uses
   * these. */
  rw_fragments fragments;
  rw_fragments_state state;
  int64_t charged; /* to the tenant's bytes in flight */
  rw_time arrived_at;
  rw_time next_priority_beat;            /* when a Beat may next skip the tenant's backlog */
  const rankwire_v1_FromWorker *message; /* NULL for a query, and for one that was not read */
  rw_error *declined;                    /* why it was not read; NULL if it is malformed */
  uint64_t declined_id;
  bool deferred; /* it is in the tenant's backlog */
  TAILQ_ENTRY(rw_worker_stream) backlog;

  STAILQ_HEAD(, rw_held) held; /* output that waits for a commit */
  TAILQ_ENTRY(rw_worker_stream) awaiting_commit;
  bool awaiting_leader;    /* its Hello waits for this standby to be elected */
  rw_time leader_deadline; /* 0 until its Hello has begun to wait, which it does once */
  TAILQ_ENTRY(rw_worker_stream) leader_queue;
} rw_worker_stream;

/* A job that was removed, remembered for its workers that have yet to hear of it. */
typedef struct rw_removal {
  const rw_tenant *tenant;
  uint64_t instance;
  rw_time until;
  rw_error reason;
  STAILQ_ENTRY(rw_removal) removals;
} rw_removal;

/* What only a coordinator with etcd has. */
typedef struct rw_failover {
  rw_usage *etcd_budget;
  bool is_leader;
  rw_error standby_reason;
  TAILQ_HEAD(, rw_worker_stream) awaiting_leader;

  uint64_t batches;         /* how many have been saved */
  rw_time committing_since; /* RW_NEVER between batches */
  upb_Arena *arena;
  rankwire_storage_Batch *next; /* so far it has only the jobs that have ended */
  bool awaited;                 /* some output waits for its commit */
  pthread_cond_t work;
  TAILQ_HEAD(, rw_worker_stream) awaiting_commit;
} rw_failover;

/* It lasts as long as the coordinator. Callers without a tenant share the one named "". */
struct rw_tenant {
  char name[RW_MAX_NAME + 1];
  rw_usage *usage;
  TAILQ_HEAD(, rw_job_driver) jobs; /* by name */
  TAILQ_ENTRY(rw_tenant) tenants;
  rw_time paid_until; /* until then it has had more than its share of the coordinator's time */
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
  rw_job_config config;      /* what each job's starts from */
  rw_failover *failover;     /* NULL without etcd */

  rw_mutex lock;
  pthread_cond_t idle;             /* a stream has closed, or `backlog_task` has ended */
  TAILQ_HEAD(, rw_tenant) tenants; /* by name */
  size_t job_count;
  rw_job_driver *only; /* the one job, without a tenancy */
  LIST_HEAD(, rw_probe) probes;
  STAILQ_HEAD(, rw_removal) removals;
  LIST_HEAD(, rw_worker_stream) worker_streams;
  LIST_HEAD(, rw_worker_stream) with_deadline;
  bool serving_backlog; /* `backlog_timer` is armed, or `backlog_task` is yet to end */
  bool stopping;
};

/* tenants.c */

/* Adds the tenant if it is new. */
rw_tenant *rw_tenant_of(rw_coordinator *coordinator, const char *name);
/* Removes a job of a tenant that is far past its bytes in flight. */
void rw_tenant_enforce(rw_tenant *tenant);

/* job_driver.c. These write nothing to the audit log or to etcd. */

rw_job_driver *rw_job_driver_create(rw_coordinator *coordinator, rw_tenant *tenant,
                                    const char *name, upb_StringView launch, int32_t world_size,
                                    uint64_t instance);
void rw_job_driver_destroy(rw_job_driver *driver);
void rw_job_driver_probed(void *context, uint64_t token, rw_probe_result result);

/* job_registry.c */

/* The job after `after`, of any tenant; or with NULL the first. */
rw_job_driver *rw_jobs_next(const rw_coordinator *coordinator, const rw_job_driver *after);
/* Frees them, and writes nothing to the audit log or to etcd. */
void rw_jobs_drop_all(rw_coordinator *coordinator);
void rw_jobs_remember_removal(rw_coordinator *coordinator, const rw_tenant *tenant,
                              uint64_t instance, const rw_error *reason);
/* Starts the one job of a coordinator without a tenancy, or starts it afresh. */
void rw_jobs_start_only(rw_coordinator *coordinator);
/* The job that a Hello is for, which it may create. */
RW_MUST_USE rw_status rw_jobs_find(const rw_worker_stream *from, const rankwire_v1_Hello *hello,
                                   rw_job_driver **driver, rw_error *error);
/* NULL if the tenant has no such run. */
rw_job_driver *rw_jobs_find_run(const rw_tenant *tenant, uint64_t instance);
/* Collects the jobs of this name that have no worker left. */
void rw_jobs_collect_ended(rw_tenant *tenant, const char *name);
/* Why that run of a job was removed; or NULL. */
const rw_error *rw_jobs_removal(const rw_worker_stream *from, uint64_t instance);
/* `admin` is NULL if the coordinator itself has decided it. */
void rw_job_driver_remove(rw_job_driver *driver, const rw_worker_stream *admin,
                          const rw_error *reason);
/* Returns how long to wait before the next tick. */
rw_time rw_jobs_tick(rw_coordinator *coordinator, rw_time now);

/* worker_streams.c */

void rw_worker_streams_serve(void *context, const rw_incoming *incoming);
/* Acts on the message that has arrived, and clears it. */
void rw_worker_stream_handle(rw_worker_stream *from);
/* The same for one that was deferred; it then reads the next. */
void rw_worker_stream_resume(rw_worker_stream *from);
/* Ends the call after what was sent, or cancels it if that is not read soon. */
void rw_worker_stream_finish(rw_worker_stream *to, const rw_error *failure);
void rw_worker_stream_send(rw_worker_stream *to, rw_buffer *message);
/* Without waiting for a commit. */
void rw_worker_stream_send_now(rw_worker_stream *to, rw_buffer *message);
void rw_worker_stream_record_refusal(const rw_worker_stream *from, const rw_error *reason);
void rw_worker_streams_tick(rw_coordinator *coordinator, rw_time now);

/* fair_share.c */

void rw_fair_share_init(rw_coordinator *coordinator);
/* Puts the stream in its tenant's backlog, and returns true, if that has had more than its share.
 */
bool rw_fair_share_defer(rw_worker_stream *from);
void rw_fair_share_forget(rw_worker_stream *from);
/* For the time from `start` until now. */
void rw_fair_share_charge(const rw_coordinator *coordinator, rw_tenant *tenant, rw_time start);

/* leader.c */

rw_failover *rw_failover_create(uint64_t etcd_quota);
void rw_failover_destroy(rw_failover *failover);
/* Adds a job's end to the next batch. `failover` may be NULL; `removal` is, unless it was removed.
 */
void rw_failover_record_ending(rw_failover *failover, const rw_tenant *tenant, uint64_t instance,
                               const rw_error *removal);

/* commit_queue.c */

/* Holds `message`, or if that is NULL the end of the call. False if it need not wait. */
bool rw_commit_queue_hold(rw_worker_stream *to, rw_buffer *message, const rw_error *failure);
/* The last batch that was saved is committed. */
void rw_commit_queue_release(rw_failover *failover);
void rw_commit_queue_forget(rw_worker_stream *to);

/* standby.c */

/* Why this coordinator does not serve callers; or NULL if it does. */
const rw_error *rw_standby_reason(const rw_coordinator *coordinator);
/* Keeps the Hello for a moment in case we are elected, or returns false. */
bool rw_standby_defer(rw_worker_stream *from, const rankwire_v1_Hello *hello);
void rw_standby_forget(rw_worker_stream *from);
/* Handles the Hellos whose time is up at `now`. */
void rw_standby_serve_deferred(rw_failover *failover, rw_time now);

/* queries.c */

void rw_query_answer(rw_worker_stream *from);
void rw_query_gauges(void *context, rw_scrape *scrape);
