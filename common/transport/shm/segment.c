/* Opening, trimming and closing a segment, which outlives its connection while a payload lies in
 * it. */
#include <sys/resource.h>

#include "common/base/error.h"
#include "common/transport/shm/segment_internal.h"

#define FIRST_ARENA (2 * RW_MIB)
_Static_assert(sizeof(rw_shm_layout) <= FIRST_ARENA, "the payload arenas follow the FIFOs");

static const rw_time idle_lifetime = 2 * RW_SECOND;

rw_mutex rw_shm_lock = RW_MUTEX(RW_LOCK_SEGMENTS);
static LIST_HEAD(, rw_shm_segment) segments;

static void before_fork(void) {
  rw_lock(&rw_shm_lock);
  LIST_EACH (segment, &segments, segments) {
    rw_payload_leases_before_fork(segment);
  }
}

static void in_parent(void) { rw_unlock(&rw_shm_lock); }

static void in_child(void) {
  LIST_INIT(&segments);
  rw_payload_arenas_forget();
  rw_unlock(&rw_shm_lock);
}

RW_AT_FORK(RW_LOCK_SEGMENTS, before_fork, in_parent, in_child)

rw_status rw_shm_open(const rw_region_name *name, rw_shm_segment **segment, rw_error *error) {
  const size_t size = FIRST_ARENA + (2 * RW_SHM_ARENA_SIZE);
  /* A few connections would take all the address space that the program was allowed. */
  struct rlimit limit = {0};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) {
    return rw_fail(error, RW_UNAVAILABLE, "cannot use shared memory under `ulimit -v`");
  }
  rw_shm_segment *opened = RW_NEW(rw_shm_segment);
  rw_status status = name == NULL ? rw_region_create(&opened->region, size, error)
                                  : rw_region_open(&opened->region, name, size, error);
  size_t ours = name != NULL;
  status = status == RW_OK ? rw_region_hold(&opened->region, ours, error) : status;
  if (status != RW_OK) {
    rw_region_close(&opened->region);
    free(opened);
    return status;
  }
  opened->references = 1;
  opened->memory = (rw_shm_layout *)opened->region.memory;
  opened->out = &opened->memory->directions[ours];
  opened->in = &opened->memory->directions[1 - ours];
  opened->out_arena = FIRST_ARENA + (ours * RW_SHM_ARENA_SIZE);
  opened->in_arena = FIRST_ARENA + ((1 - ours) * RW_SHM_ARENA_SIZE);
  rw_lock(&rw_shm_lock);
  LIST_INSERT_HEAD(&segments, opened, segments);
  rw_unlock(&rw_shm_lock);
  *segment = opened;
  return RW_OK;
}

void rw_shm_unref_and_unlock(rw_shm_segment *segment) {
  bool last = --segment->references == 0;
  if (last && !rw_shm_is_inherited(segment)) {
    LIST_REMOVE(segment, segments);
  }
  rw_unlock(&rw_shm_lock);
  if (last) {
    rw_region_close(&segment->region);
    free(segment);
  }
}

void rw_shm_discard(const rw_shm_segment *segment, size_t offset, size_t size) {
  rw_unlock(&rw_shm_lock);
  rw_region_discard(&segment->region, offset, size);
  rw_lock(&rw_shm_lock);
}

void rw_shm_close(rw_shm_segment *segment) {
  rw_lock(&rw_shm_lock);
  segment->closed = true;
  rw_payload_arena_close(segment);
  rw_shm_unref_and_unlock(segment);
}

/* Whether the peer has died and left its blocks allocated, which one payload that we keep would
 * pin. Each end locks one byte of the region while it has it open, which shows that it lives. */
static bool needs_sweep(const rw_shm_segment *segment) {
  return segment->closed && !segment->swept && rw_payload_arena_is_empty(segment) &&
         !rw_region_is_held(&segment->region, 0, 2) &&
         !rw_region_is_held(&segment->region, segment->out_arena, RW_SHM_ARENA_SIZE);
}

/* Returns whether there is, or was, anything to discard. */
static bool trim(rw_shm_segment *segment, bool act) {
  bool sweeps = needs_sweep(segment);
  if (sweeps && act) {
    segment->swept = true;
    rw_shm_discard(segment, segment->out_arena, RW_SHM_ARENA_SIZE);
    rw_payload_leases_sweep(segment);
  }
  bool returns = rw_payload_leases_collect(segment, act);
  return rw_payload_arena_trim(segment, rw_now() - idle_lifetime, act) || sweeps || returns;
}

bool rw_shm_needs_trim(void) {
  bool any = false;
  rw_lock(&rw_shm_lock);
  LIST_EACH (segment, &segments, segments) {
    any |= trim(segment, false);
  }
  rw_unlock(&rw_shm_lock);
  return any;
}

/* The list may change while memory is discarded, so each segment is looked for afresh. */
void rw_shm_trim(void) {
  for (;;) {
    rw_lock(&rw_shm_lock);
    rw_shm_segment *segment = LIST_FIRST(&segments);
    while (segment != NULL && !trim(segment, false)) {
      segment = LIST_NEXT(segment, segments);
    }
    if (segment == NULL) {
      rw_unlock(&rw_shm_lock);
      return;
    }
    segment->references++;
    trim(segment, true);
    rw_shm_unref_and_unlock(segment);
  }
}
