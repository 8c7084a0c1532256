/* An agent's communicators, and what reaches them from outside. */
#ifndef RW_AGENT_GPU_COMM_H
#define RW_AGENT_GPU_COMM_H

#include <rankwire/nccl.h>

#include "common/membership/worker_table.h"
#include "common/rpc/pool.h"

/* Those that have a watchdog. Start from {0}, and initialize `lock`. */
typedef struct rw_comms {
  pthread_mutex_t lock;
  LIST_HEAD(, rw_comm) list;
} rw_comms;

/* A worker is LOST or COMPLETED. Safe under any lock, so no handler or callback can delay it. */
void rw_comms_member_gone(rw_comms *comms, const rw_worker_row *row);

/* The handler of RW_RING_BROKEN_FUNCTION, whose context is the rw_comms. */
void rw_comms_handle_broken(rw_call *call, void *context);

#endif
