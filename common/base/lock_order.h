/* The lock order, and the assertions about locks that builds with RW_CHECKS make. A thread may take
 * a lock only if it is listed below all those that it holds. */
#pragma once

#include "common/base/assert.h"

typedef enum rw_lock_rank {
  RW_LOCK_UNINITIALIZED,
  /* Held around calls into the parts below. */
  RW_LOCK_POOL_SLEEP,
  RW_LOCK_STATUS_QUERY,
  RW_LOCK_TERM,
  RW_LOCK_LAUNCHER_LINKS,
  RW_LOCK_METRIC_SOURCES,
  RW_LOCK_SERVICE,
  RW_LOCK_LEASE_RENEWAL,
  RW_LOCK_WATCHDOG_REPORT,
  RW_LOCK_RING_COUNTS,
  RW_LOCK_RING_ROOT,
  /* The main lock of each part. */
  RW_LOCK_COORDINATOR,
  RW_LOCK_CONTROL,
  RW_LOCK_SNAPSHOTS,
  RW_LOCK_CLIENT,
  RW_LOCK_SERVER,
  RW_LOCK_MONITOR,
  /* Their helpers. */
  RW_LOCK_INSPECTOR,
  RW_LOCK_STACK_READER,
  RW_LOCK_LISTENER,
  RW_LOCK_HANDSHAKE_LIMIT,
  RW_LOCK_CONNECTION_LIMITS,
  RW_LOCK_CALL_EXPIRY,
  RW_LOCK_STANDARD_SERVICES,
  RW_LOCK_CERT_RENEWAL,
  RW_LOCK_PORT_PROBER,
  RW_LOCK_UNREAD_SOCKETS,
  RW_LOCK_ENDPOINTS,
  RW_LOCK_HEARTBEAT_REPORT,
  RW_LOCK_MAILBOX,
  RW_LOCK_GRPC_LIFETIME,
  RW_LOCK_BULK,
  RW_LOCK_SESSION,
  RW_LOCK_FORK_SOCKETS,
  /* The worker table, and the observers that it calls. */
  RW_LOCK_WORKER_TABLE,
  RW_LOCK_COMMS,
  RW_LOCK_WATCHDOG,
  RW_LOCK_WATCHERS,
  RW_LOCK_ACTIVITY,
  /* What "safe under any lock" functions take, which includes the release of a buffer. */
  RW_LOCK_STREAM,
  RW_LOCK_SHM_POLLER,
  RW_LOCK_SEGMENTS,
  RW_LOCK_REGIONS,
  RW_LOCK_STAGING,
  RW_LOCK_CUDA_DRIVER,
  RW_LOCK_NCCL_LIBRARY,
  RW_LOCK_TRUST,
  RW_LOCK_CERTIFICATE_PROVIDER,
  RW_LOCK_PEER_CERTIFICATES,
  RW_LOCK_TRACE,
  RW_LOCK_METRICS,
  RW_LOCK_AUDIT,
  RW_LOCK_POOL,
  RW_LOCK_TIMERS,
  RW_LOCK_RANKS
} rw_lock_rank;

#define RW_ASSERT_HELD(mutex) RW_ASSERT(rw_held_locks[(mutex)->rank] == (mutex))
/* Before the program's code runs. */
#define RW_ASSERT_NO_LOCKS() RW_ASSERT(rw_innermost_lock() == RW_LOCK_UNINITIALIZED)
#define RW_RECORD_HELD(rank, mutex) (RW_CHECKS ? (void)(rw_held_locks[rank] = (mutex)) : (void)0)

/* The mutexes that this thread holds, by rank. */
extern _Thread_local const struct rw_mutex *rw_held_locks[RW_LOCK_RANKS];

rw_lock_rank rw_innermost_lock(void);
