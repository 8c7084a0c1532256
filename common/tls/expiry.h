/* When the certificate at the other end of a call expires. */
#pragma once

#include <grpc/grpc.h>
#include <time.h>

#define RW_NO_EXPIRY ((time_t)INT64_MAX / 2)

/* RW_NO_EXPIRY without TLS. Safe from any thread. */
time_t rw_peer_expiry(grpc_call *call);
