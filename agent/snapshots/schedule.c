/* Keeps a window of reads open to one source, and replaces one that fails, freezes or crawls. */
#include "agent/snapshots/schedule.h"

#include <string.h>

#include "common/base/assert.h"
#include "common/base/memory.h"

static const rw_time sample_time = 250 * RW_MILLISECOND;
/* Long enough for a fetcher further up to have moved, and for that to show in a sample. */
static const rw_time first_probe_interval = 750 * RW_MILLISECOND;
static const rw_time longest_probe_interval = 12 * RW_SECOND;
/* A neighbour costs no traffic, so it is left only for this much silence. */
static const rw_time neighbour_silence = RW_SECOND;
static const rw_time first_pause = 5 * RW_MILLISECOND;
static const rw_time longest_pause = 500 * RW_MILLISECOND;

/* A probe's lead over the source, in seconds of the source's rate. */
static const double probe_lead = 0.05;
/* How many times quicker another source must be. Sharing a link with one other reader halves a
 * rate, and is no reason to move. */
static const double speedup = 3;

/* The reads from the source are these, and one more for each piece that it brings in a sample's
 * time. What is cancelled may still travel, so a slow link must not be asked for more than it soon
 * sends. */
enum { LEAST_WINDOW = 4 };

static bool is_missing(const rw_piece *piece) { return !piece->local && !piece->done; }

static size_t next_missing(const rw_schedule *self, size_t index) {
  while (index < self->count && !is_missing(&self->pieces[index])) {
    index++;
  }
  return index;
}

static void clear_reads(rw_schedule *self, size_t from) {
  memset(&self->reads[from], 0, (RW_SCHEDULE_READS - from) * sizeof *self->reads);
}

static void restart_probes(rw_schedule *self, rw_time at) {
  self->candidate = 1;
  self->probe_at = at;
  self->probe_interval = first_probe_interval;
}

/* For a new source, or new pieces. */
static void restart(rw_schedule *self, rw_time now) {
  clear_reads(self, 0);
  self->next = self->first;
  self->last_arrival = self->sample_start = now;
  self->sample_bytes = self->sample_pieces = 0;
  self->rate = self->best_rate = 0;
  self->slow = false;
  restart_probes(self, now + sample_time);
}

void rw_schedule_begin(rw_schedule *self, rw_piece *pieces, size_t count, rw_time now) {
  self->pieces = pieces;
  self->count = count;
  self->first = next_missing(self, 0);
  self->missing = 0;
  for (size_t i = 0; i < count; i++) {
    self->missing += is_missing(&pieces[i]) ? pieces[i].size : 0;
  }
  restart(self, now);
}

/* Goes on from `sources[index]`, and forgets those before it. */
static void move_to(rw_schedule *self, size_t index, rw_time now) {
  self->source_count -= index;
  memmove(self->sources, &self->sources[index], self->source_count * sizeof *self->sources);
  self->stale = true;
  restart(self, now);
}

void rw_schedule_set_sources(rw_schedule *self, const rw_snapshot_source *sources, size_t count,
                             rw_time now) {
  self->asking = false;
  if (self->stale) {
    return; /* it has moved since it asked */
  }
  bool stays =
      count > 0 && self->source_count > 0 && strcmp(sources->worker, self->sources->worker) == 0;
  self->source_count = RW_MIN(count, RW_COUNT(self->sources));
  memcpy(self->sources, sources, self->source_count * sizeof *sources);
  self->stale = count == 0;
  clear_reads(self, RW_SCHEDULE_WINDOW);
  if (!stays) {
    restart(self, now);
  }
}

static void sample(rw_schedule *self, rw_time now) {
  if (now - self->sample_start < sample_time || self->missing == 0) {
    return;
  }
  double seconds = rw_seconds(now - self->sample_start);
  self->rate = (double)(self->sample_bytes + self->pieces[self->first].size) / seconds;
  if (self->sample_pieces >= 2) {
    self->best_rate = RW_MAX(self->best_rate, (double)self->sample_bytes / seconds);
    self->sample_start = now;
    self->sample_bytes = self->sample_pieces = 0;
  }
  bool slow = self->rate * speedup < self->best_rate;
  if (slow && !self->slow) {
    restart_probes(self, now);
  }
  self->slow = slow;
}

static bool is_probing(const rw_schedule *self) {
  for (size_t slot = RW_SCHEDULE_WINDOW; slot < RW_SCHEDULE_READS; slot++) {
    if (self->reads[slot].serial != 0) {
      return true;
    }
  }
  return false;
}

static void add_read(rw_schedule *self, size_t slot, size_t piece, size_t source) {
  self->reads[slot] = (rw_scheduled_read){++self->last_serial, piece, source};
}

/* Adds two reads to the probe, so that it doubles with each round trip. */
static void extend_probe(rw_schedule *self, size_t source) {
  for (size_t slot = RW_SCHEDULE_WINDOW, added = 0; slot < RW_SCHEDULE_READS && added < 2; slot++) {
    self->probe_next = next_missing(self, self->probe_next);
    if (self->reads[slot].serial == 0 && self->probe_next < self->count) {
      add_read(self, slot, self->probe_next++, source);
      added++;
    }
  }
}

/* The probe races the source from its first piece on, which leaves out the time to connect. It goes
 * on only while it is ahead, until that lead is too large to be chance. */
static void judge_probe(rw_schedule *self, size_t source, uint64_t size, rw_time now) {
  if (self->probe_bytes == 0) {
    self->probe_start = now;
    self->source_bytes = 0;
  }
  self->probe_bytes += size;
  double probed = (double)self->probe_bytes;
  double usual =
      RW_MAX((double)self->source_bytes, self->rate * rw_seconds(now - self->probe_start));
  if (probed < speedup / 2 * usual) {
    clear_reads(self, RW_SCHEDULE_WINDOW);
    return;
  }
  extend_probe(self, source);
  double margin = is_probing(self) ? 2 * (double)size : 0;
  if (probed >= speedup * (usual + margin)) {
    move_to(self, source, now);
  }
}

void rw_schedule_arrived(rw_schedule *self, size_t slot, rw_time now) {
  rw_scheduled_read read = self->reads[slot];
  RW_ASSERT(read.serial != 0);
  rw_piece *piece = &self->pieces[read.piece];
  self->reads[slot].serial = 0;
  self->missing -= piece->done ? 0 : piece->size;
  piece->done = true;
  self->first = next_missing(self, self->first);
  self->pause = 0;
  if (slot < RW_SCHEDULE_WINDOW) {
    self->last_arrival = now;
    self->sample_bytes += piece->size;
    self->sample_pieces++;
    self->source_bytes += piece->size;
  } else if (self->missing > 0) {
    judge_probe(self, read.source, piece->size, now);
  }
}

void rw_schedule_failed(rw_schedule *self, size_t slot, rw_time now) {
  RW_ASSERT(self->reads[slot].serial != 0);
  if (slot >= RW_SCHEDULE_WINDOW) {
    clear_reads(self, RW_SCHEDULE_WINDOW);
    return;
  }
  /* The coordinator may go on naming a source that we cannot reach. */
  self->paused_until = now + self->pause;
  self->pause = RW_MIN(RW_MAX(2 * self->pause, first_pause), longest_pause);
  move_to(self, 1, self->paused_until);
}

/* It asks for a piece so far ahead that a source of a healthy chain has yet to get it, and so sends
 * nothing. */
static void start_probe(rw_schedule *self) {
  uint64_t lead = (uint64_t)(self->rate * probe_lead) +
                  (2 * (self->candidate + 1) * self->pieces[self->first].size);
  lead = RW_MIN(lead, self->missing / 2);
  size_t index = self->first;
  for (; self->pieces[index].size <= lead; index = next_missing(self, index + 1)) {
    lead -= self->pieces[index].size;
  }
  self->probe_bytes = 0;
  self->probe_next = index + 1;
  add_read(self, RW_SCHEDULE_WINDOW, index, self->candidate);
}

static void probe_if_due(rw_schedule *self, rw_time now) {
  if (self->sources->same_host && self->last_arrival + neighbour_silence > now) {
    restart_probes(self, self->last_arrival + neighbour_silence);
  }
  if (now < self->probe_at) {
    return;
  }
  clear_reads(self, RW_SCHEDULE_WINDOW);
  self->probe_at = now + self->probe_interval;
  if (self->candidate < self->source_count) {
    start_probe(self);
    self->candidate++;
  } else {
    /* None was better. The coordinator may know of others by now. */
    self->stale = true;
    self->candidate = 1;
    self->probe_at = now + (self->probe_interval / 2);
    self->probe_interval = RW_MIN(2 * self->probe_interval, longest_probe_interval);
  }
}

static size_t window(const rw_schedule *self) {
  double usual = self->rate * rw_seconds(sample_time) / (double)self->pieces[self->first].size;
  double pieces = LEAST_WINDOW + RW_MAX(usual, (double)self->sample_pieces);
  return self->source_count == 0 ? 0 : (size_t)RW_MIN(pieces, (double)RW_SCHEDULE_WINDOW);
}

rw_time rw_schedule_advance(rw_schedule *self, rw_time now, bool *ask) {
  *ask = false;
  if (self->missing == 0) {
    clear_reads(self, 0);
    return RW_NEVER;
  }
  if (now < self->paused_until) {
    return self->paused_until;
  }
  if (self->source_count > 0) {
    sample(self, now);
    probe_if_due(self, now);
  }
  for (size_t slot = 0, end = window(self); slot < end; slot++) {
    self->next = next_missing(self, self->next);
    if (self->reads[slot].serial == 0 && self->next < self->count) {
      add_read(self, slot, self->next++, 0);
    }
  }
  if (self->stale && !self->asking) {
    *ask = self->asking = true;
    self->stale = false;
  }
  return now + (sample_time / 5);
}
