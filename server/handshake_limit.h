/* The limit on the handshakes of each certificate that no call follows. It is not for each tenant,
 * or a leaked certificate could lock its tenant out even after it was replaced. */
#pragma once

#include "server/connection_limits.h"

typedef struct rw_handshake_limit rw_handshake_limit;

/* For a port that holds `capacity` connections; it reports through `limits`. It lasts as long as
 * `*verifier`, which is freed with grpc_tls_certificate_verifier_release. */
rw_handshake_limit *rw_handshake_limit_create(int capacity, rw_connection_limits *limits,
                                              grpc_tls_certificate_verifier **verifier);

/* `call` is the first of its connection, whose handshake then no longer counts. */
void rw_handshake_limit_refund(rw_handshake_limit *limit, grpc_call *call);
