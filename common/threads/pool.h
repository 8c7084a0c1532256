/* The threads that poll the completion queue and run the program's handlers and callbacks.
 *
 * One thread at a time polls each source of events: that queue, and shared memory. When that yields
 * tasks, the same thread runs them and then polls again, which spares a quick handler the cost of
 * waking another thread. If tasks keep it from the queue for a millisecond, or block, or have
 * lately been slow, other threads take over. */
#pragma once

#include <grpc/grpc.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "common/base/mutex.h"
#include "common/threads/interrupt.h"
#include "common/threads/timers.h"

typedef struct rw_pool rw_pool;

/* The tag of every operation on the completion queue. `done` runs on the polling thread, and must
 * not block or run the program's code. */
typedef struct rw_operation {
  void (*done)(struct rw_operation *operation, bool ok);
} rw_operation;

typedef enum rw_source_kind { RW_SOURCE_GRPC, RW_SOURCE_MEMORY, RW_SOURCES } rw_source_kind;

typedef struct rw_source {
  /* Handles some events as `done` would, and returns whether there were any. It waits for one until
   * `deadline`, unless that is 0. */
  bool (*poll)(struct rw_source *source, rw_time deadline);
  /* Ends such a wait. */
  void (*wake)(struct rw_source *source);
} rw_source;

/* Runs the program's code. */
typedef struct rw_task {
  void (*run)(struct rw_task *task);
  STAILQ_ENTRY(rw_task) next;
} rw_task;

/* Each kind has slots of its own, so that handlers cannot starve the callbacks they wait for. */
typedef enum rw_task_kind { RW_TASK_CALLBACK, RW_TASK_HANDLER, RW_TASK_KINDS } rw_task_kind;

/* `slots` tasks of each kind run at once. Free it with rw_pool_destroy. */
RW_MUST_USE rw_status rw_pool_create(int slots, rw_timers *timers, rw_pool **pool, rw_error *error);

/* Finishes the queued tasks and joins the threads. Every operation must have been cancelled. */
void rw_pool_destroy(rw_pool *pool);

grpc_completion_queue *rw_pool_queue(const rw_pool *pool);

/* Makes `source`, which outlives the pool, its RW_SOURCE_MEMORY. Safe under any lock. */
void rw_pool_add_source(rw_pool *pool, rw_source *source);

/* Never runs `task` before it returns, so it may be called under any lock. */
void rw_pool_submit(rw_pool *pool, rw_task_kind kind, rw_task *task);
/* The same from a task of this pool that is about to return, so that no other thread is woken. */
void rw_pool_submit_at_task_end(rw_pool *pool, rw_task_kind kind, rw_task *task);

/* Fails in a task whose pool has too many tasks inside rw_pool_wait. Each holds a thread, and to
 * refuse more work is better than to run out of those, as a recursion without end would. */
RW_MUST_USE rw_status rw_pool_check_waiters(rw_error *error);

/* From a task: has `cleanup` run when this thread ends, while its thread-local data is intact. */
void rw_pool_at_thread_end(void (*cleanup)(void));

/* Lets a task keep a lock, such as Python's GIL, for the next task. `release` runs before this
 * thread polls, waits or sleeps, and must not block or call the library. NULL cancels a pending
 * release. Returns whether one was pending. */
bool rw_pool_keep(void (*release)(void));

/* Whether the calling thread is one of this pool's. */
bool rw_pool_is_current(const rw_pool *pool);

/* rw_cond_wait_until for any wait that depends on the pool, or that a task might make: the task
 * gives up its slot meanwhile. The pool is not freed under a waiter. It may return
 * early, and returns false once the deadline has come or the thread has been interrupted. */
bool rw_pool_wait(rw_pool *pool, pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline);
void rw_pool_sleep(rw_pool *pool, rw_time deadline);

/* A task gives up its slot between these two, around a wait that is not the library's. Off the pool
 * they do nothing. */
void rw_pool_begin_blocking(void);
void rw_pool_end_blocking(void);

/* A thread of the program that waits for a reply can poll for it, and so avoid a wake-up. The code
 * that wakes it calls rw_pool_waking_waiter, and the pool may then keep that source free for its
 * next wait. If so, rw_pool_poll_for releases `mutex` and polls for a moment, or until
 * `*finished`. The caller then waits for the rest as usual. */
void rw_pool_waking_waiter(rw_pool *pool);
void rw_pool_poll_for(rw_pool *pool, rw_source_kind kind, const atomic_bool *finished,
                      rw_mutex *mutex, rw_time deadline);

/* Lets a write wait for more that is known to follow: from the tasks queued behind this one, or,
 * with `burst`, from a program that has been polling for its replies. If this returns true, the
 * next thread to poll first runs `task`, which must not block. Safe under any lock. */
bool rw_pool_defer(rw_pool *pool, rw_task *task, bool burst);
