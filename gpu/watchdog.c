#include "gpu/watchdog.h"

#include <time.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"

static const rw_time watch_period = 100 * RW_MILLISECOND;
static const rw_time progress_period = RW_MILLISECOND;
/* NCCL may meet a dead peer's closed socket before the coordinator can say who died. */
static const rw_time outcome_wait = RW_SECOND;
/* No call on a non-blocking communicator takes this long, so a borrower is waiting for a kernel. */
static const rw_time borrower_wait = RW_SECOND;

struct rw_watchdog {
  const rw_nccl *nccl;
  rw_device device;
  rw_pool *pool;
  rw_time patience;
  ncclUniqueId id;
  int size;
  int rank;
  bool finalizing;
  ncclComm_t handle; /* the borrower's, or else the thread's */

  rw_mutex report_lock; /* held during a report */
  rw_report_fn report;
  void *report_context;

  rw_mutex lock;
  pthread_cond_t changed; /* for all but the guard */
  pthread_cond_t returned;
  bool started;
  bool ready;
  bool lent;
  pthread_t borrower;
  rw_error failure; /* its code is RW_OK until the communicator is broken */
  bool local;
  rw_time broken_at;
  rw_time used_at;   /* when the program last took or returned the handle */
  rw_time waited_at; /* when its last successful wait began */
  rw_error ending;   /* unless its code is RW_OK, another member closed at `ending_at` */
  rw_time ending_at;
  rw_time closed_at; /* 0 until the close */
  bool finished;
  bool abandoned; /* the thread frees it */
};

static bool is_accepted(ncclResult_t result) {
  return result == ncclSuccess || result == ncclInProgress;
}

static bool is_broken(const rw_watchdog *dog) { return dog->failure.code != RW_OK; }

static bool is_over(const rw_watchdog *dog) { return is_broken(dog) || dog->closed_at != 0; }

/* Whether a close waits only for the other members, and none of our kernels can be running. */
static bool may_linger(const rw_watchdog *dog) {
  return dog->size > 1 && dog->waited_at >= dog->used_at && !is_broken(dog);
}

/* When to give up on what was under way at a close, ours or another member's. */
static rw_time deadline_after(const rw_watchdog *dog, rw_time close) {
  return may_linger(dog) ? close + RW_LINGER_TIME : RW_MAX(close, dog->used_at) + dog->patience;
}

static void set_failure(rw_watchdog *dog, const rw_error *cause, bool local) {
  if (!is_broken(dog) || (cause->code == RW_WORKER_LOST && dog->failure.code != RW_WORKER_LOST)) {
    dog->broken_at = is_broken(dog) ? dog->broken_at : rw_now();
    dog->failure = *cause;
    dog->local = local;
    pthread_cond_broadcast(&dog->changed);
    pthread_cond_broadcast(&dog->returned);
  }
}

void rw_watchdog_break(rw_watchdog *dog, const rw_error *cause, bool local) {
  rw_lock(&dog->lock);
  set_failure(dog, cause, local);
  rw_unlock(&dog->lock);
}

void rw_watchdog_wind_down(rw_watchdog *dog, const rw_error *cause) {
  rw_lock(&dog->lock);
  if (dog->ending.code == RW_OK) {
    dog->ending = *cause;
    dog->ending_at = rw_now();
  }
  rw_unlock(&dog->lock);
}

void rw_watchdog_note_wait(rw_watchdog *dog, rw_time start) {
  rw_lock(&dog->lock);
  dog->waited_at = RW_MAX(dog->waited_at, start);
  rw_unlock(&dog->lock);
}

static void break_for(rw_watchdog *dog, ncclResult_t result) {
  rw_error cause;
  rw_nccl_fail(dog->nccl, result, &cause);
  rw_time deadline = cause.code == RW_UNAVAILABLE ? rw_after(outcome_wait) : 0;
  rw_lock(&dog->lock);
  while (!is_over(dog) && rw_cond_wait_until(&dog->changed, &dog->lock, deadline)) {
  }
  set_failure(dog, &cause, true);
  rw_unlock(&dog->lock);
}

static ncclResult_t state_of(const rw_watchdog *dog) {
  ncclResult_t state = ncclSuccess;
  ncclResult_t result = dog->nccl->ncclCommGetAsyncError(dog->handle, &state);
  return result == ncclSuccess ? state : result;
}

bool rw_watchdog_is_in_progress(rw_watchdog *dog) {
  ncclResult_t state = state_of(dog);
  if (!is_accepted(state)) {
    break_for(dog, state);
  }
  return state == ncclInProgress;
}

/* Returns whether there is more to wait for. */
static bool pause_for(rw_watchdog *dog, rw_time period) {
  rw_lock(&dog->lock);
  if (!is_over(dog)) {
    rw_cond_wait_until(&dog->changed, &dog->lock, rw_after(period));
  }
  if (dog->ending.code != RW_OK && rw_now() >= deadline_after(dog, dog->ending_at)) {
    set_failure(dog, &dog->ending, false);
  }
  bool more = !is_over(dog);
  rw_unlock(&dog->lock);
  return more;
}

static void initialize(rw_watchdog *dog) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t result =
      dog->nccl->ncclCommInitRankConfig(&dog->handle, dog->size, dog->id, dog->rank, &config);
  if (!is_accepted(result)) {
    break_for(dog, result);
    return;
  }
  while (rw_watchdog_is_in_progress(dog) && pause_for(dog, progress_period)) {
  }
  rw_lock(&dog->lock);
  dog->ready = !is_over(dog);
  pthread_cond_broadcast(&dog->changed);
  rw_unlock(&dog->lock);
}

/* The thread's own turn at the handle. Returns whether it came before `deadline`. */
static bool borrow(rw_watchdog *dog, rw_time deadline) {
  rw_lock(&dog->lock);
  while (dog->lent && rw_cond_wait_until(&dog->returned, &dog->lock, deadline)) {
  }
  bool ours = !dog->lent;
  if (ours) {
    dog->lent = true;
    dog->borrower = pthread_self();
  }
  rw_unlock(&dog->lock);
  return ours;
}

static void end_loan(rw_watchdog *dog, bool by_program) {
  rw_lock(&dog->lock);
  dog->lent = false;
  dog->used_at = by_program ? rw_now() : dog->used_at;
  pthread_cond_broadcast(&dog->returned);
  rw_unlock(&dog->lock);
}

void rw_watchdog_take_back(rw_watchdog *dog) { end_loan(dog, true); }

static void report(rw_watchdog *dog) {
  rw_lock(&dog->lock);
  rw_error failure = dog->failure;
  bool local = dog->local;
  rw_unlock(&dog->lock);
  rw_lock(&dog->report_lock);
  if (local && dog->report != NULL) {
    dog->report(dog->report_context, &failure);
  }
  rw_unlock(&dog->report_lock);
}

/* Returns the deadline for the rest. */
static rw_time await_close(rw_watchdog *dog) {
  rw_lock(&dog->lock);
  while (dog->closed_at == 0) {
    rw_cond_wait_until(&dog->changed, &dog->lock, RW_NEVER);
  }
  rw_time deadline = deadline_after(dog, dog->closed_at);
  rw_unlock(&dog->lock);
  return deadline;
}

static void sleep_for(rw_time span) {
  nanosleep(&(struct timespec){span / RW_SECOND, span % RW_SECOND}, NULL);
}

/* A revoke stops the kernels and leaves the handle valid; an abort frees it too. But NCCL 2.28 and
 * 2.29 free the job of an unfinished call in a revoke, and again at the handle's next use. */
static void stop_kernels(rw_watchdog *dog) {
  bool ours = borrow(dog, rw_after(borrower_wait));
  if (dog->ready && !dog->finalizing && dog->nccl->ncclCommRevoke != NULL) {
    bool idle = state_of(dog) == ncclSuccess;
    if ((idle || !ours) &&
        is_accepted(dog->nccl->ncclCommRevoke(dog->handle, NCCL_REVOKE_DEFAULT))) {
      if (!idle) {
        return;
      }
      rw_time deadline = await_close(dog);
      ours = ours || borrow(dog, RW_NEVER);
      while (state_of(dog) == ncclInProgress && rw_now() < deadline) {
        sleep_for(progress_period);
      }
    }
  }
  if (!ours) {
    rw_log(RW_LOG_WARNING,
           "a broken NCCL communicator cannot be stopped while its handle is held: release it "
           "before waiting for a stream");
    borrow(dog, RW_NEVER);
  }
  dog->nccl->ncclCommAbort(dog->handle);
}

/* Returns whether the handle is freed. If not, the communicator is broken. */
static bool finalize(rw_watchdog *dog) {
  borrow(dog, RW_NEVER);
  rw_time deadline = await_close(dog);
  ncclResult_t state = dog->nccl->ncclCommFinalize(dog->handle);
  while (is_accepted(state) && (state = state_of(dog)) == ncclInProgress && rw_now() < deadline &&
         rw_watchdog_check(dog, NULL) == RW_OK) {
    sleep_for(progress_period);
  }
  if (state == ncclSuccess) {
    dog->nccl->ncclCommDestroy(dog->handle);
    return true;
  }
  rw_error cause;
  rw_fail(&cause, RW_UNAVAILABLE, "the communicator was destroyed before its work had finished");
  rw_watchdog_break(dog, &cause, true);
  end_loan(dog, false);
  dog->finalizing = true;
  return false;
}

static void live(rw_watchdog *dog) {
  initialize(dog);
  while (pause_for(dog, watch_period)) {
    if (borrow(dog, 0)) {
      rw_watchdog_is_in_progress(dog);
      end_loan(dog, false);
    }
  }
  if (dog->ready && rw_watchdog_check(dog, NULL) == RW_OK && finalize(dog)) {
    return;
  }
  report(dog);
  if (dog->ready) {
    sleep_for(RW_STOP_DELAY);
  }
  if (dog->handle != NULL) {
    stop_kernels(dog);
  }
}

static void *run(void *argument) {
  rw_watchdog *dog = argument;
  rw_error error;
  if (rw_device_enter(&dog->device, &error) == RW_OK) {
    live(dog);
    rw_device_leave(&dog->device);
  } else {
    rw_watchdog_break(dog, &error, true);
  }
  rw_lock(&dog->lock);
  dog->finished = true;
  bool abandoned = dog->abandoned;
  pthread_cond_broadcast(&dog->changed);
  rw_unlock(&dog->lock);
  if (abandoned) {
    free(dog);
  }
  return NULL;
}

rw_watchdog *rw_watchdog_create(const rw_nccl *nccl, const rw_device *device,
                                const rw_runtime *runtime) {
  rw_watchdog *dog = RW_NEW(rw_watchdog);
  dog->nccl = nccl;
  dog->device = *device;
  dog->pool = runtime->pool;
  dog->patience = runtime->patience;
  rw_mutex_init(&dog->report_lock, RW_LOCK_WATCHDOG_REPORT);
  rw_mutex_init(&dog->lock, RW_LOCK_WATCHDOG);
  pthread_cond_init(&dog->changed, NULL);
  pthread_cond_init(&dog->returned, NULL);
  return dog;
}

static rw_status check_and_unlock(rw_watchdog *dog, rw_error *error) {
  rw_status status = is_broken(dog) ? rw_fail_with(error, &dog->failure) : RW_OK;
  rw_unlock(&dog->lock);
  return status;
}

rw_status rw_watchdog_check(rw_watchdog *dog, rw_error *error) {
  rw_lock(&dog->lock);
  return check_and_unlock(dog, error);
}

bool rw_watchdog_is_broken(rw_watchdog *dog, rw_error *cause, bool *local) {
  rw_lock(&dog->lock);
  *local = dog->local;
  return check_and_unlock(dog, cause) != RW_OK;
}

rw_status rw_watchdog_start(rw_watchdog *dog, const ncclUniqueId *id, int size, int rank,
                            rw_time deadline, rw_error *error) {
  pthread_t thread;
  rw_lock(&dog->lock);
  dog->id = *id;
  dog->size = size;
  dog->rank = rank;
  if (!is_broken(dog) && rw_thread_start(&thread, "rw-nccl", run, dog, &dog->failure) == RW_OK) {
    pthread_detach(thread);
    dog->started = true;
  }
  while (!dog->ready && !is_broken(dog) &&
         rw_pool_wait(dog->pool, &dog->changed, &dog->lock, deadline)) {
  }
  bool ready = dog->ready;
  RW_TRY(check_and_unlock(dog, error));
  return ready ? RW_OK : rw_fail(error, RW_DEADLINE_EXCEEDED, "NCCL was still initializing");
}

void rw_watchdog_report_to(rw_watchdog *dog, rw_report_fn report_fn, void *context) {
  rw_lock(&dog->report_lock);
  dog->report = report_fn;
  dog->report_context = context;
  rw_unlock(&dog->report_lock);
}

static bool is_borrower(const rw_watchdog *dog) {
  return dog->lent && pthread_equal(dog->borrower, pthread_self());
}

void rw_watchdog_close(rw_watchdog *dog) {
  rw_lock(&dog->lock);
  dog->closed_at = dog->closed_at == 0 ? rw_now() : dog->closed_at;
  pthread_cond_broadcast(&dog->changed);
  pthread_cond_broadcast(&dog->returned);
  rw_unlock(&dog->lock);
}

static bool is_running(const rw_watchdog *dog) { return dog->started && !dog->finished; }

/* Operations get the heartbeat timeout to finish, and NCCL as long again to free the handle. */
static rw_time end_of_wait(const rw_watchdog *dog, rw_time start) {
  return may_linger(dog)
             ? start + dog->patience
             : RW_MAX(dog->closed_at, dog->broken_at) + (2 * (dog->patience + RW_STOP_DELAY));
}

bool rw_watchdog_await_end(rw_watchdog *dog) {
  rw_time start = rw_now();
  rw_lock(&dog->lock);
  while (is_running(dog) &&
         rw_pool_wait(dog->pool, &dog->changed, &dog->lock, end_of_wait(dog, start))) {
  }
  bool ended = !is_running(dog);
  bool stuck = !ended && !may_linger(dog);
  rw_unlock(&dog->lock);
  if (stuck) {
    rw_log(RW_LOG_WARNING, "NCCL has not freed a communicator yet; going on without it");
  }
  return ended;
}

void rw_watchdog_destroy(rw_watchdog *dog) {
  rw_watchdog_report_to(dog, NULL, NULL);
  rw_lock(&dog->lock);
  bool abandoned = dog->abandoned = is_running(dog);
  rw_unlock(&dog->lock);
  if (!abandoned) {
    free(dog);
  }
}

rw_status rw_watchdog_lend(rw_watchdog *dog, ncclComm_t *handle, rw_error *error) {
  rw_lock(&dog->lock);
  bool again = is_borrower(dog);
  while (!again && dog->lent && !is_over(dog) &&
         rw_pool_wait(dog->pool, &dog->returned, &dog->lock, RW_NEVER)) {
  }
  rw_status status = RW_OK;
  if (is_broken(dog)) {
    status = rw_fail_with(error, &dog->failure);
  } else if (is_over(dog)) {
    status = rw_fail(error, RW_FAILED_PRECONDITION, "this worker has left the job");
  } else if (again) {
    status = rw_fail(error, RW_FAILED_PRECONDITION,
                     "this thread holds the communicator's handle already: release it first");
  } else if (dog->lent) {
    status = rw_fail(error, RW_CANCELLED, "interrupted while another thread held the handle");
  } else {
    dog->lent = true;
    dog->borrower = pthread_self();
    dog->used_at = rw_now();
    *handle = dog->handle;
  }
  rw_unlock(&dog->lock);
  return status;
}

rw_status rw_watchdog_check_borrower(rw_watchdog *dog, rw_error *error) {
  rw_lock(&dog->lock);
  bool holds = is_borrower(dog);
  rw_unlock(&dog->lock);
  return holds ? RW_OK
               : rw_fail(error, RW_FAILED_PRECONDITION,
                         "this thread does not hold the communicator's handle: acquire it first");
}
