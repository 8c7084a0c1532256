/* How the processes on a host tell one of them that there is something to read. Each has one
 * doorbell, for all its peers, in a region of its own. One thread at a time listens to it. */
#pragma once

#include <stdatomic.h>

#include "common/base/clock.h"

typedef struct rw_doorbell {
  _Atomic uint32_t signalled;
  /* Only the listener changes this, so a peer that stops in mid-ring keeps no other from waking it.
   */
  _Atomic uint32_t sleeping;
} rw_doorbell;

enum { RW_DOORBELL_SIZE = 4096 };

/* What was stored before this is seen by the listener that hears it. */
void rw_doorbell_signal(rw_doorbell *doorbell);

/* Whether it has rung since the last time that this said so. It sleeps until `deadline`, unless
 * that is 0, and may return early. */
bool rw_doorbell_wait(rw_doorbell *doorbell, rw_time deadline);
