/* gRPC's standard services on one port: health checking and server reflection. */
#pragma once

#include "server/listener.h"

typedef struct rw_standard rw_standard;

enum { RW_STANDARD_MAX_REQUEST = 4096 };

/* Free it with rw_standard_destroy, after which the last of its calls may still be closing. */
rw_standard *rw_standard_create(void);
void rw_standard_destroy(rw_standard *standard);

/* Before the first call: the port routes `method`, and so has its service. */
void rw_standard_offer(rw_standard *standard, rw_method method);

/* The rw_service_fn of the health and reflection methods. `context` is the rw_standard. */
void rw_standard_serve(void *context, const rw_incoming *incoming);

/* Both are safe under any lock. The first turns every status to NOT_SERVING. The second does too,
 * and ends the calls, which their callers might keep open for ever. */
void rw_standard_report_stopping(rw_standard *standard);
void rw_standard_close(rw_standard *standard);
