/* Waiting on a condition variable until a deadline. */
#include "common/base/mutex.h"

#include <errno.h>

bool rw_cond_wait_until(pthread_cond_t *condition, rw_mutex *mutex, rw_time deadline) {
  RW_ASSERT_HELD(mutex);
  RW_ASSERT(mutex->rank == rw_innermost_lock());
  if (deadline == RW_NEVER) {
    pthread_cond_wait(condition, &mutex->handle);
    return true;
  }
  struct timespec until = {.tv_sec = deadline / RW_SECOND, .tv_nsec = deadline % RW_SECOND};
  return pthread_cond_timedwait(condition, &mutex->handle, &until) != ETIMEDOUT;
}
