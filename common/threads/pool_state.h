/* What pool.c and pool_waits.c share. A function that takes the pool needs its lock. */
#pragma once

#include <signal.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/threads/spinner.h"

typedef struct task_queue {
  STAILQ_HEAD(, rw_task) tasks;
  size_t queued;
  size_t running;
} task_queue;

/* Who is polling one source. */
typedef struct poll_state {
  rw_source *source; /* NULL while there is none */
  bool polling;
  bool woke_waiter; /* the poller has just completed what a waiter sleeps on */
  bool reserved;    /* kept free for a waiter, which is expected to poll it itself */
  bool serviced;    /* it was polled at some time in this period of the watchdog */
  rw_spinner spinner;
} poll_state;

struct rw_pool {
  rw_source grpc;
  grpc_completion_queue *queue;
  rw_timers *timers;
  size_t slots;
  sigset_t program_mask; /* the signals that the thread which made the pool had blocked */
  atomic_size_t blocked_tasks;

  rw_mutex lock; /* guards the rest */
  pthread_cond_t work;
  pthread_cond_t thread_ended;
  task_queue task_queues[RW_TASK_KINDS];
  poll_state polls[RW_SOURCES];
  bool warned;
  bool stopping;
  bool drained; /* the completion queue has shut down */
  size_t threads;
  size_t idle;      /* waiting for `work`, and not signalled */
  size_t signalled; /* signalled, and yet to wake */
  size_t starting;  /* yet to run */
  int eager;        /* for this many more tasks, other threads are woken at once */
  STAILQ_HEAD(, rw_task) deferred;

  /* A waiter is a thread of the program that is inside rw_pool_wait or rw_pool_poll_for. */
  size_t waiters;
  int reserve_backoff; /* how many more chances to reserve a source are skipped */

  rw_timer watchdog;
  int watch_left; /* periods until it turns off; 0 when it is off */
  bool serviced;  /* no task was left waiting at some time in this period */
  bool batching;  /* a quick task has used rw_pool_keep in this period */
  int batch_periods;

  /* Each thread that ends joins the one that ended before it. */
  pthread_t last_ended;
  bool any_ended;
};

typedef struct rw_thread_role {
  rw_pool *pool;          /* NULL unless it is a pool thread */
  task_queue *task_queue; /* NULL unless it is running a task */
  poll_state *poll_state; /* NULL unless it is polling */
  void (*kept)(void);
  void (*at_end)(void);
  bool has_program_mask;
} rw_thread_role;

extern _Thread_local rw_thread_role rw_this_thread;

static inline size_t runnable(const rw_pool *pool, const task_queue *in) {
  return in->running >= pool->slots ? 0 : RW_MIN(in->queued, pool->slots - in->running);
}

static inline size_t tasks_waiting(const rw_pool *pool) {
  return runnable(pool, &pool->task_queues[RW_TASK_CALLBACK]) +
         runnable(pool, &pool->task_queues[RW_TASK_HANDLER]);
}

static inline bool is_unpolled(const rw_pool *pool, const poll_state *at) {
  return at->source != NULL && !at->polling && !pool->drained;
}

static inline size_t threads_wanted(const rw_pool *pool) {
  return tasks_waiting(pool) + is_unpolled(pool, &pool->polls[RW_SOURCE_GRPC]) +
         is_unpolled(pool, &pool->polls[RW_SOURCE_MEMORY]);
}

static inline bool is_reserved(const rw_pool *pool) {
  return pool->polls[RW_SOURCE_GRPC].reserved || pool->polls[RW_SOURCE_MEMORY].reserved;
}

/* A source that a pool thread should poll now; or NULL. */
static inline poll_state *next_to_poll(rw_pool *pool) {
  for (poll_state *at = pool->polls; at < pool->polls + RW_SOURCES; at++) {
    if (is_unpolled(pool, at) && !at->reserved) {
      return at;
    }
  }
  return NULL;
}

void rw_pool_wake_threads(rw_pool *pool);
void rw_pool_poll_once(rw_pool *pool, poll_state *at, rw_time deadline);
bool rw_pool_reserve_for_waiter(rw_pool *pool, poll_state *at);
void rw_pool_release_kept(void);
