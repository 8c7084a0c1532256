/* How our gRPC channels and servers are tuned. */
#pragma once

#include "common/grpc/accept_hook.h"
#include "common/grpc/stream.h"

/* A channel with a connection of its own, made when its first call starts. */
grpc_channel *rw_channel_create(const rw_runtime *runtime, const rw_dial *dial);

typedef struct rw_port_limits {
  size_t max_message;
  int connections;
  rw_accept_hook *on_accept; /* which keeps to `connections` */
  bool shared;               /* by tenants, whose streams should each be able to hold little */
} rw_port_limits;

grpc_server *rw_grpc_server_create(const rw_runtime *runtime, const rw_port_limits *limits);
