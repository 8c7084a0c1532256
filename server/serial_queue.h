/* Calls that have the same serial key run one at a time, and those of one caller in the order in
 * which they were announced. They wait here before their rw_call_queue. All need the server's lock.
 */
#pragma once

#include "server/dispatch.h"

/* The call has just been announced, and its request may be yet to come. */
void rw_serial_join(rw_call *call, uint64_t key);

/* The call's request has come. Returns it if it has the turn now, or no key; or else NULL. */
rw_call *rw_serial_arrive(rw_call *call);

/* Whether the call, which may have no key, is still waiting for its turn. */
bool rw_serial_is_waiting(const rw_call *call);

/* The call has had its turn, or wants none. Returns the call that this gives the turn to; or NULL.
 * It does nothing to one that has no key, or has left. */
rw_call *rw_serial_leave(rw_call *call);
