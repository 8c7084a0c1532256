/* The pool's threads: polling, running tasks, and the watchdog that wakes more of them. */
#include "common/threads/pool.h"

#include <grpc/support/time.h>

#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/threads/pool_state.h"

/* The watchdog's period: it wakes more threads when work has waited through a whole one. */
static const rw_time watch_period = 500 * RW_MICROSECOND;
/* A task that takes longer than this is worth waking a thread for. */
static const rw_time slow_task = 200 * RW_MICROSECOND;
static const rw_time idle_lifetime = 2 * RW_SECOND;

enum {
  /* After a slow task, other threads are woken at once for this many quick ones. */
  EAGER_TASKS = 4,
  /* The watchdog stays on for this many idle periods, since turning it on wakes a thread. */
  WATCH_LINGER = 4,
  /* Tasks that share a lock through rw_pool_keep gain nothing from more threads. While they are
   * quick, a source may wait for this many periods. */
  BATCH_PERIODS = 8,
  /* How many chances to reserve a source for a waiter are skipped, after other work was delayed. */
  RESERVE_BACKOFF = 8,
};

_Thread_local rw_thread_role rw_this_thread;

static void *run_thread(void *argument);

static rw_status start_thread(rw_pool *pool, rw_error *error) {
  pthread_t thread;
  RW_TRY(rw_thread_start(&thread, "rw-pool", run_thread, pool, error));
  pool->threads++;
  pool->starting++;
  return RW_OK;
}

static void arm_watchdog(rw_pool *pool) {
  RW_ASSERT_HELD(&pool->lock);
  if (pool->watch_left == 0 && !pool->drained) {
    pool->serviced = false;
    pool->polls[RW_SOURCE_GRPC].serviced = false;
    pool->polls[RW_SOURCE_MEMORY].serviced = false;
    rw_timer_start(pool->timers, &pool->watchdog, rw_after(watch_period));
  }
  pool->watch_left = WATCH_LINGER;
}

/* Finds a thread for each task that could run, and one to poll each source. */
void rw_pool_wake_threads(rw_pool *pool) {
  RW_ASSERT_HELD(&pool->lock);
  pool->polls[RW_SOURCE_GRPC].reserved = false;
  pool->polls[RW_SOURCE_MEMORY].reserved = false;
  for (size_t wanted = threads_wanted(pool); pool->signalled + pool->starting < wanted;) {
    rw_error error;
    if (pool->idle > 0) {
      pool->idle--;
      pool->signalled++;
      pthread_cond_signal(&pool->work);
    } else if (start_thread(pool, &error) != RW_OK) {
      rw_log(pool->warned ? RW_LOG_DEBUG : RW_LOG_WARNING, "handlers must wait: %s", error.message);
      pool->warned = true;
      arm_watchdog(pool);
      return;
    }
  }
}

static void watch(rw_timer *timer) {
  rw_pool *pool = RW_CONTAINER(timer, rw_pool, watchdog);
  rw_lock(&pool->lock);
  bool starved = tasks_waiting(pool) > 0 && !pool->serviced;
  pool->serviced = tasks_waiting(pool) == 0;
  for (poll_state *at = pool->polls; at < pool->polls + RW_SOURCES; at++) {
    starved |= is_unpolled(pool, at) && !at->serviced;
    at->serviced = !is_unpolled(pool, at);
  }
  pool->batch_periods = starved && pool->batching ? pool->batch_periods + 1 : 0;
  if (starved && (!pool->batching || pool->batch_periods > BATCH_PERIODS)) {
    pool->reserve_backoff = is_reserved(pool) ? RESERVE_BACKOFF : pool->reserve_backoff;
    rw_pool_wake_threads(pool);
  }
  pool->batching = false;
  pool->watch_left = threads_wanted(pool) > 0 ? WATCH_LINGER : pool->watch_left - 1;
  if (pool->watch_left > 0 && !pool->drained) {
    rw_timer_start(pool->timers, timer, rw_after(watch_period));
  }
  rw_unlock(&pool->lock);
}

/* The processes and threads that a task starts inherit its signal mask, so a task has the
 * program's. A busy thread keeps that between tasks, which saves two system calls for each. */
static void take_program_mask(const rw_pool *pool) {
  if (!rw_this_thread.has_program_mask) {
    rw_signals_restore(&pool->program_mask);
    rw_this_thread.has_program_mask = true;
  }
}

static void block_signals_before_sleep(void) {
  if (rw_this_thread.has_program_mask && rw_this_thread.task_queue == NULL) {
    rw_signals_block();
    rw_this_thread.has_program_mask = false;
  }
}

static bool run_one_task(rw_pool *pool) {
  RW_ASSERT_HELD(&pool->lock);
  task_queue *from = pool->task_queues;
  while (runnable(pool, from) == 0) {
    if (++from == pool->task_queues + RW_TASK_KINDS) {
      return false;
    }
  }
  rw_task *task = STAILQ_FIRST(&from->tasks);
  STAILQ_REMOVE_HEAD(&from->tasks, next);
  from->queued--;
  from->running++;
  pool->reserve_backoff = RESERVE_BACKOFF;
  if (pool->eager > 0) {
    rw_pool_wake_threads(pool);
  } else if (threads_wanted(pool) > 0) {
    arm_watchdog(pool);
  }
  rw_unlock(&pool->lock);

  take_program_mask(pool);
  rw_this_thread.task_queue = from;
  rw_time start = rw_now();
  RW_ASSERT_NO_LOCKS();
  task->run(task);
  RW_ASSERT_NO_LOCKS();
  bool slow = rw_now() - start > slow_task;
  rw_this_thread.task_queue = NULL;

  rw_lock(&pool->lock);
  from->running--;
  pool->eager = slow ? EAGER_TASKS : RW_MAX(pool->eager - 1, 0);
  pool->batching |= rw_this_thread.kept != NULL && !slow;
  return true;
}

void rw_pool_release_kept(void) {
  void (*release)(void) = rw_this_thread.kept;
  rw_this_thread.kept = NULL;
  if (release != NULL) {
    release();
  }
}

static bool poll_queue(rw_source *source, rw_time deadline) {
  rw_pool *pool = RW_CONTAINER(source, rw_pool, grpc);
  gpr_timespec limit = gpr_inf_future(GPR_CLOCK_MONOTONIC);
  if (deadline != RW_NEVER) {
    limit = deadline == 0 ? gpr_inf_past(GPR_CLOCK_MONOTONIC)
                          : gpr_time_from_nanos(RW_MAX(deadline - rw_now(), 0), GPR_TIMESPAN);
  }
  grpc_event event = grpc_completion_queue_next(pool->queue, limit, NULL);
  if (event.type == GRPC_OP_COMPLETE) {
    rw_operation *operation = event.tag;
    operation->done(operation, event.success != 0);
  } else if (event.type == GRPC_QUEUE_SHUTDOWN) {
    rw_lock(&pool->lock);
    pool->drained = true;
    pthread_cond_broadcast(&pool->work);
    rw_source *other = pool->polls[RW_SOURCE_MEMORY].source;
    if (other != NULL) {
      other->wake(other);
    }
    rw_unlock(&pool->lock);
  }
  return event.type != GRPC_QUEUE_TIMEOUT;
}

/* Does one thing as a source's polling thread: what was deferred, or else the next events. */
void rw_pool_poll_once(rw_pool *pool, poll_state *at, rw_time deadline) {
  RW_ASSERT(!at->polling);
  *at = (poll_state){at->source, .polling = true, .serviced = true, .spinner = at->spinner};
  pool->serviced |= tasks_waiting(pool) == 0;
  rw_task *deferred = at->source == &pool->grpc ? STAILQ_FIRST(&pool->deferred) : NULL;
  if (deferred != NULL) {
    STAILQ_REMOVE_HEAD(&pool->deferred, next);
  }
  rw_unlock(&pool->lock);
  rw_pool_release_kept();
  rw_this_thread.poll_state = at;
  if (deferred != NULL) {
    deferred->run(deferred);
  } else if (!rw_spin(&at->spinner, at->source)) {
    block_signals_before_sleep();
    at->source->poll(at->source, deadline);
  }
  rw_this_thread.poll_state = NULL;
  rw_lock(&pool->lock);
  at->polling = false;
}

/* A waiter that makes one blocking call after another is best served by polling for itself. So the
 * source is kept free for it, unless anybody else would have to wait for the watchdog. */
bool rw_pool_reserve_for_waiter(rw_pool *pool, poll_state *at) {
  RW_ASSERT_HELD(&pool->lock);
  if (pool->waiters > 1 || threads_wanted(pool) != 1 || at->polling || pool->stopping) {
    return false;
  }
  if (pool->reserve_backoff > 0) {
    pool->reserve_backoff--;
    return false;
  }
  at->reserved = true;
  arm_watchdog(pool);
  return true;
}

/* Returns whether the thread is still needed. Threads are alike, so any that wakes may consume a
 * signal. */
static bool sleep_while_idle(rw_pool *pool) {
  block_signals_before_sleep();
  pool->idle++;
  rw_time deadline = rw_after(idle_lifetime);
  bool in_time = true;
  do {
    in_time = rw_cond_wait_until(&pool->work, &pool->lock, deadline);
  } while (in_time && pool->signalled == 0 && !pool->drained);
  if (pool->signalled > 0) {
    pool->signalled--;
    return true;
  }
  pool->idle--;
  return false;
}

static void *run_thread(void *argument) {
  rw_pool *pool = argument;
  rw_this_thread.pool = pool;
  rw_lock(&pool->lock);
  pool->starting--;
  for (bool needed = true; needed;) {
    if (run_one_task(pool)) {
      continue;
    }
    poll_state *at = next_to_poll(pool);
    if (at != NULL) {
      rw_pool_poll_once(pool, at, RW_NEVER);
      if (at->woke_waiter) {
        rw_pool_reserve_for_waiter(pool, at);
      }
    } else if (rw_this_thread.kept != NULL) {
      rw_unlock(&pool->lock);
      rw_pool_release_kept();
      rw_lock(&pool->lock);
    } else {
      needed = !pool->drained && sleep_while_idle(pool);
    }
  }
  pthread_t earlier = pool->last_ended;
  bool join = pool->any_ended;
  pool->last_ended = pthread_self();
  pool->any_ended = true;
  pool->threads--;
  pthread_cond_signal(&pool->thread_ended);
  rw_unlock(&pool->lock);
  if (rw_this_thread.at_end != NULL) {
    rw_this_thread.at_end();
  }
  if (join) {
    pthread_join(earlier, NULL);
  }
  return NULL;
}

rw_status rw_pool_create(int slots, rw_timers *timers, rw_pool **pool, rw_error *error) {
  rw_pool *created = RW_NEW(rw_pool);
  created->queue = grpc_completion_queue_create_for_next(NULL);
  created->grpc.poll = poll_queue;
  created->polls[RW_SOURCE_GRPC].source = &created->grpc;
  created->timers = timers;
  created->slots = (size_t)slots;
  created->watchdog.fire = watch;
  pthread_sigmask(SIG_SETMASK, NULL, &created->program_mask);
  rw_mutex_init(&created->lock, RW_LOCK_POOL);
  rw_cond_init(&created->work);
  rw_cond_init(&created->thread_ended);
  for (size_t kind = 0; kind < RW_TASK_KINDS; kind++) {
    STAILQ_INIT(&created->task_queues[kind].tasks);
  }
  STAILQ_INIT(&created->deferred);
  rw_lock(&created->lock);
  rw_status status = start_thread(created, error);
  rw_unlock(&created->lock);
  if (status != RW_OK) {
    rw_pool_destroy(created);
    return status;
  }
  *pool = created;
  return RW_OK;
}

void rw_pool_destroy(rw_pool *pool) {
  if (pool == NULL) {
    return;
  }
  grpc_completion_queue_shutdown(pool->queue);
  rw_lock(&pool->lock);
  pool->stopping = true;
  rw_pool_wake_threads(pool);
  while (pool->threads + pool->waiters > 0) {
    rw_cond_wait_until(&pool->thread_ended, &pool->lock, RW_NEVER);
  }
  rw_unlock(&pool->lock);
  if (pool->any_ended) {
    pthread_join(pool->last_ended, NULL);
  }
  rw_timer_finish(pool->timers, &pool->watchdog);
  grpc_completion_queue_destroy(pool->queue);
  free(pool);
}

grpc_completion_queue *rw_pool_queue(const rw_pool *pool) { return pool->queue; }

void rw_pool_add_source(rw_pool *pool, rw_source *source) {
  rw_lock(&pool->lock);
  if (pool->polls[RW_SOURCE_MEMORY].source == NULL) {
    pool->polls[RW_SOURCE_MEMORY].source = source;
    rw_pool_wake_threads(pool);
  }
  rw_unlock(&pool->lock);
}

static void submit(rw_pool *pool, rw_task_kind kind, rw_task *task, bool runs_next_here) {
  rw_lock(&pool->lock);
  STAILQ_INSERT_TAIL(&pool->task_queues[kind].tasks, task, next);
  pool->task_queues[kind].queued++;
  if (!runs_next_here) {
    rw_pool_wake_threads(pool);
  }
  rw_unlock(&pool->lock);
}

void rw_pool_submit(rw_pool *pool, rw_task_kind kind, rw_task *task) {
  submit(pool, kind, task, rw_this_thread.pool == pool && rw_this_thread.task_queue == NULL);
}

void rw_pool_submit_at_task_end(rw_pool *pool, rw_task_kind kind, rw_task *task) {
  submit(pool, kind, task, true);
}

void rw_pool_at_thread_end(void (*cleanup)(void)) { rw_this_thread.at_end = cleanup; }

bool rw_pool_keep(void (*release)(void)) {
  bool due = rw_this_thread.kept != NULL;
  rw_this_thread.kept = release;
  return due;
}

bool rw_pool_is_current(const rw_pool *pool) { return rw_this_thread.pool == pool; }
