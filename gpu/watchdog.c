/* The thread that initializes, polls, stops and frees one NCCL communicator. */
#include "gpu/watchdog.h"

#include <time.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"

static const rw_time watch_period = 100 * RW_MILLISECOND;
static const rw_time progress_period = RW_MILLISECOND;
/* NCCL may meet a dead peer's closed socket before the coordinator can say who died. */
static const rw_time loss_wait = RW_SECOND;
/* No call on a non-blocking communicator takes this long, so a holder is waiting for a kernel. */
static const rw_time holder_wait = RW_SECOND;

struct rw_watchdog {
  const rw_nccl *nccl;
  rw_device device;
  rw_pool *pool;
  rw_time heartbeat_timeout;
  ncclUniqueId id;
  int size;
  int rank;
  bool finalizing;
  ncclComm_t handle; /* used by its holder, or else by the thread */

  rw_mutex report_lock; /* held during a report */
  rw_report_fn report;
  void *report_context;

  rw_mutex lock;
  pthread_cond_t changed; /* for every change but a release */
  pthread_cond_t released;
  bool started;
  bool ready;
  bool held;
  pthread_t holder;
  rw_error failure; /* its code is RW_OK until the communicator is broken */
  bool local;
  rw_time broken_at;
  rw_time used_at;     /* when the program last took or returned the handle */
  rw_time waited_at;   /* when its last successful wait began */
  rw_error peer_close; /* unless its code is RW_OK, another member closed at `ending_at` */
  rw_time peer_closed_at;
  rw_time closed_at; /* 0 until the close */
  bool finished;
  bool abandoned; /* the thread frees it */
};

static bool is_accepted(ncclResult_t result) {
  return result == ncclSuccess || result == ncclInProgress;
}

static bool is_broken(const rw_watchdog *self) { return self->failure.code != RW_OK; }

static bool is_over(const rw_watchdog *self) { return is_broken(self) || self->closed_at != 0; }

/* Whether a close waits only for the other members, and none of our kernels can be running. */
static bool may_linger(const rw_watchdog *self) {
  RW_ASSERT_HELD(&self->lock);
  return self->size > 1 && self->waited_at >= self->used_at && !is_broken(self);
}

/* When to give up on what was under way at a close, ours or another member's. */
static rw_time deadline_after(const rw_watchdog *self, rw_time close) {
  return may_linger(self) ? close + RW_LINGER_TIME
                          : RW_MAX(close, self->used_at) + self->heartbeat_timeout;
}

static void set_failure(rw_watchdog *self, const rw_error *cause, bool local) {
  RW_ASSERT_HELD(&self->lock);
  if (!is_broken(self) || (cause->code == RW_WORKER_LOST && self->failure.code != RW_WORKER_LOST)) {
    rw_log(RW_LOG_DEBUG, "an NCCL communicator is broken: %s", cause->message);
    self->broken_at = is_broken(self) ? self->broken_at : rw_now();
    self->failure = *cause;
    self->local = local;
    pthread_cond_broadcast(&self->changed);
    pthread_cond_broadcast(&self->released);
  }
}

void rw_watchdog_break(rw_watchdog *self, const rw_error *cause, bool local) {
  rw_lock(&self->lock);
  set_failure(self, cause, local);
  rw_unlock(&self->lock);
}

void rw_watchdog_peer_closed(rw_watchdog *self, const rw_error *cause) {
  rw_lock(&self->lock);
  if (self->peer_close.code == RW_OK) {
    self->peer_close = *cause;
    self->peer_closed_at = rw_now();
  }
  rw_unlock(&self->lock);
}

void rw_watchdog_record_wait(rw_watchdog *self, rw_time start) {
  rw_lock(&self->lock);
  self->waited_at = RW_MAX(self->waited_at, start);
  rw_unlock(&self->lock);
}

static void break_for(rw_watchdog *self, ncclResult_t result) {
  rw_error cause;
  rw_nccl_fail(self->nccl, result, &cause);
  rw_time deadline = cause.code == RW_UNAVAILABLE ? rw_after(loss_wait) : 0;
  rw_lock(&self->lock);
  while (!is_over(self) && rw_cond_wait_until(&self->changed, &self->lock, deadline)) {
  }
  set_failure(self, &cause, true);
  rw_unlock(&self->lock);
}

static ncclResult_t state_of(const rw_watchdog *self) {
  ncclResult_t state = ncclSuccess;
  ncclResult_t result = self->nccl->ncclCommGetAsyncError(self->handle, &state);
  return result == ncclSuccess ? state : result;
}

bool rw_watchdog_is_in_progress(rw_watchdog *self) {
  ncclResult_t state = state_of(self);
  if (!is_accepted(state)) {
    break_for(self, state);
  }
  return state == ncclInProgress;
}

/* Returns whether there is more to wait for. */
static bool pause_for(rw_watchdog *self, rw_time period) {
  rw_lock(&self->lock);
  if (!is_over(self)) {
    rw_cond_wait_until(&self->changed, &self->lock, rw_after(period));
  }
  if (self->peer_close.code != RW_OK && rw_now() >= deadline_after(self, self->peer_closed_at)) {
    set_failure(self, &self->peer_close, false);
  }
  bool more = !is_over(self);
  rw_unlock(&self->lock);
  return more;
}

static void initialize(rw_watchdog *self) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t result =
      self->nccl->ncclCommInitRankConfig(&self->handle, self->size, self->id, self->rank, &config);
  if (!is_accepted(result)) {
    break_for(self, result);
    return;
  }
  while (rw_watchdog_is_in_progress(self) && pause_for(self, progress_period)) {
  }
  rw_lock(&self->lock);
  self->ready = !is_over(self);
  pthread_cond_broadcast(&self->changed);
  rw_unlock(&self->lock);
}

/* Acquires the handle for the watchdog's thread. Returns whether it did before `deadline`. */
static bool acquire(rw_watchdog *self, rw_time deadline) {
  rw_lock(&self->lock);
  while (self->held && rw_cond_wait_until(&self->released, &self->lock, deadline)) {
  }
  bool ours = !self->held;
  if (ours) {
    self->held = true;
    self->holder = pthread_self();
  }
  rw_unlock(&self->lock);
  return ours;
}

static void release(rw_watchdog *self, bool by_program) {
  rw_lock(&self->lock);
  RW_ASSERT(self->held);
  self->held = false;
  self->used_at = by_program ? rw_now() : self->used_at;
  pthread_cond_broadcast(&self->released);
  rw_unlock(&self->lock);
}

void rw_watchdog_release(rw_watchdog *self) { release(self, true); }

static void report(rw_watchdog *self) {
  rw_error failure;
  bool local = false;
  bool broken = rw_watchdog_is_broken(self, &failure, &local);
  rw_lock(&self->report_lock);
  if (broken && local && self->report != NULL) {
    self->report(self->report_context, &failure);
  }
  rw_unlock(&self->report_lock);
}

/* Returns the deadline for the rest. */
static rw_time await_close(rw_watchdog *self) {
  rw_lock(&self->lock);
  while (self->closed_at == 0) {
    rw_cond_wait_until(&self->changed, &self->lock, RW_NEVER);
  }
  rw_time deadline = deadline_after(self, self->closed_at);
  rw_unlock(&self->lock);
  return deadline;
}

static void sleep_for(rw_time span) {
  nanosleep(&(struct timespec){span / RW_SECOND, span % RW_SECOND}, NULL);
}

/* A revoke stops the kernels and leaves the handle valid; an abort frees it too. But NCCL 2.28 and
 * 2.29 free the job of an unfinished call in a revoke, and again at the handle's next use. */
static void stop_kernels(rw_watchdog *self) {
  bool ours = acquire(self, rw_after(holder_wait));
  if (self->ready && !self->finalizing && self->nccl->ncclCommRevoke != NULL) {
    bool idle = state_of(self) == ncclSuccess;
    if ((idle || !ours) &&
        is_accepted(self->nccl->ncclCommRevoke(self->handle, NCCL_REVOKE_DEFAULT))) {
      if (!idle) {
        return;
      }
      rw_time deadline = await_close(self);
      ours = ours || acquire(self, RW_NEVER);
      while (state_of(self) == ncclInProgress && rw_now() < deadline) {
        sleep_for(progress_period);
      }
    }
  }
  if (!ours) {
    rw_log(RW_LOG_WARNING,
           "a broken NCCL communicator cannot be stopped while its handle is held: release it "
           "before waiting for a stream");
    acquire(self, RW_NEVER);
  }
  self->nccl->ncclCommAbort(self->handle);
}

/* Returns whether the handle is freed. If not, the communicator is broken. */
static bool finalize(rw_watchdog *self) {
  acquire(self, RW_NEVER);
  rw_time deadline = await_close(self);
  ncclResult_t state = self->nccl->ncclCommFinalize(self->handle);
  while (is_accepted(state) && (state = state_of(self)) == ncclInProgress && rw_now() < deadline &&
         rw_watchdog_check(self, NULL) == RW_OK) {
    sleep_for(progress_period);
  }
  if (state == ncclSuccess) {
    self->nccl->ncclCommDestroy(self->handle);
    return true;
  }
  rw_error cause =
      rw_error_of(RW_UNAVAILABLE, "the communicator was destroyed before its work had finished");
  rw_watchdog_break(self, &cause, true);
  release(self, false);
  self->finalizing = true;
  return false;
}

static void watch(rw_watchdog *self) {
  initialize(self);
  while (pause_for(self, watch_period)) {
    if (acquire(self, 0)) {
      rw_watchdog_is_in_progress(self);
      release(self, false);
    }
  }
  if (self->ready && rw_watchdog_check(self, NULL) == RW_OK && finalize(self)) {
    return;
  }
  report(self);
  if (self->ready) {
    sleep_for(RW_STOP_DELAY);
  }
  if (self->handle != NULL) {
    stop_kernels(self);
  }
}

static void *run(void *argument) {
  rw_watchdog *self = argument;
  rw_error error;
  if (rw_device_enter(&self->device, &error) == RW_OK) {
    watch(self);
    rw_device_leave(&self->device);
  } else {
    rw_watchdog_break(self, &error, true);
  }
  rw_lock(&self->lock);
  self->finished = true;
  bool abandoned = self->abandoned;
  pthread_cond_broadcast(&self->changed);
  rw_unlock(&self->lock);
  if (abandoned) {
    free(self);
  }
  return NULL;
}

rw_watchdog *rw_watchdog_create(const rw_nccl *nccl, const rw_device *device,
                                const rw_runtime *runtime) {
  rw_watchdog *self = RW_NEW(rw_watchdog);
  self->nccl = nccl;
  self->device = *device;
  self->pool = runtime->pool;
  self->heartbeat_timeout = runtime->job_timeout;
  rw_mutex_init(&self->report_lock, RW_LOCK_WATCHDOG_REPORT);
  rw_mutex_init(&self->lock, RW_LOCK_WATCHDOG);
  rw_cond_init(&self->changed);
  rw_cond_init(&self->released);
  return self;
}

static rw_status check_and_unlock(rw_watchdog *self, rw_error *error) {
  RW_ASSERT_HELD(&self->lock);
  rw_status status = is_broken(self) ? rw_fail_with(error, &self->failure) : RW_OK;
  rw_unlock(&self->lock);
  return status;
}

rw_status rw_watchdog_check(rw_watchdog *self, rw_error *error) {
  rw_lock(&self->lock);
  return check_and_unlock(self, error);
}

bool rw_watchdog_is_broken(rw_watchdog *self, rw_error *cause, bool *local) {
  rw_lock(&self->lock);
  *local = self->local;
  return check_and_unlock(self, cause) != RW_OK;
}

rw_status rw_watchdog_start(rw_watchdog *self, const ncclUniqueId *id, int size, int rank,
                            rw_time deadline, rw_error *error) {
  pthread_t thread;
  rw_lock(&self->lock);
  self->id = *id;
  self->size = size;
  self->rank = rank;
  if (!is_broken(self) && rw_thread_start(&thread, "rw-nccl", run, self, &self->failure) == RW_OK) {
    pthread_detach(thread);
    self->started = true;
  }
  while (!self->ready && !is_broken(self) &&
         rw_pool_wait(self->pool, &self->changed, &self->lock, deadline)) {
  }
  bool ready = self->ready;
  RW_TRY(check_and_unlock(self, error));
  return ready ? RW_OK : rw_fail(error, RW_DEADLINE_EXCEEDED, "NCCL was still initializing");
}

void rw_watchdog_report_to(rw_watchdog *self, rw_report_fn report_fn, void *context) {
  rw_lock(&self->report_lock);
  self->report = report_fn;
  self->report_context = context;
  rw_unlock(&self->report_lock);
}

static bool is_holder(const rw_watchdog *self) {
  return self->held && pthread_equal(self->holder, pthread_self());
}

void rw_watchdog_close(rw_watchdog *self) {
  rw_lock(&self->lock);
  self->closed_at = self->closed_at == 0 ? rw_now() : self->closed_at;
  pthread_cond_broadcast(&self->changed);
  pthread_cond_broadcast(&self->released);
  rw_unlock(&self->lock);
}

static bool is_running(const rw_watchdog *self) { return self->started && !self->finished; }

/* Operations get the heartbeat timeout to finish, and NCCL as long again to free the handle. */
static rw_time end_of_wait(const rw_watchdog *self, rw_time start) {
  return may_linger(self) ? start + self->heartbeat_timeout
                          : RW_MAX(self->closed_at, self->broken_at) +
                                (2 * (self->heartbeat_timeout + RW_STOP_DELAY));
}

bool rw_watchdog_await_end(rw_watchdog *self) {
  rw_time start = rw_now();
  rw_lock(&self->lock);
  while (is_running(self) &&
         rw_pool_wait(self->pool, &self->changed, &self->lock, end_of_wait(self, start))) {
  }
  bool ended = !is_running(self);
  bool stuck = !ended && !may_linger(self);
  rw_unlock(&self->lock);
  if (stuck) {
    rw_log(RW_LOG_WARNING, "NCCL has not freed a communicator yet; going on without it");
  }
  return ended;
}

void rw_watchdog_destroy(rw_watchdog *self) {
  rw_watchdog_report_to(self, NULL, NULL);
  rw_lock(&self->lock);
  bool abandoned = self->abandoned = is_running(self);
  rw_unlock(&self->lock);
  if (!abandoned) {
    free(self);
  }
}

rw_status rw_watchdog_acquire(rw_watchdog *self, ncclComm_t *handle, rw_error *error) {
  rw_lock(&self->lock);
  bool again = is_holder(self);
  while (!again && self->held && !is_over(self) &&
         rw_pool_wait(self->pool, &self->released, &self->lock, RW_NEVER)) {
  }
  rw_status status = RW_OK;
  if (is_broken(self)) {
    status = rw_fail_with(error, &self->failure);
  } else if (is_over(self)) {
    status = rw_fail(error, RW_FAILED_PRECONDITION, "this worker has left the job");
  } else if (again) {
    status = rw_fail(error, RW_FAILED_PRECONDITION,
                     "this thread holds the communicator's handle already: release it first");
  } else if (self->held) {
    status = rw_fail(error, RW_CANCELLED, "interrupted while another thread held the handle");
  } else {
    self->held = true;
    self->holder = pthread_self();
    self->used_at = rw_now();
    *handle = self->handle;
  }
  rw_unlock(&self->lock);
  return status;
}

bool rw_watchdog_is_holder(rw_watchdog *self) {
  rw_lock(&self->lock);
  bool holds = is_holder(self);
  rw_unlock(&self->lock);
  return holds;
}
