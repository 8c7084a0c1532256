/* A runtime's port for bulk connections, and the threads that encrypt and decrypt on all of them.
 * Neither exists before the first large payload. */
#pragma once

#include "common/net/address.h"
#include "common/threads/timers.h"

typedef struct rw_bulk_poller rw_bulk_poller;

/* Free it with rw_bulk_poller_destroy, after every rw_bulk and before `timers`. */
rw_bulk_poller *rw_bulk_poller_create(rw_timers *timers);
void rw_bulk_poller_destroy(rw_bulk_poller *poller);

/* Where to listen once that is needed; port 0 takes any. NULL closes the port. */
void rw_bulk_poller_set_address(rw_bulk_poller *poller, const rw_address *address);

enum { RW_BULK_PROBLEM_SIZE = 160 };

/* Whether some large payloads go on a stream for want of bulk connections; and if so, why. */
bool rw_bulk_poller_problem(rw_bulk_poller *poller, char text[RW_BULK_PROBLEM_SIZE]);
