/* Decides whether a worker's progress counter has stalled. */
#include "common/membership/stall_detector.h"

void rw_progress_report(rw_progress *progress, uint64_t value, rw_time now) {
  if (!progress->reported || value != progress->value) {
    *progress = (rw_progress){true, value, now};
  }
}

rw_worker_state rw_progress_state(const rw_progress *progress, rw_time now, rw_time stall_timeout) {
  return progress->reported && now - progress->moved > stall_timeout ? RW_STALLED : RW_RUNNING;
}
