/* How deeply a call is nested: 0 if the program made it, and if a handler made it, one more than
 * that handler's own call. Each depth has queues and limits of its own at both ends. A handler that
 * waits for a call therefore never waits behind calls that are held back because of it. */
#pragma once

#include <stdbool.h>

/* Deeper calls count as RW_MAX_DEPTH. Those may wait for each other, so no limit on open calls
 * applies to them. */
enum { RW_MAX_DEPTH = 7, RW_DEPTHS };

typedef struct rw_nesting {
  unsigned
      depth; /* of the calls that this thread starts; 0 if it runs for no handler that we know */
  /* It serves many calls, as an event loop does. While one of them is open at some depth or deeper,
   * it must not wait for room in a queue of that depth, whose calls may be waiting for it. */
  bool serves_many;
} rw_nesting;

extern _Thread_local rw_nesting rw_this_nesting;

static inline unsigned rw_depth_below(unsigned depth) {
  return depth < RW_MAX_DEPTH ? depth + 1 : RW_MAX_DEPTH;
}

/* Counts the calls that this process's handlers have been given and have not ended. */
void rw_nesting_count_open(unsigned depth, int change);
/* One more than the depth of the deepest of those, or 0 if there is none. */
unsigned rw_nesting_open_levels(void);

/* The depth of a call that this thread starts now. */
unsigned rw_nesting_call_depth(bool blocking);
