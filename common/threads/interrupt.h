/* Letting a language binding end a thread's waits, as on Ctrl-C. An interrupted wait acts as if its
 * deadline had come, so what it was waiting for is withdrawn in the usual way. */
#pragma once

#include "common/base/clock.h"
#include "common/base/mutex.h"

/* It lives on the waiting thread's stack. */
typedef struct rw_interrupt {
  /* Asked every 50 ms of a wait, with no lock held, until it says yes. It may call the library. */
  bool (*check)(struct rw_interrupt *interrupt);
  struct rw_interrupt *outer;
  rw_time next_check; /* 0 before the first wait */
  rw_time grace_end;  /* 0 until it has said yes */
} rw_interrupt;

void rw_interrupt_push(rw_interrupt *interrupt, bool (*check)(rw_interrupt *));
/* Returns whether `check` said yes. */
bool rw_interrupt_pop(const rw_interrupt *interrupt);

bool rw_interrupted(void);

/* Whether `deadline` has come, or this thread has been interrupted. */
bool rw_overdue(rw_time deadline);

/* For rw_pool_wait: when to wake at the latest, and then, with `mutex`, whether to wait on. */
rw_time rw_interrupt_wake_time(rw_time deadline);
bool rw_interrupt_wait_on(rw_mutex *mutex, rw_time deadline);
