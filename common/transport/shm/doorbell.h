/* How peers on a host tell a runtime that there is something to read. Each runtime has one
 * doorbell, for all its peers, in a region of its own. One thread at a time waits on it. */
#pragma once

#include <stdatomic.h>

#include "common/base/clock.h"

typedef struct rw_doorbell {
  _Atomic uint32_t signalled;
  /* Only the waiter changes this, so a peer frozen while it signals blocks no other.
   */
  _Atomic uint32_t sleeping;
} rw_doorbell;

enum { RW_DOORBELL_SIZE = 4096 };

/* What was stored before this is visible to the thread that it wakes. */
void rw_doorbell_signal(rw_doorbell *doorbell);

/* Whether it has been signalled since this last returned true. It sleeps until `deadline`, unless
 * that is 0, and may return early. */
bool rw_doorbell_wait(rw_doorbell *doorbell, rw_time deadline);
