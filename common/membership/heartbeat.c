/* Heartbeat periods, and a list of peers ordered by their last sign of life. */
#include "common/membership/heartbeat.h"

#include "common/base/memory.h"

rw_time rw_heartbeat_tick(rw_time timeout) { return RW_MIN(timeout / 20, 100 * RW_MILLISECOND); }

rw_time rw_heartbeat_interval(rw_time timeout) { return RW_MIN(timeout / 10, RW_SECOND / 2); }

rw_time rw_heartbeat_spacing(int32_t workers) {
  return workers > 1000 ? workers * (RW_SECOND / 2000) : 0;
}

void rw_detector_init(rw_detector *detector, rw_time period) {
  *detector = (rw_detector){.period = period, .last_tick = RW_NEVER};
  TAILQ_INIT(&detector->entries);
}

void rw_detector_tick(rw_detector *detector, rw_time now) {
  if (now > detector->last_tick) {
    detector->awake += RW_MIN(now - detector->last_tick, 2 * detector->period);
  }
  detector->last_tick = now;
}

void rw_detector_heard(rw_detector *detector, rw_detector_entry *liveness) {
  rw_detector_forget(detector, liveness);
  liveness->heard = detector->awake;
  liveness->watched = true;
  TAILQ_INSERT_TAIL(&detector->entries, liveness, order);
}

void rw_detector_forget(rw_detector *detector, rw_detector_entry *liveness) {
  if (liveness->watched) {
    TAILQ_REMOVE(&detector->entries, liveness, order);
    liveness->watched = false;
  }
}

rw_time rw_detector_silence(const rw_detector *detector, const rw_detector_entry *liveness) {
  return detector->awake - liveness->heard;
}

rw_detector_entry *rw_detector_take_overdue(rw_detector *detector, rw_time timeout) {
  rw_detector_entry *oldest = TAILQ_FIRST(&detector->entries);
  if (oldest == NULL || rw_detector_silence(detector, oldest) <= timeout) {
    return NULL;
  }
  rw_detector_forget(detector, oldest);
  return oldest;
}
