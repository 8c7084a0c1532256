/* Replaces the clock and the timers in a program that links this, and has one thread. An rw_timers
 * may then be NULL. */
#pragma once

#include "common/threads/timers.h"

/* Lets `span` pass, and fires the timers that are due, each at its deadline. */
void simulated_time_advance(rw_time span);

/* Starts the clock anew. Returns how many timers were still armed, and forgets them. */
size_t simulated_time_reset(void);
