/* The open calls of a port. Each lasts as long as its caller's certificate, or a renewal of it; see
 * proto/pass.proto. */
#ifndef RW_SERVER_CALL_EXPIRY_H
#define RW_SERVER_CALL_EXPIRY_H

#include "server/listener.h"

typedef struct rw_passes rw_passes;

/* Free it with rw_passes_destroy, before `node`. Calls may still close after that. */
rw_passes *rw_passes_create(rw_node *node);
void rw_passes_destroy(rw_passes *passes);

/* Fails if the certificate has expired since the connection was made. */
RW_MUST_USE rw_status rw_pass_check(time_t end, rw_error *error);

/* Escorts the stream, which has not started. It counts as an open call of `meter`, unless that is
 * NULL. */
void rw_passes_issue(rw_passes *passes, const rw_incoming *incoming, rw_meter *meter);

/* The service of RW_METHOD_RENEW, with the passes as its context. */
void rw_passes_serve(void *context, const rw_incoming *incoming);

#endif
