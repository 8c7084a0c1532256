#include "common/shared/segment.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/buffer.h"
#include "common/base/error.h"

#define FIRST_SHELF (2 * RW_MIB)
_Static_assert(sizeof(rw_segment_memory) <= FIRST_SHELF, "the shelves follow the rings");

/* What all of a process's shelves may hold, and how much of one may lie idle while it grows. */
static const size_t process_limit = 4 * RW_GIB;
static const size_t idle_limit = 256 * RW_MIB;
/* A larger payload is written through the descriptor, so that it never counts as the sender's. */
static const size_t mapped_limit = 96 * RW_MIB;
static const rw_time idle_lifetime = 2 * RW_SECOND;

/* A payload on the peer's shelf that the program holds. */
typedef struct rw_loan {
  rw_segment *segment;
  size_t slot;
  size_t offset; /* in the region */
  size_t size;
  bool forked; /* a child may be reading it, so it never goes back */
  LIST_ENTRY(rw_loan) loans;
} rw_loan;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, rw_segment) segments;
static size_t shelved; /* the bytes of all our blocks */

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* A received payload must behave in a fork as any other memory does. Mapped privately, and never
 * written by its sender again, it does. */
static void before_fork(void) {
  pthread_mutex_lock(&lock);
  rw_segment *segment = NULL;
  rw_loan *loan = NULL;
  LIST_FOREACH (segment, &segments, segments) {
    LIST_FOREACH (loan, &segment->loans, loans) {
      if (!loan->forked) {
        loan->forked = true;
        segment->forked = true;
        (void)mmap(segment->region.memory + loan->offset, loan->size, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_FIXED, segment->region.name.descriptor, (off_t)loan->offset);
      }
    }
  }
}

static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  LIST_INIT(&segments);
  shelved = 0;
  pthread_mutex_unlock(&lock);
}

static void watch_forks(void) { (void)pthread_atfork(before_fork, in_parent, in_child); }

rw_status rw_segment_open(const rw_region_name *name, rw_segment **segment, rw_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  const size_t size = FIRST_SHELF + (2 * RW_SHELF_SIZE);
  rw_segment *opened = RW_NEW(rw_segment);
  rw_status status = name == NULL ? rw_region_create(&opened->region, size, error)
                                  : rw_region_open(&opened->region, name, size, error);
  if (status != RW_OK) {
    free(opened);
    return status;
  }
  size_t ours = name != NULL;
  opened->references = 1;
  opened->memory = (rw_segment_memory *)opened->region.memory;
  opened->out = &opened->memory->lanes[ours];
  opened->in = &opened->memory->lanes[1 - ours];
  opened->out_shelf = FIRST_SHELF + (ours * RW_SHELF_SIZE);
  opened->in_shelf = FIRST_SHELF + ((1 - ours) * RW_SHELF_SIZE);
  pthread_once(&once, watch_forks);
  pthread_mutex_lock(&lock);
  LIST_INSERT_HEAD(&segments, opened, segments);
  pthread_mutex_unlock(&lock);
  *segment = opened;
  return RW_OK;
}

static bool is_inherited(const rw_segment *segment) { return segment->region.memory == NULL; }

static void unref_and_unlock(rw_segment *segment) {
  bool last = --segment->references == 0;
  if (last && !is_inherited(segment)) {
    LIST_REMOVE(segment, segments);
  }
  pthread_mutex_unlock(&lock);
  if (last) {
    rw_region_close(&segment->region);
    free(segment);
  }
}

static size_t slot_of(const rw_block *block) { return (size_t)(block - block->segment->blocks); }

static bool is_idle(const rw_block *block) {
  return block->size > 0 && !block->staged && !block->segment->out->lent[slot_of(block)];
}

static void drop(rw_block *block, bool discard) {
  if (discard) {
    rw_region_discard(&block->segment->region, block->segment->out_shelf + block->offset,
                      block->size);
  }
  shelved -= block->size;
  block->size = 0;
}

/* The peer may have been killed, and one payload that we keep would then hold its whole shelf. */
static void empty_peers_shelf(const rw_segment *segment) {
  segment->in->abandoned = 1;
  if (segment->in->staged > 0 || segment->forked || LIST_EMPTY(&segment->loans)) {
    return;
  }
  for (size_t at = segment->in_shelf, end = at + RW_SHELF_SIZE; at < end;) {
    const rw_loan *next = NULL;
    const rw_loan *loan = NULL;
    LIST_FOREACH (loan, &segment->loans, loans) {
      next = loan->offset >= at && (next == NULL || loan->offset < next->offset) ? loan : next;
    }
    rw_region_discard(&segment->region, at, (next == NULL ? end : next->offset) - at);
    at = next == NULL ? end : next->offset + RW_MAX(next->size, (size_t)RW_PAGE);
  }
}

void rw_segment_close(rw_segment *segment) {
  pthread_mutex_lock(&lock);
  segment->closed = true;
  empty_peers_shelf(segment);
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHELF_SLOTS; block++) {
    if (block->size > 0 && !block->staged) {
      drop(block, is_idle(block));
    }
  }
  unref_and_unlock(segment);
}

static void drop_idle(rw_segment *segment, rw_time before) {
  rw_time now = rw_now();
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHELF_SLOTS; block++) {
    if (!is_idle(block)) {
      block->used = now;
    } else if (block->used < before) {
      drop(block, true);
    }
  }
}

void rw_segments_trim(void) {
  pthread_mutex_lock(&lock);
  rw_segment *segment = NULL;
  LIST_FOREACH (segment, &segments, segments) {
    drop_idle(segment, rw_now() - idle_lifetime);
  }
  pthread_mutex_unlock(&lock);
}

/* The one used last is the likeliest to be in a cache. */
static rw_block *find_idle(rw_segment *segment, size_t size, size_t *idle_bytes) {
  rw_block *best = NULL;
  for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHELF_SLOTS; block++) {
    if (is_idle(block)) {
      *idle_bytes += block->size;
      bool fits = block->size >= size && block->size <= 2 * size;
      best = fits && (best == NULL || block->used > best->used) ? block : best;
    }
  }
  return best;
}

static rw_block *add_block(rw_segment *segment, size_t size) {
  rw_block *vacant = NULL;
  size_t offset = 0;
  for (bool moved = true; moved;) {
    moved = false;
    for (rw_block *block = segment->blocks; block < segment->blocks + RW_SHELF_SLOTS; block++) {
      vacant = vacant == NULL && block->size == 0 ? block : vacant;
      if (block->size > 0 && block->offset < offset + size &&
          offset < block->offset + block->size) {
        offset = block->offset + block->size;
        moved = true;
      }
    }
  }
  if (vacant == NULL || offset + size > RW_SHELF_SIZE || shelved + size > process_limit) {
    return NULL;
  }
  *vacant = (rw_block){.segment = segment, .offset = offset, .size = size};
  shelved += size;
  return vacant;
}

static rw_block *take_block(rw_segment *segment, size_t size, bool *fresh) {
  size_t idle_bytes = 0;
  pthread_mutex_lock(&lock);
  rw_block *block = find_idle(segment, size, &idle_bytes);
  *fresh = block == NULL;
  if (block == NULL && idle_bytes <= idle_limit) {
    block = add_block(segment, size);
  }
  if (block == NULL) {
    drop_idle(segment, RW_NEVER);
    block = add_block(segment, size);
  }
  if (block != NULL) {
    block->staged = true;
    segment->out->staged++;
    block->used = rw_now();
    segment->references++;
  }
  pthread_mutex_unlock(&lock);
  return block;
}

static void unstage(void *context) {
  rw_block *block = context;
  rw_segment *segment = block->segment;
  pthread_mutex_lock(&lock);
  block->staged = false;
  if (!is_inherited(segment)) {
    segment->out->staged--;
    if (segment->closed) {
      drop(block, is_idle(block));
    }
  }
  unref_and_unlock(segment);
}

static bool write_all(int descriptor, rw_bytes bytes, size_t offset) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t step = pwrite(descriptor, (const char *)bytes.data + done, bytes.size - done,
                          (off_t)(offset + done));
    if (step <= 0) {
      return false;
    }
    done += (size_t)step;
  }
  return true;
}

static bool fill(const rw_block *block, const rw_buffer *payload, bool fresh) {
  const rw_region *region = &block->segment->region;
  size_t at = block->segment->out_shelf + block->offset;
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
    at += round_up(bytes.size, RW_SEGMENT_ALIGNMENT);
  }
  return true;
}

rw_buffer *rw_segment_stage(rw_segment *segment, const rw_buffer *payload) {
  size_t count = rw_buffer_count(payload);
  size_t *sizes = gpr_malloc(count * sizeof *sizes);
  for (size_t i = 0; i < count; i++) {
    sizes[i] = rw_buffer_segment(payload, i).size;
  }
  size_t size = round_up(rw_buffer_room(sizes, count), RW_PAGE);
  bool fresh = false;
  rw_block *block = size > RW_SHELF_SIZE / 2 ? NULL : take_block(segment, size, &fresh);
  rw_buffer *staged = NULL;
  if (block != NULL && !segment->out->abandoned && fill(block, payload, fresh)) {
    staged = rw_buffer_over(segment->region.memory + segment->out_shelf + block->offset, sizes,
                            count, unstage, block);
  }
  if (block != NULL && staged == NULL) {
    pthread_mutex_lock(&lock);
    block->staged = false;
    segment->out->staged--;
    drop(block, true);
    unref_and_unlock(segment);
  }
  free(sizes);
  return staged;
}

bool rw_segment_lend(rw_segment *segment, const rw_buffer *payload, uint64_t *token) {
  const rw_block *block = rw_buffer_context(payload, unstage);
  if (block == NULL || block->segment != segment) {
    return false;
  }
  segment->out->lent[slot_of(block)] = 1;
  *token = block->offset + slot_of(block);
  return true;
}

static void give_back(void *context) {
  rw_loan *loan = context;
  rw_segment *segment = loan->segment;
  pthread_mutex_lock(&lock);
  LIST_REMOVE(loan, loans);
  if (loan->forked && !is_inherited(segment)) {
    (void)madvise(segment->region.memory + loan->offset, loan->size, MADV_DONTNEED);
  } else if (!loan->forked) {
    if (segment->closed) {
      rw_region_discard(&segment->region, loan->offset, loan->size);
    }
    segment->in->lent[loan->slot] = 0;
  }
  unref_and_unlock(segment);
  free(loan);
}

rw_buffer *rw_segment_borrow(rw_segment *segment, uint64_t token, const size_t *sizes,
                             size_t count) {
  size_t slot = token % RW_PAGE;
  size_t offset = token - slot;
  size_t size = round_up(rw_buffer_room(sizes, count), RW_PAGE);
  if (slot >= RW_SHELF_SLOTS || offset > RW_SHELF_SIZE || size > RW_SHELF_SIZE - offset) {
    return NULL;
  }
  rw_loan *loan = RW_NEW(rw_loan);
  *loan = (rw_loan){
      .segment = segment, .slot = slot, .offset = segment->in_shelf + offset, .size = size};
  pthread_mutex_lock(&lock);
  segment->references++;
  LIST_INSERT_HEAD(&segment->loans, loan, loans);
  pthread_mutex_unlock(&lock);
  rw_buffer *payload =
      rw_buffer_over(segment->region.memory + loan->offset, sizes, count, give_back, loan);
  if (payload == NULL) {
    give_back(loan);
  }
  return payload;
}
