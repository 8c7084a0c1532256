/* Telling who has been silent for too long. No thread, lock or clock: the owner brings all three.
 * The coordinator watches its workers with it, a worker its coordinator, and a client the peers
 * that it is calling. */
#pragma once

#include <sys/queue.h>

#include "common/base/clock.h"

/* What a coordinator is allowed for each worker, when all of a job's dial together. */
#define RW_HANDSHAKE_TIME (4 * RW_MILLISECOND)

/* Embedded in whatever is watched. Start from {0}. */
typedef struct rw_detector_entry {
  TAILQ_ENTRY(rw_detector_entry) order;
  rw_time heard;
  bool watched;
} rw_detector_entry;

typedef struct rw_detector {
  TAILQ_HEAD(, rw_detector_entry) entries; /* the longest silent first */
  rw_time awake; /* a clock that stands still while the owner is suspended or starved */
  rw_time last_tick;
  rw_time period;
} rw_detector;

/* How often to tick, and how often to send a heartbeat, for a given timeout. */
rw_time rw_heartbeat_tick(rw_time timeout);
rw_time rw_heartbeat_interval(rw_time timeout);

/* The least interval for a job of this size, so that its coordinator gets 2,000 heartbeats a second
 * at most; or 0 up to 1,000 workers. The timeout is then RW_SPACINGS of them at least. */
rw_time rw_heartbeat_spacing(int32_t workers);
enum { RW_SPACINGS = 4 };

/* `period` is the time between the owner's ticks. */
void rw_detector_init(rw_detector *detector, rw_time period);
void rw_detector_tick(rw_detector *detector, rw_time now);

/* Starts watching `liveness` if need be. Constant time, like all of these. */
void rw_detector_heard(rw_detector *detector, rw_detector_entry *liveness);
void rw_detector_forget(rw_detector *detector, rw_detector_entry *liveness);
rw_time rw_detector_silence(const rw_detector *detector, const rw_detector_entry *liveness);

/* Forgets and returns one pulse that has been silent for more than `timeout`, or NULL. */
rw_detector_entry *rw_detector_take_overdue(rw_detector *detector, rw_time timeout);
