/* What a version of a snapshot consists of: where each segment of the value lies in its image, and
 * in which version each block last changed. It has no I/O, and never changes once it is shared. */
#pragma once

#include "common/base/buffer.h"
#include "proto/snapshot.upb.h"

enum {
  RW_BLOCK_SIZE = 256 * 1024,
  /* A segment of this size or more has its pages to itself. */
  RW_PAGED_SEGMENT = 128 * 1024,
  RW_PAGE_SIZE = 4096,
};

/* A part of one segment. Two versions have the same bytes in it if they have the same stamp. */
typedef struct rw_block {
  uint64_t offset; /* in the image */
  uint32_t size;
  uint32_t segment;
  uint64_t stamp;
} rw_block;

typedef struct rw_segment_place {
  uint64_t offset;
  uint64_t size;
  size_t first_block;
} rw_segment_place;

/* One allocation, for free(). */
typedef struct rw_manifest {
  uint64_t id;
  uint64_t size;   /* of the value */
  uint64_t extent; /* of the image, which has gaps */
  size_t segment_count;
  rw_segment_place *segments;
  size_t block_count;
  rw_block blocks[]; /* in the image's order */
} rw_manifest;

/* For a new version, with `id` as every stamp. */
RW_MUST_USE rw_status rw_manifest_create(uint64_t id, const rw_buffer *value,
                                         rw_manifest **manifest, rw_error *error);
/* From a peer. The coordinator has given `id` and `size`. */
RW_MUST_USE rw_status rw_manifest_from_wire(const rankwire_v1_Manifest *message, uint64_t id,
                                            uint64_t size, rw_manifest **manifest, rw_error *error);
void rw_manifest_to_wire(const rw_manifest *manifest, rankwire_v1_Manifest *message,
                         upb_Arena *arena);

/* The index of the first block that ends after `offset`; or `block_count`. */
size_t rw_manifest_block_from(const rw_manifest *manifest, uint64_t offset);

/* The block of `other` that is the same part of a segment of the same index and size; or NULL. */
const rw_block *rw_manifest_counterpart(const rw_manifest *own, const rw_block *block,
                                        const rw_manifest *other);
