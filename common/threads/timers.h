/* A thread that runs timers. gRPC's C API has no alarm. */
#pragma once

#include <rankwire/error.h>

#include "common/base/clock.h"

typedef struct rw_timers rw_timers;

/* Embedded in its owner. Start from {.fire = ...}. */
typedef struct rw_timer {
  /* Runs on the timers' thread with no lock held, and must not block. */
  void (*fire)(struct rw_timer *timer);
  rw_time deadline;
  size_t slot; /* 0 while it is not armed */
} rw_timer;

/* Free it with rw_timers_destroy, which drops the timers that are still armed. */
RW_MUST_USE rw_status rw_timers_create(const char *thread_name, rw_timers **timers,
                                       rw_error *error);
void rw_timers_destroy(rw_timers *timers);

/* Arms `timer`, or moves its deadline. These two may be called under any lock. */
void rw_timer_start(rw_timers *timers, rw_timer *timer, rw_time deadline);
/* True if it was armed, so that it will not fire. */
bool rw_timer_stop(rw_timers *timers, rw_timer *timer);

/* Stops `timer` and waits for a `fire` that is under way, so hold no lock that `fire` takes. */
void rw_timer_finish(rw_timers *timers, rw_timer *timer);
