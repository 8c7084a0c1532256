/* A callback for each connection that a gRPC server accepts. */
#pragma once

#include <grpc/grpc.h>
#include <grpc/support/sync.h>

/* Embedded in its owner. gRPC takes it for a grpc_socket_mutator, which has the first two members.
 */
typedef struct rw_accept_hook {
  const struct rw_mutator_methods *methods;
  gpr_refcount references;
  /* Runs before the handshake, and must neither block nor close `descriptor`. */
  void (*accepted)(struct rw_accept_hook *hook, int descriptor);
  void (*listening)(struct rw_accept_hook *hook, int descriptor); /* before it is bound */
  /* After the last reference, on any thread: gRPC's may outlast its server. */
  void (*destroy)(struct rw_accept_hook *hook);
} rw_accept_hook;

/* Set the three functions first. The caller gets one reference. */
void rw_accept_hook_init(rw_accept_hook *hook);
void rw_accept_hook_ref(rw_accept_hook *hook);
void rw_accept_hook_unref(rw_accept_hook *hook);

/* For grpc_server_create, which takes references of its own. */
grpc_arg rw_accept_hook_argument(rw_accept_hook *hook);
