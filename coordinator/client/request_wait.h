/* The words by which `rankwire status` and a trace show the wait for a request. */
#pragma once

#include "coordinator/client/request.h"

/* Sets `wait` from `request` and `id`. A request that only concerns another gets none. */
void rw_request_name_wait(rw_request *pending);
