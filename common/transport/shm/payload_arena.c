/* Writing a large payload into shared memory: finding a block in our payload arena, copying the
 * payload there, and lending it to the peer. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/buffer.h"
#include "common/transport/shm/segment_internal.h"

/* From Linux 5.14. An older kernel refuses it, and the copy then takes the page faults. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* What all of a process's payload arenas may hold, and how much of one may lie idle while it grows.
 */
static const size_t process_limit = 4 * RW_GIB;
static const size_t idle_limit = 256 * RW_MIB;
/* Past this much that the peer has not picked up, payloads go through the FIFO in chunks. */
static const size_t unread_limit = 128 * RW_MIB;
/* A larger payload is written through the descriptor, so that it never counts as the sender's. */
static const size_t mapped_limit = 96 * RW_MIB;
/* A write holds the file's lock, which the peer may need. */
static const size_t write_step = 4 * RW_MIB;

static size_t total_size; /* the bytes of all our blocks */

void rw_payload_arenas_forget(void) { total_size = 0; }

static size_t slot_of(const rw_block *block) { return (size_t)(block - block->segment->blocks); }

static bool is_idle(const rw_block *block) {
  return block->size > 0 && !block->staged && !block->segment->out->lent[slot_of(block)];
}

static void forget(rw_block *block) {
  RW_ASSERT_HELD(&rw_shm_lock);
  total_size -= block->size;
  block->size = 0;
  block->staged = false;
}

static void discard(rw_block *block) {
  block->staged = true;
  rw_shm_discard(block->segment, block->segment->out_arena + block->offset, block->size);
  forget(block);
}

bool rw_payload_arena_trim(rw_shm_segment *segment, rw_time before, bool act) {
  RW_ASSERT_HELD(&rw_shm_lock);
  rw_time now = rw_now();
  bool any = false;
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHM_SLOTS; block++) {
    if (!is_idle(block)) {
      block->used = now;
    } else if (block->used < before) {
      any = true;
      if (act) {
        discard(block);
      }
    }
  }
  return any;
}

void rw_payload_arena_close(rw_shm_segment *segment) {
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHM_SLOTS; block++) {
    if (block->size > 0 && !block->staged) {
      (is_idle(block) ? discard : forget)(block);
    }
  }
}

bool rw_payload_arena_is_empty(const rw_shm_segment *segment) {
  size_t slot = 0;
  while (slot < RW_SHM_SLOTS && segment->blocks[slot].size == 0) {
    slot++;
  }
  return slot == RW_SHM_SLOTS;
}

/* The one used last is the likeliest to be in a cache. */
static rw_block *find_idle(rw_shm_segment *segment, size_t size, size_t *idle_bytes) {
  rw_block *best = NULL;
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHM_SLOTS; block++) {
    if (is_idle(block)) {
      *idle_bytes += block->size;
      bool fits = block->size >= size && block->size <= 2 * size;
      best = fits && (best == NULL || block->used > best->used) ? block : best;
    }
  }
  return best;
}

static rw_block *add_block(rw_shm_segment *segment, size_t size) {
  RW_ASSERT_HELD(&rw_shm_lock);
  rw_block *vacant = NULL;
  size_t offset = 0;
  for (bool moved = true; moved;) {
    moved = false;
    for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHM_SLOTS; block++) {
      vacant = vacant == NULL && block->size == 0 ? block : vacant;
      if (block->size > 0 && block->offset < offset + size &&
          offset < block->offset + block->size) {
        offset = block->offset + block->size;
        moved = true;
      }
    }
  }
  if (vacant == NULL || offset + size > RW_SHM_ARENA_SIZE || total_size + size > process_limit) {
    return NULL;
  }
  *vacant = (rw_block){.segment = segment, .offset = offset, .size = size};
  total_size += size;
  return vacant;
}

static rw_block *take_block(rw_shm_segment *segment, size_t size, bool *fresh) {
  size_t idle_bytes = 0;
  rw_lock(&rw_shm_lock);
  rw_block *block = find_idle(segment, size, &idle_bytes);
  *fresh = block == NULL;
  if (block == NULL && idle_bytes <= idle_limit) {
    block = add_block(segment, size);
  }
  if (block == NULL) {
    rw_payload_arena_trim(segment, RW_NEVER, true);
    block = add_block(segment, size);
  }
  if (block != NULL) {
    block->staged = true;
    block->used = rw_now();
    segment->references++;
  }
  rw_unlock(&rw_shm_lock);
  return block;
}

static void unstage(void *context) {
  rw_block *block = context;
  rw_shm_segment *segment = block->segment;
  rw_lock(&rw_shm_lock);
  block->staged = false;
  if (segment->closed && !rw_shm_is_inherited(segment)) {
    (is_idle(block) ? discard : forget)(block);
  }
  rw_shm_unref_and_unlock(segment);
}

static bool write_all(int descriptor, rw_bytes bytes, size_t offset) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t step = pwrite(descriptor, (const char *)bytes.data + done,
                          RW_MIN(bytes.size - done, write_step), (off_t)(offset + done));
    if (step <= 0) {
      return false;
    }
    done += (size_t)step;
  }
  return true;
}

static bool fill(const rw_block *block, const rw_buffer *payload, bool fresh) {
  const rw_region *region = &block->segment->region;
  size_t at = block->segment->out_arena + block->offset;
  bool mapped = block->size <= mapped_limit;
  /* A page that cannot be had is an error here, and would be SIGBUS in the copy. */
  if (fresh && mapped) {
    if (fallocate(region->name.descriptor, 0, (off_t)at, (off_t)block->size) != 0) {
      return false;
    }
    (void)madvise(region->memory + at, block->size, MADV_POPULATE_WRITE);
  }
  for (size_t i = 0; i < rw_buffer_count(payload); i++) {
    rw_bytes bytes = rw_buffer_segment(payload, i);
    if (mapped) {
      memcpy(region->memory + at, bytes.data, bytes.size);
    } else if (!write_all(region->name.descriptor, bytes, at)) {
      return false;
    }
    at += rw_round_up(bytes.size, RW_SEGMENT_ALIGNMENT);
  }
  return true;
}

rw_buffer *rw_shm_stage(rw_shm_segment *segment, const rw_buffer *payload) {
  size_t count = rw_buffer_count(payload);
  size_t *sizes = gpr_malloc(count * sizeof *sizes);
  for (size_t i = 0; i < count; i++) {
    sizes[i] = rw_buffer_segment(payload, i).size;
  }
  size_t size = rw_round_up(rw_buffer_room(sizes, count), RW_PAGE);
  bool fresh = false;
  bool fits =
      size <= RW_SHM_ARENA_SIZE / 2 && segment->lent - segment->out->borrowed <= unread_limit;
  rw_block *block = !fits ? NULL : take_block(segment, size, &fresh);
  rw_buffer *staged = NULL;
  if (block != NULL && fill(block, payload, fresh)) {
    staged = rw_buffer_over(segment->region.memory + segment->out_arena + block->offset, sizes,
                            count, unstage, block);
  }
  if (block != NULL && staged == NULL) {
    rw_lock(&rw_shm_lock);
    discard(block);
    rw_shm_unref_and_unlock(segment);
  }
  free(sizes);
  return staged;
}

bool rw_shm_lend(rw_shm_segment *segment, const rw_buffer *payload, uint64_t *token) {
  const rw_block *block = rw_buffer_context(payload, unstage);
  if (block == NULL || block->segment != segment) {
    return false;
  }
  segment->out->lent[slot_of(block)] = 1;
  segment->lent += rw_buffer_size(payload);
  *token = block->offset + slot_of(block);
  return true;
}
