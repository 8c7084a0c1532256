/* Which piece a fetch reads next, and from which source. It is a state machine with no I/O, thread,
 * lock or clock: its driver reports what has happened, and then makes `reads` come true.
 *
 * A fetcher cannot tell a slow source from a slow network by looking at its own rate. So now and
 * then it probes: it asks another source for a few pieces too, and moves there if they come far
 * quicker. It tries ever more distant ancestors, and starts again from the nearest when its rate
 * drops. So the fetcher just behind a slow one moves first, and those behind it need not. */
#pragma once

#include <rankwire/identity.h>

#include "common/base/clock.h"

enum {
  RW_SCHEDULE_WINDOW = 32, /* the most reads from the source; the rest are a probe's */
  RW_SCHEDULE_READS = 48,
  RW_SCHEDULE_SOURCES = 20,
};

typedef struct rw_piece {
  uint64_t offset;
  uint64_t size;
  bool local; /* the driver has it already, so it is not read */
  bool done;
} rw_piece;

typedef struct rw_snapshot_source {
  char worker[RW_MAX_NAME + 1];
  bool same_host;
} rw_snapshot_source;

typedef struct rw_scheduled_read {
  uint64_t
      serial; /* 0 for none. When it changes, the read that was under way is to be cancelled. */
  size_t piece;
  /* In `sources`. The first waits for a piece that it has yet to get, and the others refuse. */
  size_t source;
} rw_scheduled_read;

/* Start from {0}. The driver reads the first group of fields. */
typedef struct rw_schedule {
  rw_scheduled_read reads[RW_SCHEDULE_READS];
  rw_snapshot_source sources[RW_SCHEDULE_SOURCES];
  size_t source_count;
  uint64_t missing; /* bytes */

  rw_piece *pieces;
  size_t count;
  size_t first; /* no piece before it is missing */
  size_t next;  /* no piece before it is yet to be asked for */
  uint64_t last_serial;

  bool stale;  /* the coordinator is to be asked for sources */
  bool asking; /* it has been */
  rw_time pause;
  rw_time paused_until;

  /* Of the source. Rates are in bytes a second, and `rate` errs upwards. */
  rw_time last_arrival;
  rw_time sample_start;
  uint64_t sample_bytes;
  size_t sample_pieces;
  double rate;
  double best_rate;
  bool slow;

  size_t candidate; /* the source of the next probe */
  rw_time probe_at;
  rw_time probe_interval;
  size_t probe_next;
  rw_time probe_start;
  uint64_t probe_bytes;
  uint64_t source_bytes; /* since `probe_start` */
} rw_schedule;

/* Starts on these pieces, whose `done` it sets. A probe that brings the last of them does not make
 * it leave its source. */
void rw_schedule_begin(rw_schedule *self, rw_piece *pieces, size_t count, rw_time now);

/* What the coordinator has answered. */
void rw_schedule_set_sources(rw_schedule *self, const rw_snapshot_source *sources, size_t count,
                             rw_time now);
/* The outcome of `reads[slot]`. */
void rw_schedule_arrived(rw_schedule *self, size_t slot, rw_time now);
void rw_schedule_failed(rw_schedule *self, size_t slot, rw_time now);

/* Updates `reads`, and returns when to call it again at the latest. If it sets `*ask`, tell the
 * coordinator the first source, or that there is none. */
rw_time rw_schedule_advance(rw_schedule *self, rw_time now, bool *ask);
