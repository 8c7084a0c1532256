/* Frames through shared memory, between two processes of one user on one host.
 *
 * The gRPC stream stays: it has proved who the peer is, and its end is the end of the connection.
 * The caller offers a segment in its hello. A server that can open it answers with an empty
 * message, and from then on both use the segment. Any other first message declines it. */
#pragma once

#include "common/transport/shm/memfd_region.h"
#include "common/transport/shm/poller.h"
#include "common/transport/transport.h"

typedef struct rw_shm_offer {
  rw_region_name segment;
  rw_region_name doorbell;
} rw_shm_offer;

/* A caller's. NULL where shared memory cannot be had. Give it the stream's transport with
 * rw_shm_transport_attach, before the start. */
rw_transport *rw_shm_transport_offer(rw_shm_poller *poller, rw_shm_offer *offer);
void rw_shm_transport_attach(rw_transport *transport, rw_transport *stream);

/* Whether the server took the offer, and we could not follow. Dial again without one. */
bool rw_shm_transport_failed(const rw_transport *transport);

/* A server's. It takes over `stream`, and is that itself if the offer cannot be taken. */
rw_transport *rw_shm_transport_accept(rw_shm_poller *poller, const rw_shm_offer *offer,
                                      rw_transport *stream);
