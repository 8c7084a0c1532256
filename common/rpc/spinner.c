#include "common/rpc/spinner.h"

#include <sched.h>

#include "common/base/memory.h"

static const rw_time spin_time = 100 * RW_MICROSECOND;
static const rw_time yield_period = 2 * RW_MICROSECOND;
enum { MAX_PENALTY = 256 };

bool rw_spin(rw_spinner *spinner, rw_source *source) {
  if (spinner->skips > 0) {
    spinner->skips--;
    return false;
  }
  if (source->poll(source, 0)) {
    return true;
  }
  rw_time start = rw_now();
  for (rw_time now = start, yielded = start; now - start < spin_time; now = rw_now()) {
    if (source->poll(source, 0)) {
      spinner->penalty /= 2;
      return true;
    }
    if (now - yielded > yield_period) {
      sched_yield();
      yielded = now;
    }
  }
  spinner->skips = spinner->penalty;
  spinner->penalty = RW_MIN((2 * spinner->penalty) + 1, MAX_PENALTY);
  return false;
}
