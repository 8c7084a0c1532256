/* Waiting on the pool, by its own tasks and by the program's threads. */
#include "common/base/error.h"
#include "common/threads/pool_state.h"

/* How long a waiter polls for itself. In a longer wait, the cost of being woken does not matter. */
static const rw_time waiter_poll_time = 2 * RW_MILLISECOND;

enum { MAX_WAITING_TASKS = 4096 };

rw_status rw_pool_check_waiters(rw_error *error) {
  if (rw_this_thread.pool == NULL || rw_this_thread.pool->blocked_tasks < MAX_WAITING_TASKS) {
    return RW_OK;
  }
  return rw_fail(
      error, RW_RESOURCE_EXHAUSTED,
      "%d handlers and callbacks are waiting for calls of their own, so this call did not "
      "run: keep fewer calls in flight, or start those calls with a callback",
      MAX_WAITING_TASKS);
}

static void end_waiter(rw_pool *pool) {
  if (--pool->waiters == 0 && pool->stopping) {
    pthread_cond_signal(&pool->thread_ended);
  }
}

/* A task gives up its slot in its own pool, whichever pool it waits for. */
static void begin_wait(rw_pool *pool) {
  rw_pool_release_kept();
  if (rw_this_thread.task_queue != NULL) {
    rw_lock(&rw_this_thread.pool->lock);
    rw_this_thread.task_queue->running--;
    rw_this_thread.pool->blocked_tasks++;
    rw_pool_wake_threads(rw_this_thread.pool);
    rw_unlock(&rw_this_thread.pool->lock);
  }
  if (pool != rw_this_thread.pool) {
    rw_lock(&pool->lock);
    pool->waiters++;
    pool->polls[RW_SOURCE_GRPC].woke_waiter = false;
    pool->polls[RW_SOURCE_MEMORY].woke_waiter = false;
    if (is_reserved(pool)) {
      rw_pool_wake_threads(pool);
    }
    rw_unlock(&pool->lock);
  }
}

/* A task goes on at once, even past the limit: to wait for a slot while it holds the program's
 * locks could deadlock. */
static void end_wait(rw_pool *pool) {
  if (rw_this_thread.task_queue != NULL) {
    rw_lock(&rw_this_thread.pool->lock);
    rw_this_thread.task_queue->running++;
    rw_this_thread.pool->blocked_tasks--;
    rw_unlock(&rw_this_thread.pool->lock);
  }
  if (pool != rw_this_thread.pool) {
    rw_lock(&pool->lock);
    end_waiter(pool);
    rw_unlock(&pool->lock);
  }
}

void rw_pool_begin_blocking(void) { begin_wait(rw_this_thread.pool); }

void rw_pool_end_blocking(void) { end_wait(rw_this_thread.pool); }

/* When the system has no thread left to give, a waiting task must poll, or nothing would ever be
 * read again. Returns whether it did. */
static bool poll_as_last_resort(rw_pool *pool, rw_mutex *mutex, rw_time deadline) {
  rw_lock(&pool->lock);
  static _Thread_local unsigned rotation;
  poll_state *at = &pool->polls[++rotation % RW_SOURCES];
  at = is_unpolled(pool, at) ? at : next_to_poll(pool);
  bool needed = at != NULL && pool->signalled + pool->starting < threads_wanted(pool);
  if (needed) {
    rw_unlock(mutex);
    rw_pool_poll_once(pool, at, RW_MIN(deadline, rw_after(waiter_poll_time)));
  }
  rw_unlock(&pool->lock);
  if (needed) {
    rw_lock(mutex);
  }
  return needed;
}

bool rw_pool_wait(rw_pool *pool, pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline) {
  begin_wait(pool);
  if (rw_this_thread.task_queue == NULL ||
      !poll_as_last_resort(rw_this_thread.pool, mutex, deadline)) {
    rw_cond_wait_until(condition, mutex, rw_interrupt_wake_time(deadline));
  }
  end_wait(pool);
  return rw_interrupt_wait_on(mutex, deadline);
}

void rw_pool_poll_for(rw_pool *pool, rw_source_kind kind, const atomic_bool *finished,
                      rw_mutex *mutex, rw_time deadline) {
  if (rw_this_thread.pool != NULL) {
    return;
  }
  rw_lock(&pool->lock);
  poll_state *at = &pool->polls[kind];
  if (!at->reserved) {
    rw_unlock(&pool->lock);
    return;
  }
  pool->waiters++;
  rw_unlock(mutex);
  deadline = RW_MIN(deadline, rw_after(waiter_poll_time));
  do {
    rw_pool_poll_once(pool, at, deadline);
  } while (!*finished && !pool->stopping && rw_now() < deadline);
  if (!*finished || !rw_pool_reserve_for_waiter(pool, at)) {
    rw_pool_wake_threads(pool);
  }
  end_waiter(pool);
  rw_unlock(&pool->lock);
  rw_lock(mutex);
}

void rw_pool_waking_waiter(rw_pool *pool) {
  if (rw_this_thread.pool == pool && rw_this_thread.poll_state != NULL) {
    rw_lock(&pool->lock);
    rw_this_thread.poll_state->woke_waiter = pool->waiters == 1;
    rw_unlock(&pool->lock);
  }
}

bool rw_pool_defer(rw_pool *pool, rw_task *task, bool burst) {
  bool in_task = rw_this_thread.pool == pool && rw_this_thread.task_queue != NULL;
  if (!in_task && !burst) {
    return false;
  }
  rw_lock(&pool->lock);
  const poll_state *at = &pool->polls[RW_SOURCE_GRPC];
  bool defer = in_task ? !at->polling && tasks_waiting(pool) > 0 : at->reserved;
  if (defer) {
    STAILQ_INSERT_TAIL(&pool->deferred, task, next);
  }
  rw_unlock(&pool->lock);
  return defer;
}

void rw_pool_sleep(rw_pool *pool, rw_time deadline) {
  rw_mutex lock = RW_MUTEX(RW_LOCK_POOL_SLEEP);
  pthread_cond_t never;
  rw_cond_init(&never);
  rw_lock(&lock);
  while (rw_pool_wait(pool, &never, &lock, deadline)) {
  }
  rw_unlock(&lock);
}
