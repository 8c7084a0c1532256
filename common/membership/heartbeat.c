/* Heartbeat periods, and a list of peers ordered by their last sign of life. */
#include "common/membership/heartbeat.h"

#include "common/base/memory.h"

rw_time rw_heartbeat_tick(rw_time timeout) { return RW_MIN(timeout / 20, 100 * RW_MILLISECOND); }

rw_time rw_heartbeat_interval(rw_time timeout) { return RW_MIN(timeout / 10, RW_SECOND / 2); }

rw_time rw_heartbeat_spacing(int32_t workers) {
  return workers > 1000 ? workers * (RW_SECOND / 2000) : 0;
}

void rw_watch_init(rw_watch *watch, rw_time period) {
  *watch = (rw_watch){.period = period, .last_tick = RW_NEVER};
  TAILQ_INIT(&watch->pulses);
}

void rw_watch_tick(rw_watch *watch, rw_time now) {
  if (now > watch->last_tick) {
    watch->awake += RW_MIN(now - watch->last_tick, 2 * watch->period);
  }
  watch->last_tick = now;
}

void rw_watch_heard(rw_watch *watch, rw_pulse *pulse) {
  rw_watch_forget(watch, pulse);
  pulse->heard = watch->awake;
  pulse->watched = true;
  TAILQ_INSERT_TAIL(&watch->pulses, pulse, order);
}

void rw_watch_forget(rw_watch *watch, rw_pulse *pulse) {
  if (pulse->watched) {
    TAILQ_REMOVE(&watch->pulses, pulse, order);
    pulse->watched = false;
  }
}

rw_time rw_watch_silence(const rw_watch *watch, const rw_pulse *pulse) {
  return watch->awake - pulse->heard;
}

rw_pulse *rw_watch_take_overdue(rw_watch *watch, rw_time timeout) {
  rw_pulse *oldest = TAILQ_FIRST(&watch->pulses);
  if (oldest == NULL || rw_watch_silence(watch, oldest) <= timeout) {
    return NULL;
  }
  rw_watch_forget(watch, oldest);
  return oldest;
}
