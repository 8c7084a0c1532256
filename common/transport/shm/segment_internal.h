/* What segment.c, payload_arena.c and payload_lease.c share. These functions need rw_shm_lock.
 * Those that discard memory release it meanwhile. */
#pragma once

#include "common/base/mutex.h"
#include "common/transport/shm/segment.h"

extern rw_mutex rw_shm_lock;

static inline size_t rw_round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/* Whether this is a forked child, to which only the payloads that it holds are left. */
static inline bool rw_shm_is_inherited(const rw_shm_segment *segment) {
  return segment->region.memory == NULL;
}

void rw_shm_unref_and_unlock(rw_shm_segment *segment);
void rw_shm_discard(const rw_shm_segment *segment, size_t offset, size_t size);

/* payload_arena.c: what we send. */

/* Discards the blocks that have been idle since `before`. Without `act` it only says whether there
 * are any. */
bool rw_payload_arena_trim(rw_shm_segment *segment, rw_time before, bool act);
/* Forgets the blocks that the peer holds. */
void rw_payload_arena_close(rw_shm_segment *segment);
bool rw_payload_arena_is_empty(const rw_shm_segment *segment);
void rw_payload_arenas_forget(void);

/* payload_lease.c: what we have received. */

void rw_payload_leases_before_fork(rw_shm_segment *segment);
/* Gives back what forked children no longer hold. The caller has a reference. `act` is as
 * above. */
bool rw_payload_leases_collect(rw_shm_segment *segment, bool act);
/* Discards all of the peer's payload arena but the leases. */
void rw_payload_leases_sweep(rw_shm_segment *segment);
