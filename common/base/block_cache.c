/* A fixed array of atomic slots that holds freed blocks for up to a second. */
#include "common/base/block_cache.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

typedef struct block {
  size_t mapped;
  rw_time given;
  _Alignas(64) char data[];
} block;

static const size_t cache_limit = 256 * RW_MIB;

/* A thread owns a block from the moment that it empties the block's slot. */
static _Atomic(block *) slots[64];
static atomic_size_t cached_bytes;
static atomic_bool enabled;

static block *claim(size_t slot) {
  block *found = slots[slot] == NULL ? NULL : atomic_exchange(&slots[slot], NULL);
  if (found != NULL) {
    cached_bytes -= found->mapped;
  }
  return found;
}

static void keep(block *spare) {
  size_t mapped = spare->mapped;
  if (atomic_fetch_add(&cached_bytes, mapped) + mapped <= cache_limit && enabled) {
    for (size_t slot = 0; slot < RW_COUNT(slots); slot++) {
      block *empty = NULL;
      if (slots[slot] == NULL && atomic_compare_exchange_strong(&slots[slot], &empty, spare)) {
        return;
      }
    }
  }
  cached_bytes -= mapped;
  munmap(spare, mapped);
}

void *rw_block_take(size_t size) {
  if (size > SIZE_MAX / 4) {
    return NULL;
  }
  size_t needed = sizeof(block) + size;
  for (size_t slot = 0; slot < RW_COUNT(slots); slot++) {
    block *spare = claim(slot);
    if (spare == NULL) {
      continue;
    }
    if (spare->mapped >= needed && spare->mapped <= 2 * needed) {
      return spare->data;
    }
    keep(spare);
  }
  block *fresh = mmap(NULL, needed, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == MAP_FAILED) {
    return NULL;
  }
  (void)madvise(fresh, needed, MADV_HUGEPAGE);
  fresh->mapped = needed;
  return fresh->data;
}

void rw_block_give(void *data) {
  block *spare = RW_CONTAINER(data, block, data);
  spare->given = rw_now();
  keep(spare);
}

static void unmap_older_than(rw_time instant) {
  for (size_t slot = 0; slot < RW_COUNT(slots); slot++) {
    block *spare = claim(slot);
    if (spare != NULL && spare->given < instant) {
      munmap(spare, spare->mapped);
    } else if (spare != NULL) {
      keep(spare);
    }
  }
}

void rw_block_cache_trim(void) { unmap_older_than(rw_now() - RW_SECOND); }

void rw_block_cache_enable(bool enable) {
  enabled = enable;
  if (!enable) {
    unmap_older_than(RW_NEVER);
  }
}
