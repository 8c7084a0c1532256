/* The bytes of one version of a snapshot, in a memfd that the workers of a host share.
 *
 * Whoever may read a file holds a lock on it, which the kernel drops with the process. A file is
 * written anew, or its pages are freed, only where nobody else holds one. */
#pragma once

#include <stdatomic.h>

#include "agent/snapshots/manifest.h"
#include "common/transport/shm/memfd_region.h"

typedef struct rw_image {
  atomic_size_t references;
  rw_manifest *manifest;
  struct rw_image_file *file;
  bool own;                     /* this process made the file, or wrote it last */
  _Atomic uint64_t ready;       /* the blocks that end at or before this offset are there */
  atomic_bool *_Atomic arrived; /* by block, which of those beyond it are there too; or NULL */
  /* While it is filled, a reference to the version that the worker held before; or NULL. */
  struct rw_image *base;
  /* What the file held before, with a stamp of 0 for a block that it lacked; or NULL. */
  rw_manifest *previous;
  uint64_t previous_ready;     /* up to here the file has its pages */
  LIST_ENTRY(rw_image) images; /* its holder's */
} rw_image;

/* These three take over `manifest` if they succeed, and give a reference. */
RW_MUST_USE rw_status rw_image_create(rw_manifest *manifest, rw_image **image, rw_error *error);
/* Makes `spare` the image of another version, since memory that has been written before is several
 * times quicker to fill. False if anybody else uses it, or its size does not suit. An image of the
 * same version stays as it is, whoever uses it. */
RW_MUST_USE bool rw_image_reuse(rw_image *spare, rw_manifest *manifest);
/* Another process's. NULL if that cannot be opened, or no longer has this version. */
rw_image *rw_image_open(rw_manifest *manifest, const rw_region_name *name, size_t region_size);

rw_image *rw_image_ref(rw_image *image);
/* The last reference can take long to drop. `image` may be NULL. */
void rw_image_unref(rw_image *image);

const rw_region *rw_image_region(const rw_image *image);
const uint8_t *rw_image_data(const rw_image *image);
bool rw_image_is_whole(const rw_image *image);
/* Whether that range is there. Its end must not overflow. */
bool rw_image_has(const rw_image *image, uint64_t offset, uint64_t size);
/* Says that the blocks in that range are there. It needs `arrived`. */
void rw_image_mark_arrived(rw_image *image, uint64_t offset, uint64_t size);
/* Whether the block is in place from the file's last use. */
bool rw_image_kept(const rw_image *image, const rw_block *block);
/* The block's bytes in `base`; or NULL if it has changed since. */
const uint8_t *rw_image_find_in_base(const rw_image *image, const rw_block *block);
RW_MUST_USE rw_status rw_image_write(rw_image *image, uint64_t offset, rw_bytes bytes,
                                     rw_error *error);

/* Gives the blocks of `value` that are as in `base`, a whole image, their stamps from that. */
void rw_image_find_unchanged(const rw_image *base, const rw_buffer *value, rw_manifest *manifest);
/* Copies the value that its manifest was made from, which makes it whole. It drops `base`. */
RW_MUST_USE rw_status rw_image_fill(rw_image *image, const rw_buffer *value, rw_error *error);

/* A range as a buffer of one segment, which must not be written to. NULL if memory ran out. */
rw_buffer *rw_image_slice(rw_image *image, uint64_t offset, uint64_t size);
/* The value of a whole image, which its owner may write to and keep. Large segments are mapped, and
 * copied only where they are written. Each keeps only its own memory. NULL if memory ran out. */
rw_buffer *rw_image_value(const rw_image *image);
