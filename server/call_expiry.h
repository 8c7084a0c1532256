/* The open calls of a port. Each lasts as long as its caller's certificate, or the renewal that
 * it showed last, is neither expired, revoked nor without its root; see proto/pass.proto. */
#pragma once

#include "server/listener.h"

typedef struct rw_call_expiry rw_call_expiry;

/* Free it with rw_call_expiry_destroy, before `runtime`. Calls may still close after that. */
rw_call_expiry *rw_call_expiry_create(rw_runtime *runtime);
void rw_call_expiry_destroy(rw_call_expiry *expiry);

/* Fails if the certificate has expired since the connection was made. */
RW_MUST_USE rw_status rw_certificate_check_unexpired(time_t end, rw_error *error);

/* Tracks the call, whose stream has not started. It counts as an open call of `usage`, unless that
 * is NULL. */
void rw_call_expiry_track(rw_call_expiry *expiry, const rw_incoming *incoming, rw_usage *usage);

/* The service of RW_METHOD_RENEW, whose context is the rw_call_expiry. */
void rw_call_expiry_serve(void *context, const rw_incoming *incoming);
