/* Runs the state machine of protocol.h on a real stream, timer and port prober. */
#pragma once

#include "common/grpc/message_fragments.h"
#include "coordinator/client/endpoints.h"
#include "coordinator/client/protocol.h"

/* Embedded in its owner. Start from {runtime, lock}. */
typedef struct rw_control_session {
  rw_runtime *runtime;
  rw_mutex *lock; /* the owner's, held for every call to `protocol` and every event from it */
  rw_protocol protocol;
  rw_endpoint_list *endpoints;
  rw_prober *prober;
  rw_timer timer;
  rw_stream *stream;      /* NULL between attempts */
  rw_fragments fragments; /* only the stream's events touch it */
  rw_task tls_check;
  char *tls_details;   /* gRPC's account of a dropped connection, while `tls_check` runs; or NULL */
  pthread_cond_t idle; /* the stream has closed, or the check has ended */
} rw_control_session;

/* `endpoints` is borrowed, and NULL if there is only the address in `hello`. */
void rw_control_session_start(rw_control_session *session, const rw_hello *hello,
                              rw_endpoint_list *endpoints, const rw_protocol_events *events);
/* Stops it, and frees what it holds. Call it without the lock. */
void rw_control_session_finish(rw_control_session *session);
