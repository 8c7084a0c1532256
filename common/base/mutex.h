/* Mutexes that know their place in the lock order. Builds with RW_CHECKS enforce it. */
#pragma once

#include <pthread.h>

#include "common/base/assert.h"
#include "common/base/clock.h"
#include "common/base/lock_ranks.h"

/* It needs no destruction. */
typedef struct rw_mutex {
  pthread_mutex_t handle;
  rw_lock_rank rank;
} rw_mutex;

#define RW_MUTEX(rank) {PTHREAD_MUTEX_INITIALIZER, (rank)}

#define RW_ASSERT_HELD(mutex) RW_ASSERT(rw_mutex_is_held(mutex))
/* Before the program's code runs, and before a wait that no lock should span. */
#define RW_ASSERT_NO_LOCKS() RW_ASSERT(rw_innermost_lock() == RW_LOCK_UNINITIALIZED)

/* Registers a file's fork handlers at load time. `before` takes the lock of `rank`, and the
 * priority makes the handlers of all files run in the lock order. */
#define RW_AT_FORK(rank, before, in_parent, in_child)                                    \
  __attribute__((constructor(1000 - (rank)))) static void register_fork_handlers(void) { \
    (void)pthread_atfork(before, in_parent, in_child);                                   \
  }

void rw_mutex_init(rw_mutex *mutex, rw_lock_rank rank);
void rw_lock(rw_mutex *mutex);
bool rw_try_lock(rw_mutex *mutex);
void rw_unlock(rw_mutex *mutex);

/* Waits for one signal. Returns false if `deadline` came first. */
bool rw_cond_wait_until(pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline);

/* What the calling thread holds. Only builds with RW_CHECKS keep track. */
bool rw_mutex_is_held(const rw_mutex *mutex);
rw_lock_rank rw_innermost_lock(void);
