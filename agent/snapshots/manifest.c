/* Lays a value out as an image, and divides that into blocks. */
#include "agent/snapshots/manifest.h"

#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/memory.h"

/* Its manifest has 32 MiB on the wire. */
static const uint64_t max_size = 1024 * (uint64_t)RW_GIB;

static uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

static void place(rw_manifest *manifest, uint32_t index, uint64_t size, uint64_t alignment) {
  manifest->segments[index] = (rw_segment_place){manifest->extent, size, manifest->block_count};
  for (uint64_t at = 0; at < size; at += RW_BLOCK_SIZE) {
    manifest->blocks[manifest->block_count++] =
        (rw_block){manifest->extent + at, (uint32_t)RW_MIN(size - at, (uint64_t)RW_BLOCK_SIZE),
                   index, manifest->id};
  }
  manifest->extent += round_up(size, alignment);
}

/* Returns the sum of the sizes, or something above `max_size`. */
static uint64_t measure(const uint64_t *sizes, size_t count, size_t *blocks) {
  uint64_t total = 0;
  *blocks = 0;
  for (size_t i = 0; i < count && total <= max_size; i++) {
    total += RW_MIN(sizes[i], max_size + 1);
    *blocks += round_up(sizes[i], RW_BLOCK_SIZE) / RW_BLOCK_SIZE;
  }
  return total;
}

/* The large segments come first, so that they stay in place when a pickle grows by a byte. */
static rw_status lay_out(uint64_t id, const uint64_t *sizes, size_t count, rw_manifest **made,
                         rw_error *error) {
  size_t blocks = 0;
  uint64_t total = measure(sizes, count, &blocks);
  if (total > max_size || count > RW_MAX_SEGMENTS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "a snapshot has at most 1 TiB, in %d segments: use several names",
                   RW_MAX_SEGMENTS);
  }
  rw_manifest *manifest =
      malloc(sizeof *manifest + (blocks * sizeof(rw_block)) + (count * sizeof(rw_segment_place)));
  if (manifest == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory for the list of its blocks");
  }
  *manifest = (rw_manifest){id, total, .segment_count = count,
                            .segments = (rw_segment_place *)&manifest->blocks[blocks]};
  for (uint32_t i = 0; i < count; i++) {
    if (sizes[i] >= RW_PAGED_SEGMENT) {
      place(manifest, i, sizes[i], RW_PAGE_SIZE);
    }
  }
  for (uint32_t i = 0; i < count; i++) {
    if (sizes[i] < RW_PAGED_SEGMENT) {
      place(manifest, i, sizes[i], RW_SEGMENT_ALIGNMENT);
    }
  }
  *made = manifest;
  return RW_OK;
}

rw_status rw_manifest_create(uint64_t id, const rw_buffer *value, rw_manifest **manifest,
                             rw_error *error) {
  size_t count = RW_MIN(rw_buffer_count(value), (size_t)RW_MAX_SEGMENTS + 1);
  uint64_t *sizes = gpr_zalloc((count + 1) * sizeof *sizes);
  for (size_t i = 0; i < count; i++) {
    sizes[i] = rw_buffer_segment(value, i).size;
  }
  rw_status status = lay_out(id, sizes, count, manifest, error);
  free(sizes);
  return status;
}

rw_status rw_manifest_from_wire(const rankwire_v1_Manifest *message, uint64_t id, uint64_t size,
                                rw_manifest **manifest, rw_error *error) {
  size_t count = 0;
  size_t stamp_count = 0;
  const uint64_t *sizes = rankwire_v1_Manifest_sizes(message, &count);
  const uint64_t *stamps = rankwire_v1_Manifest_stamps(message, &stamp_count);
  size_t blocks = 0;
  if (measure(sizes, count, &blocks) != size || blocks != stamp_count) {
    return rw_fail(error, RW_DATA_LOSS, "the manifest does not describe %" PRIu64 " bytes", size);
  }
  rw_manifest *made = NULL;
  RW_TRY(lay_out(id, sizes, count, &made, error));
  for (size_t i = 0; i < stamp_count; i++) {
    made->blocks[i].stamp = stamps[i];
  }
  *manifest = made;
  return RW_OK;
}

void rw_manifest_to_wire(const rw_manifest *manifest, rankwire_v1_Manifest *message,
                         upb_Arena *arena) {
  uint64_t *sizes = rankwire_v1_Manifest_resize_sizes(message, manifest->segment_count, arena);
  for (size_t i = 0; i < manifest->segment_count; i++) {
    sizes[i] = manifest->segments[i].size;
  }
  uint64_t *stamps = rankwire_v1_Manifest_resize_stamps(message, manifest->block_count, arena);
  for (size_t i = 0; i < manifest->block_count; i++) {
    stamps[i] = manifest->blocks[i].stamp;
  }
}

size_t rw_manifest_block_from(const rw_manifest *manifest, uint64_t offset) {
  size_t low = 0;
  for (size_t high = manifest->block_count; low < high;) {
    size_t middle = low + ((high - low) / 2);
    if (manifest->blocks[middle].offset + manifest->blocks[middle].size > offset) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

const rw_block *rw_manifest_counterpart(const rw_manifest *own, const rw_block *block,
                                        const rw_manifest *other) {
  const rw_segment_place *segment = &own->segments[block->segment];
  if (other == NULL || block->segment >= other->segment_count ||
      other->segments[block->segment].size != segment->size) {
    return NULL;
  }
  size_t index = (size_t)(block - own->blocks) - segment->first_block;
  return &other->blocks[other->segments[block->segment].first_block + index];
}
