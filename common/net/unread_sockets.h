/* Whether a peer's bytes wait unread in one of this process's sockets. If so, its silence is our
 * own doing: the polling thread is behind. gRPC does not show its descriptors, so they are known by
 * their addresses. */
#pragma once

#include "common/base/clock.h"
#include "common/base/map.h"
#include "common/base/mutex.h"
#include "common/net/address.h"

/* Start from {0}, initialize `lock`, and free it with rw_unread_sockets_clear. */
typedef struct rw_unread_sockets {
  rw_mutex lock;
  rw_map peers;
  rw_time valid_until;
} rw_unread_sockets;

void rw_unread_sockets_clear(rw_unread_sockets *sockets);

/* It looks at every descriptor, at most four times a second, so ask only about a silent peer. */
bool rw_unread_sockets_has(rw_unread_sockets *sockets, const rw_address *peer);
