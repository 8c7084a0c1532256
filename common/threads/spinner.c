/* Busy-polling with backoff. */
#include "common/threads/spinner.h"

#include <sched.h>

#include "common/base/memory.h"

static const rw_time spin_time = 150 * RW_MICROSECOND;
static const rw_time yield_period = 2 * RW_MICROSECOND;
/* A thread that took the core for this long wants all of it, and each yield would cost a time
 * slice. */
static const rw_time long_yield = RW_MILLISECOND;
static const rw_time shortest_ban = 16 * RW_MILLISECOND;
static const rw_time longest_ban = 2 * RW_SECOND;
enum { MAX_PENALTY = 256 };

static void ban(rw_spinner *spinner, rw_time now) {
  bool again = now - spinner->banned_until < 4 * shortest_ban;
  spinner->ban = again ? RW_MIN(4 * spinner->ban, longest_ban) : shortest_ban;
  spinner->banned_until = now + spinner->ban;
}

bool rw_spin(rw_spinner *spinner, rw_source *source) {
  if (spinner->skips > 0) {
    spinner->skips--;
    return false;
  }
  rw_time start = rw_now();
  if (start < spinner->banned_until) {
    return false;
  }
  rw_time now = start;
  bool found = source->poll(source, 0);
  bool at_once = found;
  /* Spinning helps even if the peer shares our core. It answers during a yield, and Linux soon
   * moves two runnable threads apart, but not two that wake each other. */
  for (rw_time yielded = start; !found && now - start < spin_time;) {
    if (now - yielded > yield_period) {
      sched_yield();
      yielded = now;
    }
    now = rw_now();
    found = source->poll(source, 0);
  }
  if (now - start > long_yield) {
    ban(spinner, now);
  }
  if (!found) {
    spinner->skips = spinner->penalty;
    spinner->penalty = RW_MIN((2 * spinner->penalty) + 1, MAX_PENALTY);
  } else if (!at_once) {
    spinner->penalty /= 2;
  }
  return found;
}
