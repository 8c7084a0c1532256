/* Looking for an event for a moment before going to sleep, since being woken can take longer than a
 * call. It gives way to any thread that wants the core, and is tried ever more rarely while it does
 * not pay. */
#pragma once

#include "common/threads/pool.h"

/* Start from {0}. */
typedef struct rw_spinner {
  int skips;
  int penalty;
  rw_time ban;
  rw_time banned_until;
} rw_spinner;

/* Returns whether it has handled an event. */
bool rw_spin(rw_spinner *spinner, rw_source *source);
