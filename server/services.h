/* The gRPC services through which requests reach the dispatcher. */
#pragma once

#include "server/dispatch.h"

/* Replies to one caller, the open calls of one rw_call_queue, and the requests of all stock clients
 * may each take this many times `queue_bytes`. */
enum { RW_BACKLOG_WINDOWS = 4 };

/* RpcBaseService, for stock clients. */
void rw_base_service_attach(rw_server *server);

/* rankwire.v1.Peer, the fast path. */
void rw_peer_service_attach(rw_server *server);

/* Whether the worker `name` of that incarnation is still one of ours. */
RW_MUST_USE rw_status rw_peer_check_member(const rw_worker_table *workers, const char *name,
                                           uint64_t incarnation, rw_error *error);

/* With the server's lock. Ends a member's broken connection if that worker will not come back. */
void rw_peer_close_if_left(rw_origin *origin);
