/* How deeply a call is nested: 0 if the program made it, and if a handler made it, one more than
 * that handler's own call. Each depth has queues and limits of its own at both ends. A handler that
 * waits for a call therefore never waits behind calls that are held back because of it. */
#ifndef RW_COMMON_RPC_NESTING_H
#define RW_COMMON_RPC_NESTING_H

#include <stdbool.h>

/* Deeper calls count as RW_MAX_DEPTH. Those may wait for each other, so no limit on open calls
 * applies to them. */
enum { RW_MAX_DEPTH = 7, RW_DEPTHS };

typedef struct rw_nesting {
  unsigned depth; /* of the calls that this thread starts */
  /* For a thread that serves many calls, such as an event loop's; otherwise NULL. Says whether it
   * has any of `depth` or deeper. Then it must not wait for room in a queue of that depth, since
   * the calls in that queue may be waiting for it. Called with the client's lock. */
  bool (*is_serving)(unsigned depth);
} rw_nesting;

extern _Thread_local rw_nesting rw_this_nesting;

/* Sets this thread's depth, and returns the old one. */
static inline unsigned rw_nesting_swap(unsigned depth) {
  unsigned before = rw_this_nesting.depth;
  rw_this_nesting.depth = depth;
  return before;
}

static inline unsigned rw_depth_below(unsigned depth) {
  return depth < RW_MAX_DEPTH ? depth + 1 : RW_MAX_DEPTH;
}

#endif
