/* A node's connections through shared memory, as a second source of events for its pool. */
#ifndef RW_COMMON_TRANSPORT_SHM_POLLER_H
#define RW_COMMON_TRANSPORT_SHM_POLLER_H

#include "common/threads/pool.h"
#include "common/transport/shm/doorbell.h"
#include "common/transport/shm/region.h"

typedef struct rw_switchboard rw_switchboard;

/* Embedded in a connection. */
typedef struct rw_plug {
  /* Does what there is to do, on the polling thread. False unplugs it, and it may be gone by then.
   */
  bool (*serve)(struct rw_plug *plug);
  struct rw_plug *next;
} rw_plug;

/* It takes nothing until it is opened. Free it with rw_switchboard_destroy, after the pool. */
rw_switchboard *rw_switchboard_create(rw_pool *pool);
void rw_switchboard_destroy(rw_switchboard *board);

/* The rest are safe from any thread, and under any lock. */

/* The region of its bell, which it makes on first use. */
RW_MUST_USE rw_status rw_switchboard_open(rw_switchboard *board, const rw_region **bell,
                                          rw_error *error);

/* `plug` is served at once, and after each ring of the bell. */
void rw_switchboard_plug(rw_switchboard *board, rw_plug *plug);

#endif
