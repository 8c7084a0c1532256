/* The limits on a port's connections. One with an open call is busy, and counts against its tenant.
 * Any other is idle, also during its handshake, and counts against its source address. Idle ones
 * are closed to make room; a busy one never is. Safe from any thread. */
#pragma once

#include "common/grpc/accept_hook.h"
#include "server/listener.h"

typedef struct rw_connection_limits rw_connection_limits;

/* For a port that holds `capacity` connections. Its hook has the references, one of them the
 * caller's, which rw_connection_limits_close gives up. After that `runtime` is not used. */
rw_connection_limits *rw_connection_limits_create(int capacity, const rw_runtime *runtime);
void rw_connection_limits_close(rw_connection_limits *limits);
rw_accept_hook *rw_connection_limits_hook(rw_connection_limits *limits);

/* The most that one tenant may have busy. */
int rw_connections_of_tenant(int capacity);

typedef struct rw_admission {
  /* Its `gone` is to be called when the call ends. NULL if the call is refused, or its connection
   * has closed. */
  rw_stream_observer *observer;
  bool first_call; /* of its connection; set for a refused call too */
} rw_admission;

/* Makes the call's connection busy, or fails with RW_RESOURCE_EXHAUSTED. `usage` is NULL unless the
 * port is shared. */
RW_MUST_USE rw_status rw_connection_limits_admit(rw_connection_limits *limits,
                                                 const rw_incoming *incoming, rw_usage *usage,
                                                 rw_admission *admission, rw_error *error);

/* Counts a connection of `holder` that is closed before any call, and now and then logs it. */
void rw_connection_limits_report(rw_connection_limits *limits, const rw_identity *holder,
                                 const rw_certificate_id *certificate, const rw_error *reason);
