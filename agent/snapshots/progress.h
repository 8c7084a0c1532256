/* The line on a terminal that shows how far a long fetch has come. */
#pragma once

#include "common/base/clock.h"

typedef struct rw_progress_line {
  const char *name;
  uint64_t version;
  rw_time start;
  rw_time next; /* RW_NEVER if standard error is no terminal */
  bool shown;
} rw_progress_line;

/* `name` is borrowed. */
rw_progress_line rw_progress_line_begin(const char *name, uint64_t version);
/* Of `total` bytes to receive. With `last`, it ends the line. */
void rw_progress_line_update(rw_progress_line *line, uint64_t received, uint64_t total, bool last);
