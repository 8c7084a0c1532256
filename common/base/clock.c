/* Reading the monotonic clock, and converting to and from seconds. */
#include "common/base/clock.h"

#include <math.h>
#include <time.h>

#include "common/base/error.h"

rw_time rw_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (now.tv_sec * RW_SECOND) + now.tv_nsec;
}

rw_time rw_span(double seconds) {
  if (!(seconds > 0)) {
    return 0;
  }
  return seconds > 1e9 ? RW_NEVER : (rw_time)(seconds * (double)RW_SECOND);
}

double rw_seconds(rw_time span) {
  return span == RW_NEVER ? (double)INFINITY : (double)span / (double)RW_SECOND;
}

rw_status rw_timeout_resolve(double seconds, rw_time *span, rw_error *error) {
  if (!(seconds >= 0)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the timeout is %g: give a positive number of seconds", seconds);
  }
  if (seconds > 0) {
    *span = rw_span(seconds);
  }
  return RW_OK;
}

rw_time rw_after(rw_time span) {
  rw_time now = rw_now();
  return span > RW_NEVER - now ? RW_NEVER : now + span;
}
