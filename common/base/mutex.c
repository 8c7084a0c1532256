/* rw_mutex, on pthread's. */
#include "common/base/mutex.h"

#include <errno.h>

void rw_mutex_init(rw_mutex *mutex, rw_lock_rank rank) { *mutex = (rw_mutex)RW_MUTEX(rank); }

void rw_lock(rw_mutex *mutex) {
  RW_ASSERT(mutex->rank > rw_innermost_lock());
  pthread_mutex_lock(&mutex->handle);
  RW_RECORD_HELD(mutex->rank, mutex);
}

bool rw_try_lock(rw_mutex *mutex) {
  if (pthread_mutex_trylock(&mutex->handle) != 0) {
    return false;
  }
  RW_RECORD_HELD(mutex->rank, mutex);
  return true;
}

void rw_unlock(rw_mutex *mutex) {
  RW_ASSERT_HELD(mutex);
  RW_RECORD_HELD(mutex->rank, NULL);
  pthread_mutex_unlock(&mutex->handle);
}

bool rw_cond_wait_until(pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline) {
  RW_ASSERT_HELD(mutex);
  RW_ASSERT(mutex->rank == rw_innermost_lock());
  if (deadline == RW_NEVER) {
    pthread_cond_wait(condition, &mutex->handle);
    return true;
  }
  struct timespec until = {.tv_sec = deadline / RW_SECOND, .tv_nsec = deadline % RW_SECOND};
  return pthread_cond_clockwait(condition, &mutex->handle, CLOCK_MONOTONIC, &until) != ETIMEDOUT;
}
