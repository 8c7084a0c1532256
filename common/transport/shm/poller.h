/* A runtime's connections through shared memory, as a second source of events for its pool. */
#pragma once

#include "common/threads/pool.h"
#include "common/transport/shm/doorbell.h"
#include "common/transport/shm/memfd_region.h"

typedef struct rw_shm_poller rw_shm_poller;

/* Embedded in a connection. */
typedef struct rw_shm_client {
  /* Does what there is to do, on the polling thread. False removes the client, which may be freed
   * by then.
   */
  bool (*serve)(struct rw_shm_client *client);
  struct rw_shm_client *next;
} rw_shm_client;

/* It allocates no shared memory until it is opened. Free it with rw_shm_poller_destroy, after the
 * pool. */
rw_shm_poller *rw_shm_poller_create(rw_pool *pool);
void rw_shm_poller_destroy(rw_shm_poller *poller);

/* The rest are safe from any thread, and under any lock. */

/* The region of its doorbell, which it makes on first use. */
RW_MUST_USE rw_status rw_shm_poller_open(rw_shm_poller *poller, const rw_region **doorbell,
                                         rw_error *error);

/* `client` is served at once, and after each signal of the doorbell. */
void rw_shm_poller_add(rw_shm_poller *poller, rw_shm_client *client);
