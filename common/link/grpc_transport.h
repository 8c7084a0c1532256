/* The transport over rankwire.v1.Peer/Exchange. */
#ifndef RW_COMMON_LINK_GRPC_TRANSPORT_H
#define RW_COMMON_LINK_GRPC_TRANSPORT_H

#include "common/link/transport.h"
#include "common/rpc/stream.h"

/* Takes over a stream that has not been started. */
rw_transport *rw_grpc_transport_create(rw_stream *stream);

#endif
