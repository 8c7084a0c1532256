/* A port: it accepts gRPC calls, authorizes them, and hands each to its method's service. */
#ifndef RW_SERVER_LISTENER_H
#define RW_SERVER_LISTENER_H

#include "common/rpc/node.h"
#include "server/access.h"

typedef struct rw_listener rw_listener;

/* An authorized call, of which no message has been read. Borrowed, but for `call`. */
typedef struct rw_incoming {
  grpc_call *call;
  rw_method method;
  rw_identity caller;
  rw_time deadline;
  const grpc_metadata_array *metadata;
} rw_incoming;

/* Runs on the polling thread, and takes over `incoming->call`. */
typedef void (*rw_service_fn)(void *context, const rw_incoming *incoming);

/* Free it with rw_listener_destroy. */
rw_listener *rw_listener_create(rw_node *node);

/* Before the start. The largest `max_message` of a listener's routes holds for all of them. */
void rw_listener_route(rw_listener *listener, rw_method method, size_t max_message,
                       rw_service_fn service, void *context);

/* Port 0 takes any, and `address` then gets it. After a failure it may be tried again. */
RW_MUST_USE rw_status rw_listener_start(rw_listener *listener, rw_address *address,
                                        rw_error *error);

/* Time enough for last answers to leave, and too little for a frozen peer to hold up an exit. */
#define RW_LISTENER_FAREWELL (200 * RW_MILLISECOND)

/* Closes the port, lets the calls end until `deadline`, and cancels the rest. When it returns,
 * no call will be accepted, but the last events of some streams may still be to come. */
void rw_listener_destroy(rw_listener *listener, rw_time deadline);

/* Empty if the call has no such key. */
upb_StringView rw_incoming_header(const rw_incoming *incoming, const char *key);

/* The IP address that the call came from. */
bool rw_incoming_origin(const rw_incoming *incoming, rw_address *address);

#endif
