/* Which of the process's sockets are ours. A forked child closes them: were it to keep them open,
 * no peer would detect its parent's death. gRPC does not show its descriptors, so they are known
 * by their addresses. */
#pragma once

#include <sys/queue.h>

#include "common/net/address.h"

typedef struct rw_socket_claim {
  LIST_ENTRY(rw_socket_claim) claims;
  rw_address address;
  bool listening; /* sockets bound to `address`; else those connected to it */
} rw_socket_claim;

/* `claim` is borrowed until it is dropped. */
void rw_sockets_claim(rw_socket_claim *claim);
void rw_sockets_drop(rw_socket_claim *claim);

void rw_sockets_before_fork(void);
void rw_sockets_after_fork(bool close_ours);
