/* Calls that have the same serial key run one at a time, and those of one caller in the order in
 * which they were announced. They wait here before their rw_call_queue. All need the server's lock.
 */
#pragma once

#include "server/dispatch.h"

/* The call has just been announced, and its request may be yet to come. */
void rw_serial_join(rw_call *call, uint64_t key);

/* Gives the turn to the first call that can take it, and returns that. NULL if there is none, or
 * another has the turn. */
rw_call *rw_serial_next(struct rw_serial_queue *queue);

/* Whether the call, which may have no key, is still waiting for its turn. */
bool rw_serial_is_waiting(const rw_call *call);

/* The call has had its turn, or wants none. Returns as rw_serial_next does. It does nothing to one
 * that has no key, or has left. */
rw_call *rw_serial_leave(rw_call *call);
