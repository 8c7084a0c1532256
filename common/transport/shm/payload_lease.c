/* Received payloads that still lie in the peer's payload arena. Releasing one ends its lease, and
 * lets the peer reuse the block. */
#include <sys/mman.h>

#include "common/base/buffer.h"
#include "common/transport/shm/segment_internal.h"

typedef struct rw_payload_lease {
  rw_shm_segment *segment;
  uint8_t *memory;
  size_t slot;
  size_t offset; /* in the region */
  size_t size;
  bool forked;   /* it is mapped privately */
  bool released; /* by this process; a child may still hold it */
  LIST_ENTRY(rw_payload_lease) leases;
} rw_payload_lease;

/* A received payload must behave in a fork as any other memory does. Mapped privately, and not
 * written by its sender until the last child has let go of it, it does. */
void rw_payload_leases_before_fork(rw_shm_segment *segment) {
  LIST_EACH (lease, &segment->leases, leases) {
    if (!lease->forked) {
      lease->forked = true;
      rw_region_make_private(&segment->region, lease->offset, lease->size);
    }
  }
}

static void end_lease(rw_payload_lease *lease) {
  RW_ASSERT_HELD(&rw_shm_lock);
  rw_shm_segment *segment = lease->segment;
  LIST_REMOVE(lease, leases);
  if (segment->closed) {
    rw_shm_discard(segment, lease->offset, lease->size);
  }
  segment->in->lent[lease->slot] = 0;
  segment->references--;
  free(lease);
}

static rw_payload_lease *find_returned(const rw_shm_segment *segment) {
  rw_payload_lease *lease = LIST_FIRST(&segment->leases);
  while (lease != NULL &&
         // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): one that has ended is off the list.
         (!lease->released || rw_region_is_held(&segment->region, lease->offset, lease->size))) {
    lease = LIST_NEXT(lease, leases);
  }
  return lease;
}

bool rw_payload_leases_collect(rw_shm_segment *segment, bool act) {
  bool any = find_returned(segment) != NULL;
  for (rw_payload_lease *lease = NULL; act && (lease = find_returned(segment)) != NULL;) {
    end_lease(lease);
  }
  return any;
}

void rw_payload_leases_sweep(rw_shm_segment *segment) {
  RW_ASSERT_HELD(&rw_shm_lock);
  for (size_t at = segment->in_arena, end = at + RW_SHM_ARENA_SIZE; at < end;) {
    size_t gap_end = end;
    size_t next = end;
    LIST_EACH (lease, &segment->leases, leases) {
      if (lease->offset >= at && lease->offset < gap_end) {
        gap_end = lease->offset;
        next = gap_end + lease->size;
      }
    }
    rw_shm_discard(segment, at, gap_end - at);
    at = next;
  }
}

static void give_back(void *context) {
  rw_payload_lease *lease = context;
  rw_shm_segment *segment = lease->segment;
  rw_lock(&rw_shm_lock);
  segment->references++;
  if (rw_shm_is_inherited(segment)) {
    munmap(lease->memory, lease->size);
    LIST_REMOVE(lease, leases);
    segment->references--;
    free(lease);
  } else if (lease->forked) {
    rw_region_make_shared(&segment->region, lease->offset, lease->size);
    lease->released = true;
    rw_payload_leases_collect(segment, true);
  } else {
    end_lease(lease);
  }
  rw_shm_unref_and_unlock(segment);
}

rw_buffer *rw_shm_borrow(rw_shm_segment *segment, uint64_t token, const size_t *sizes,
                         size_t count) {
  size_t slot = token % RW_PAGE;
  size_t offset = token - slot;
  size_t size = rw_round_up(rw_buffer_room(sizes, count), RW_PAGE);
  if (size == 0 || slot >= RW_SHM_SLOTS || offset > RW_SHM_ARENA_SIZE ||
      size > RW_SHM_ARENA_SIZE - offset) {
    return NULL;
  }
  rw_payload_lease *lease = RW_NEW(rw_payload_lease);
  *lease = (rw_payload_lease){
      .segment = segment, .slot = slot, .offset = segment->in_arena + offset, .size = size};
  lease->memory = segment->region.memory + lease->offset;
  rw_lock(&rw_shm_lock);
  segment->references++;
  LIST_INSERT_HEAD(&segment->leases, lease, leases);
  rw_unlock(&rw_shm_lock);
  rw_buffer *payload = rw_buffer_over(lease->memory, sizes, count, give_back, lease);
  if (payload == NULL) {
    give_back(lease);
  }
  segment->in->borrowed += rw_buffer_size(payload);
  return payload;
}
