/* The life of one ncclComm_t, on a thread of its own.
 *
 * NCCL lets one thread at a time use a communicator, so a thread must acquire the handle. Its
 * initialization, abort and destruction can block, and the abort of one communicator can wait for
 * the kernels of another. So each has a thread, and nobody else waits without a limit. */
#pragma once

#include "common/runtime/runtime.h"
#include "gpu/driver.h"
#include "gpu/nccl_library.h"

/* Kernels are stopped no sooner than this after a break. Every lease relies on it: see
 * result_lease.h. */
#define RW_STOP_DELAY (500 * RW_MILLISECOND)
/* How long a communicator that one member has closed stays usable by slower ones. */
#define RW_LINGER_TIME (600 * RW_SECOND)

typedef struct rw_watchdog rw_watchdog;

/* Is called, on the watchdog's thread, with a failure that the other members cannot know of. */
typedef void (*rw_report_fn)(void *context, const rw_error *failure);

/* Free it with rw_watchdog_destroy. The thread does not use `runtime`, and may outlive it. */
rw_watchdog *rw_watchdog_create(const rw_nccl *nccl, const rw_device *device,
                                const rw_runtime *runtime);

/* Has the handle finalized and freed. Operations that nobody has waited for get the heartbeat
 * timeout to finish. Without any, NCCL may wait RW_LINGER_TIME for slower members. */
void rw_watchdog_close(rw_watchdog *self);
/* After the close: waits for the end, but for slower members only for the heartbeat timeout.
 * Returns whether the thread has ended. */
bool rw_watchdog_await_end(rw_watchdog *self);
/* After the close. If its thread is still blocked in NCCL, that thread frees it later. */
void rw_watchdog_destroy(rw_watchdog *self);

/* Initializes the handle and waits. RW_DEADLINE_EXCEEDED leaves it initializing. */
RW_MUST_USE rw_status rw_watchdog_start(rw_watchdog *self, const ncclUniqueId *id, int size,
                                        int rank, rw_time deadline, rw_error *error);
void rw_watchdog_report_to(rw_watchdog *self, rw_report_fn report, void *context);

/* Has the kernels stopped. The first cause is kept, unless a later one is a loss. Safe under any
 * lock. */
void rw_watchdog_break(rw_watchdog *self, const rw_error *cause, bool local);

/* A member has closed its communicator. What it took part in before may still be started here, but
 * an operation that is not waited for within the heartbeat timeout is taken to lack that member,
 * and breaks the communicator with `cause`. Safe under any lock. */
void rw_watchdog_peer_closed(rw_watchdog *self, const rw_error *cause);
/* A wait that began at `start` has succeeded. */
void rw_watchdog_record_wait(rw_watchdog *self, rw_time start);

RW_MUST_USE rw_status rw_watchdog_check(rw_watchdog *self, rw_error *error);
/* If it is, also gives what rw_watchdog_break was given. */
bool rw_watchdog_is_broken(rw_watchdog *self, rw_error *cause, bool *local);

RW_MUST_USE rw_status rw_watchdog_acquire(rw_watchdog *self, ncclComm_t *handle, rw_error *error);
bool rw_watchdog_is_holder(rw_watchdog *self);
/* For the holder: whether NCCL is still at work on its last call. */
bool rw_watchdog_is_in_progress(rw_watchdog *self);
void rw_watchdog_release(rw_watchdog *self);
