/* How our gRPC channels and servers are tuned. */
#ifndef RW_COMMON_RPC_CHANNEL_H
#define RW_COMMON_RPC_CHANNEL_H

#include "common/rpc/node.h"

/* A channel with a connection of its own, made when its first call starts. */
grpc_channel *rw_channel_create(const rw_node *node, const rw_address *address,
                                rw_expected_server expected);

/* Refuses a message past `max_message` bytes before it buffers it. */
grpc_server *rw_grpc_server_create(const rw_node *node, size_t max_message);

#endif
