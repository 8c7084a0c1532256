/* What a server, a client and a coordinator in one worker share: gRPC, the settings, the
 * credentials, the threads and the worker table. */
#pragma once

#include "common/config/settings.h"
#include "common/net/fork_sockets.h"
#include "common/net/unread_sockets.h"
#include "common/telemetry/activity.h"
#include "common/telemetry/telemetry.h"
#include "common/threads/pool.h"
#include "common/tls/credentials.h"
#include "common/transport/bulk/bulk.h"
#include "common/transport/shm/poller.h"

typedef struct rw_runtime {
  rw_settings settings;
  rw_credentials *credentials;
  rw_pool *pool;
  rw_shm_poller *shm_poller;
  rw_bulk_poller *bulk_poller;
  rw_timers *timers;
  rw_timers *heartbeats; /* for those who watch others: a client, a coordinator, a launcher */
  /* For a worker's control stream alone, which must not wait for their locks. NULL in other roles.
   */
  rw_timers *control;
  rw_worker_table *workers;
  /* The generation of the worker's named group, by its ranks there. */
  rw_worker_table *group_workers;
  rw_activity *activity;
  rw_telemetry *telemetry;     /* NULL unless there are metrics or an audit log */
  _Atomic rw_time job_timeout; /* the heartbeat timeout: ours, or the job's if that is longer */
  /* For how long the job waits for a host that does not answer. At least `job_timeout`. */
  _Atomic rw_time outage_timeout;
  rw_unread_sockets unread;
  rw_timer trimming;
  rw_task discarding;
  atomic_bool discards;    /* that task is queued or running */
  rw_socket_claim scrapes; /* its port is 0 unless it is claimed */
} rw_runtime;

/* `role` is that of the certificate made from a secret. The table starts as a copy of
 * `options->workers`, or empty. Free it with rw_runtime_destroy, after all that uses it. */
RW_MUST_USE rw_status rw_runtime_create(const rw_options *options, rw_role role,
                                        rw_runtime **runtime, rw_error *error);
void rw_runtime_destroy(rw_runtime *runtime);

/* For how long a worker of a job waits for another that it cannot reach. The coordinator declares
 * a loss sooner, so after that it must still hear both, and only the path between them is broken.
 */
static inline rw_time rw_runtime_peer_timeout(const rw_runtime *runtime) {
  return runtime->outage_timeout + (3 * runtime->job_timeout);
}

/* `server` is NULL at the server's end. */
rw_bulk_options rw_runtime_bulk_options(const rw_runtime *runtime, const rw_address *server);

/* How long a message to a live process may take: an outage, and the reconnect after it. */
rw_time rw_runtime_delivery_timeout(const rw_runtime *runtime);

/* For a command: fails unless the certificate has the `needed` role, and says how to get one. */
RW_MUST_USE rw_status rw_runtime_check_role(const rw_runtime *runtime, rw_role needed,
                                            rw_error *error);

/* Starts the metrics, `port_offset` above the port of the settings, and the audit log. Only a
 * runtime that serves calls this, before it does: a command that inherits RANKWIRE_METRICS must
 * leave the port alone. rw_runtime_create does it for the coordinator role. */
RW_MUST_USE rw_status rw_runtime_start_telemetry(rw_runtime *runtime, int port_offset,
                                                 rw_error *error);
