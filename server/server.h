/* The server's functions that only the library uses. */
#pragma once

#include <rankwire/server.h>

#include "common/net/host.h"
#include "server/listener.h"

/* Stop it before `runtime` is destroyed, and drop its reference afterwards. */
rw_server *rw_server_create_on(rw_runtime *runtime);
void rw_server_unref(rw_server *server);

/* For the library's own quick functions, which only workers may call. They take a callback's slot,
 * since every handler's may be held by one that is waiting for their effect. */
void rw_server_register_internal(rw_server *server, const char *function, rw_handler_fn handler,
                                 void *context);

/* Ends a registration, and waits for the handlers that are running. */
void rw_server_unregister(rw_server *server, const char *function);

/* Which certificate the caller showed when its stream opened. */
const rw_certificate_id *rw_call_certificate(const rw_call *call);

/* For a service that shares the port. */
rw_listener *rw_server_listener(rw_server *server);

/* Listens as `choice` says, and completes its ports. */
RW_MUST_USE rw_status rw_server_listen(rw_server *server, rw_host_choice *choice, rw_error *error);

/* Closes the streams, and cancels the calls, of callers that the table no longer has. */
void rw_server_drop_gone_workers(rw_server *server);

/* Cancels every call, and refuses all later ones, with `reason`. It does not block. */
void rw_server_fail_all(rw_server *server, const rw_error *reason);

/* How many calls from the job's workers are under way. Adds how many there have been to `*total`.
 */
size_t rw_server_activity(rw_server *server, uint64_t *total);
