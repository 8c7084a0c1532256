/* Telling who has been silent for too long. No thread, lock or clock: the owner brings all three.
 * The coordinator watches its workers with it, a worker its coordinator, and a client the peers
 * that it is calling. */
#pragma once

#include <sys/queue.h>

#include "common/base/clock.h"

/* What a coordinator is allowed for each worker, when all of a job's dial together. */
#define RW_HANDSHAKE_TIME (4 * RW_MILLISECOND)

/* Embedded in whatever is watched. Start from {0}. */
typedef struct rw_pulse {
  TAILQ_ENTRY(rw_pulse) order;
  rw_time heard;
  bool watched;
} rw_pulse;

typedef struct rw_watch {
  TAILQ_HEAD(, rw_pulse) pulses; /* the longest silent first */
  rw_time awake; /* a clock that stands still while the owner is suspended or starved */
  rw_time last_tick;
  rw_time period;
} rw_watch;

/* How often to tick, and how often to send a heartbeat, for a given timeout. */
rw_time rw_heartbeat_tick(rw_time timeout);
rw_time rw_heartbeat_interval(rw_time timeout);

/* The least interval for a job of this size, so that its coordinator gets 2,000 heartbeats a second
 * at most; or 0 up to 1,000 workers. The timeout is then RW_SPACINGS of them at least. */
rw_time rw_heartbeat_spacing(int32_t workers);
enum { RW_SPACINGS = 4 };

/* `period` is the time between the owner's ticks. */
void rw_watch_init(rw_watch *watch, rw_time period);
void rw_watch_tick(rw_watch *watch, rw_time now);

/* Starts watching `pulse` if need be. Constant time, like all of these. */
void rw_watch_heard(rw_watch *watch, rw_pulse *pulse);
void rw_watch_forget(rw_watch *watch, rw_pulse *pulse);
rw_time rw_watch_silence(const rw_watch *watch, const rw_pulse *pulse);

/* Forgets and returns one pulse that has been silent for more than `timeout`, or NULL. */
rw_pulse *rw_watch_take_overdue(rw_watch *watch, rw_time timeout);
