/* Large blocks of memory, kept for reuse: writing to fresh pages is several times slower than
 * writing to warm ones. Lock-free, so a forked child can still release its buffers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* At least `size` bytes, aligned to 64, or NULL. */
void *rw_block_take(size_t size);
void rw_block_give(void *data);

/* Unmaps the blocks that have lain unused for a second. */
void rw_block_cache_trim(void);

/* Blocks are kept only while the cache is enabled, that is, while somebody trims it. */
void rw_block_cache_enable(bool enable);
