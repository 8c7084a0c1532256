/* A port: it accepts gRPC calls, authorizes them, and hands each to its method's service. */
#pragma once

#include "common/grpc/stream.h"
#include "server/authorization.h"
#include "server/quota.h"

typedef struct rw_listener rw_listener;

/* An authorized call, of which no message has been read. Borrowed, but for `stream`. */
typedef struct rw_incoming {
  rw_stream *stream; /* not started */
  grpc_call *call;
  rw_method method;
  rw_identity caller;
  rw_certificate_id certificate; /* the caller's */
  rw_validity validity;          /* of that certificate */
  rw_time deadline;
  const grpc_metadata_array *metadata;
  rw_stream_observer *observer; /* whose `gone` runs when the call ends; may be NULL */
} rw_incoming;

/* Runs on the polling thread, and takes over `incoming->stream`. */
typedef void (*rw_service_fn)(void *context, const rw_incoming *incoming);

/* It serves renewals, health and reflection by itself. Free it with rw_listener_destroy. */
rw_listener *rw_listener_create(rw_runtime *runtime);

/* Before the start. The largest `max_message` of a listener's routes holds for all of them. */
void rw_listener_route(rw_listener *listener, rw_method method, size_t max_message,
                       rw_service_fn service, void *context);

/* What the caller's tenant uses of its quotas, borrowed. Runs on the polling thread. */
typedef rw_usage *(*rw_usage_fn)(void *context, const rw_identity *caller);

/* Before the start. The port then serves every tenant, not the runtime's own job alone, so its
 * services must check the job of each request. 0 `connections` allows as many as there are
 * descriptors. */
void rw_listener_share(rw_listener *listener, int connections, rw_usage_fn usage_of, void *context);

/* Port 0 takes any, and `address` then gets it. After a failure it may be tried again. */
RW_MUST_USE rw_status rw_listener_start(rw_listener *listener, rw_address *address,
                                        rw_error *error);

/* Health checks say NOT_SERVING from now on. Safe under any lock. */
void rw_listener_report_stopping(rw_listener *listener);

/* Time enough for last answers to leave, and too little for a frozen peer to hold up an exit. */
#define RW_LISTENER_GRACE (200 * RW_MILLISECOND)

/* Closes the port, lets the calls end until `deadline`, and cancels the rest. When it returns,
 * no call will be accepted, but the last events of some streams may still be to come. */
void rw_listener_destroy(rw_listener *listener, rw_time deadline);

/* Ends the call with `reason`, and records that. */
void rw_incoming_refuse(const rw_runtime *runtime, const rw_incoming *incoming,
                        const rw_error *reason);

/* The IP address that the call came from. */
bool rw_incoming_address(const rw_incoming *incoming, rw_address *address);
