/* What pool.c and pool_waits.c share. A function that takes the pool needs its lock. */
#pragma once

#include <signal.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/threads/spinner.h"

typedef struct lane {
  STAILQ_HEAD(, rw_task) tasks;
  size_t queued;
  size_t running;
} lane;

/* The polling of one source. */
typedef struct post {
  rw_source *source; /* NULL while there is none */
  bool polling;
  bool offered;  /* the poller has just woken a guest */
  bool reserved; /* nobody polls, in the hope that a guest soon will again */
  bool attended; /* it was not left waiting through all of this period */
  rw_spinner spinner;
} post;

struct rw_pool {
  rw_source grpc;
  grpc_completion_queue *queue;
  rw_timers *timers;
  size_t slots;
  sigset_t program_mask; /* the signals that the thread which made the pool had blocked */
  atomic_size_t waiting;

  rw_mutex lock; /* guards the rest, and is taken after every lock but the timers' */
  pthread_cond_t work;
  pthread_cond_t thread_ended;
  lane lanes[RW_TASK_KINDS];
  post posts[RW_SOURCES];
  bool warned;
  bool stopping;
  bool drained; /* the completion queue has shut down */
  size_t threads;
  size_t idle;     /* waiting for `work`, and not signalled */
  size_t roused;   /* signalled, and yet to wake */
  size_t starting; /* yet to run */
  int eager;
  STAILQ_HEAD(, rw_task) deferred;

  /* Guests: threads inside one of the waits below, other than our own. */
  size_t guests;
  int shy;

  rw_timer watchdog;
  int watch_left; /* periods until it turns off; 0 when it is off */
  bool attended;  /* no task was left waiting at some time in this period */
  bool batching;  /* a quick task has passed a lock on in this period */
  int batch_periods;

  /* Each thread that ends joins the one that ended before it. */
  pthread_t last_ended;
  bool any_ended;
};

typedef struct rw_thread_role {
  rw_pool *pool; /* NULL unless it is a pool's */
  lane *lane;    /* NULL unless it is running a task */
  post *post;    /* NULL unless it is polling */
  void (*kept)(void);
  void (*at_end)(void);
  bool has_program_mask;
} rw_thread_role;

extern _Thread_local rw_thread_role rw_this_thread;

static inline size_t runnable(const rw_pool *pool, const lane *in) {
  return in->running >= pool->slots ? 0 : RW_MIN(in->queued, pool->slots - in->running);
}

static inline size_t tasks_waiting(const rw_pool *pool) {
  return runnable(pool, &pool->lanes[RW_TASK_CALLBACK]) +
         runnable(pool, &pool->lanes[RW_TASK_HANDLER]);
}

static inline bool is_vacant(const rw_pool *pool, const post *at) {
  return at->source != NULL && !at->polling && !pool->drained;
}

static inline size_t threads_wanted(const rw_pool *pool) {
  return tasks_waiting(pool) + is_vacant(pool, &pool->posts[RW_SOURCE_GRPC]) +
         is_vacant(pool, &pool->posts[RW_SOURCE_MEMORY]);
}

static inline bool is_reserved(const rw_pool *pool) {
  return pool->posts[RW_SOURCE_GRPC].reserved || pool->posts[RW_SOURCE_MEMORY].reserved;
}

/* One for a thread of ours to take; or NULL. */
static inline post *open_post(rw_pool *pool) {
  for (post *at = pool->posts; at < pool->posts + RW_SOURCES; at++) {
    if (is_vacant(pool, at) && !at->reserved) {
      return at;
    }
  }
  return NULL;
}

void rw_pool_call_for_help(rw_pool *pool);
void rw_pool_poll_once(rw_pool *pool, post *at, rw_time deadline);
bool rw_pool_reserve_for_guest(rw_pool *pool, post *at);
void rw_pool_release_kept(void);
