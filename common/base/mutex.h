/* Mutexes that know their place in the lock order. Builds with RW_CHECKS enforce it. */
#pragma once

#include <pthread.h>

#include "common/base/clock.h"
#include "common/base/lock_order.h"

/* It needs no destruction. */
typedef struct rw_mutex {
  pthread_mutex_t handle;
  rw_lock_rank rank;
} rw_mutex;

#define RW_MUTEX(rank) {PTHREAD_MUTEX_INITIALIZER, (rank)}

/* Registers a file's fork handlers at load time. `before` takes the lock of `rank`, and the
 * priority makes the handlers of all files run in the lock order. */
#define RW_AT_FORK(rank, before, in_parent, in_child)                                    \
  __attribute__((constructor(1000 - (rank)))) static void register_fork_handlers(void) { \
    (void)pthread_atfork(before, in_parent, in_child);                                   \
  }

static inline void rw_mutex_init(rw_mutex *mutex, rw_lock_rank rank) {
  *mutex = (rw_mutex)RW_MUTEX(rank);
}

static inline void rw_lock(rw_mutex *mutex) {
  RW_ASSERT(mutex->rank > rw_innermost_lock());
  pthread_mutex_lock(&mutex->handle);
  RW_RECORD_HELD(mutex->rank, mutex);
}

static inline bool rw_try_lock(rw_mutex *mutex) {
  if (pthread_mutex_trylock(&mutex->handle) != 0) {
    return false;
  }
  RW_RECORD_HELD(mutex->rank, mutex);
  return true;
}

static inline void rw_unlock(rw_mutex *mutex) {
  RW_ASSERT_HELD(mutex);
  RW_RECORD_HELD(mutex->rank, NULL);
  pthread_mutex_unlock(&mutex->handle);
}

/* Makes a condition variable whose deadlines are on the monotonic clock, like every rw_time. */
static inline void rw_cond_init(pthread_cond_t *condition) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(condition, &attributes);
  pthread_condattr_destroy(&attributes);
}

/* Use rw_cond_init. With these, a deadline is read on the wall clock, where it has long passed.
 * pthread_cond_clockwait would take any condition variable, but needs glibc 2.30. */
#undef PTHREAD_COND_INITIALIZER
#pragma GCC poison pthread_cond_init PTHREAD_COND_INITIALIZER

/* Waits for one signal. Returns false if `deadline` came first. */
bool rw_cond_wait_until(pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline);
