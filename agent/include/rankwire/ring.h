/* Handing out the ids from which a collective library makes its communicators.
 *
 * A ring is identified by its id, its members and its root together, so groups that share no member
 * may use one id. Within a generation, each member's n-th exchange for a ring matches the others'
 * n-th. Different rings do not wait for each other, and the root waits for nobody.
 * RW_DEFAULT_TIMEOUT is the join timeout.
 *
 *   RW_DEADLINE_EXCEEDED    the root has not begun. The next exchange takes this one's place.
 *   RW_WORKER_LOST          `ranks` are members, and lost.
 *   RW_UNAVAILABLE          the root has left.
 *   RW_ABORTED              the root is regrouping, or the job has regrouped. */
#ifndef RANKWIRE_RING_H
#define RANKWIRE_RING_H

#include <rankwire/agent.h>

enum { RW_MAX_RING_IDS = 1024 };

/* Every member must give the same. */
typedef struct rw_ring {
  int32_t id;
  const rw_rank *ranks; /* the members, in the ring's order; NULL for the whole job */
  size_t size;          /* of `ranks` */
  rw_rank root;         /* a rank of the job; RW_NO_RANK for the first member */
} rw_ring;

static inline rw_ring rw_ring_of_all(int32_t id) {
  rw_ring ring = {id, NULL, 0, RW_NO_RANK};
  return ring;
}

static inline rw_ring rw_ring_of(int32_t id, const rw_rank *ranks, size_t size) {
  rw_ring ring = {id, ranks, size, RW_NO_RANK};
  return ring;
}

/* The segments of `*ids`, which the caller owns, are those of the root's `own`: at most
 * RW_MAX_RING_IDS of any size, and `max_value` bytes together. The others' `own` is ignored. */
RW_API RW_MUST_USE rw_status rw_ring_share_ids(rw_agent *agent, rw_ring ring, rw_buffer *own,
                                               double timeout, rw_buffer **ids, rw_error *error);

#endif
