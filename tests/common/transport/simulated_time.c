/* A clock that moves only when it is told to, and the few timers that wait for it. */
#include "tests/common/transport/simulated_time.h"

#include "common/base/memory.h"

static rw_time now = RW_SECOND;
static rw_timer *armed[16];

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
rw_time __wrap_rw_now(void);
rw_time __wrap_rw_after(rw_time span);
void __wrap_rw_timer_start(rw_timers *timers, rw_timer *timer, rw_time deadline);
bool __wrap_rw_timer_stop(rw_timers *timers, rw_timer *timer);
void __wrap_rw_timer_finish(rw_timers *timers, rw_timer *timer);

rw_time __wrap_rw_now(void) { return now; }

rw_time __wrap_rw_after(rw_time span) { return span > RW_NEVER - now ? RW_NEVER : now + span; }

void __wrap_rw_timer_start(rw_timers *timers RW_UNUSED, rw_timer *timer, rw_time deadline) {
  timer->deadline = deadline;
  for (size_t slot = 1; timer->slot == 0; slot++) {
    if (slot == RW_COUNT(armed)) {
      abort();
    }
    if (armed[slot] == NULL) {
      armed[slot] = timer;
      timer->slot = slot;
    }
  }
}

bool __wrap_rw_timer_stop(rw_timers *timers RW_UNUSED, rw_timer *timer) {
  bool was_armed = timer->slot != 0;
  armed[timer->slot] = NULL;
  timer->slot = 0;
  return was_armed;
}

void __wrap_rw_timer_finish(rw_timers *timers, rw_timer *timer) {
  __wrap_rw_timer_stop(timers, timer);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)

static rw_timer *first_due(rw_time limit) {
  rw_timer *first = NULL;
  for (size_t slot = 1; slot < RW_COUNT(armed); slot++) {
    if (armed[slot] != NULL && armed[slot]->deadline <= limit) {
      first = armed[slot];
      limit = first->deadline;
    }
  }
  return first;
}

void simulated_time_advance(rw_time span) {
  rw_time end = now + span;
  for (rw_timer *timer = NULL; (timer = first_due(end)) != NULL;) {
    now = RW_MAX(now, timer->deadline);
    __wrap_rw_timer_stop(NULL, timer);
    timer->fire(timer);
  }
  now = end;
}

size_t simulated_time_reset(void) {
  size_t count = 0;
  for (size_t slot = 1; slot < RW_COUNT(armed); slot++) {
    count += armed[slot] != NULL;
    armed[slot] = NULL;
  }
  now = RW_SECOND;
  return count;
}
