/* Works out the nesting depth of a new call. */
#include "common/threads/nesting.h"

#include <stdatomic.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

/* The limit on a guessed depth (see rw_nesting_call_depth). Without it, two workers that keep each
 * other busy would raise each other's guesses until no limit on open calls applied. */
static const unsigned deepest_guess = 4;

_Thread_local rw_nesting rw_this_nesting;

static atomic_int open_calls[RW_DEPTHS];

void rw_nesting_count_open(unsigned depth, int change) {
  atomic_fetch_add_explicit(&open_calls[depth], change, memory_order_relaxed);
}

unsigned rw_nesting_open_levels(void) {
  unsigned levels = RW_DEPTHS;
  while (levels > 0 && open_calls[levels - 1] == 0) {
    levels--;
  }
  return levels;
}

/* A thread that runs no handler may be working for one, as an executor's does. So it is taken to
 * work for the deepest. Only the main thread's asynchronous calls are not: those are the usual
 * source of a backlog, which the others must be able to pass. */
unsigned rw_nesting_call_depth(bool blocking) {
  if (rw_this_nesting.depth > 0) {
    return rw_this_nesting.depth;
  }
  unsigned levels = rw_nesting_open_levels();
  return levels == 0 || (!blocking && rw_thread_id() == getpid()) ? 0
                                                                  : RW_MIN(levels, deepest_guess);
}
