/* Makes, shares, fills and maps the files of images. */
#include "agent/snapshots/image.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

/* The first page has the id of the version in the file. Its first byte is locked by every process
 * that has an rw_image of it, and a segment's pages by each mapping of that segment.
 *
 * To write or free pages, a process clears the id and then looks for locks. To use them, it takes a
 * lock and then looks at the id. So one of the two always sees the other. */
enum { HEADER = RW_PAGE_SIZE };

/* The kernel looks through all of a file's locks for each new one. */
enum { MAX_MAPPINGS = 4096 };

/* A program may keep any number of values, and each that is mapped takes a descriptor and a part of
 * vm.max_map_count. Past these limits for the process, values are copied. */
enum { MAX_KEPT_FILES = 64, MAX_KEPT_MAPPINGS = 16384 };
static atomic_size_t kept_files; /* that are open only for their mappings */
static atomic_size_t kept_mappings;

typedef struct rw_image_file {
  atomic_size_t references; /* the image, and the mappings of its segments */
  atomic_bool has_image;
  rw_region region;
} rw_image_file;

static _Atomic uint64_t *id_of(const rw_image_file *file) {
  return (_Atomic uint64_t *)file->region.memory;
}

static void unref_file(rw_image_file *file) {
  if (--file->references == 0) {
    kept_files -= !file->has_image;
    rw_region_close(&file->region);
    free(file);
  }
}

/* Whether no other process holds any of the first `size` bytes. If so, none will open it. */
static bool claim(const rw_image_file *file, size_t size) {
  if (rw_region_is_held(&file->region, 0, size)) {
    return false;
  }
  *id_of(file) = 0;
  return !rw_region_is_held(&file->region, 0, size);
}

static void discard_unless_mapped(const rw_image_file *file, uint64_t offset, uint64_t size) {
  if (!rw_region_is_held(&file->region, HEADER + offset, size)) {
    rw_region_discard(&file->region, HEADER + offset, size);
  }
}

static uint64_t whole_pages(uint64_t size) {
  return (size + RW_PAGE_SIZE - 1) / RW_PAGE_SIZE * RW_PAGE_SIZE;
}

/* Takes over `file`, whose region is open. */
static rw_status adopt(rw_image_file *file, rw_manifest *manifest, rw_image **image,
                       rw_error *error) {
  file->references = 1;
  file->has_image = true;
  rw_status status = rw_region_hold(&file->region, 0, error);
  if (status != RW_OK) {
    unref_file(file);
    return status;
  }
  *image = RW_NEW(rw_image);
  **image = (rw_image){.references = 1, .manifest = manifest, .file = file};
  return RW_OK;
}

/* A file's size is fixed, and costs nothing until it is written. */
static size_t room_for(const rw_manifest *manifest) {
  return HEADER + whole_pages(manifest->extent + (manifest->extent / 8) + RW_BLOCK_SIZE);
}

rw_status rw_image_create(rw_manifest *manifest, rw_image **image, rw_error *error) {
  rw_image_file *file = RW_NEW(rw_image_file);
  rw_status status = rw_region_create(&file->region, room_for(manifest), error);
  if (status != RW_OK) {
    free(file);
    return status;
  }
  RW_TRY(adopt(file, manifest, image, error));
  (*image)->own = true;
  *id_of(file) = manifest->id;
  return RW_OK;
}

bool rw_image_reuse(rw_image *spare, rw_manifest *manifest) {
  const rw_image_file *file = spare->file;
  size_t size = file->region.size;
  if (spare->manifest->id == manifest->id) {
    free(manifest);
    return true;
  }
  if (spare->references > 1 || file->references > 1 || HEADER + manifest->extent > size ||
      size - (size / 4) > room_for(manifest) || !claim(file, size)) {
    return false;
  }
  for (size_t i = 0; i < spare->manifest->block_count; i++) {
    rw_block *block = &spare->manifest->blocks[i];
    if (block->offset + block->size > spare->ready && !(spare->arrived && spare->arrived[i])) {
      block->stamp = 0;
    }
  }
  free((void *)spare->arrived);
  spare->arrived = NULL;
  free(spare->previous);
  spare->previous = spare->manifest;
  spare->previous_ready = spare->ready;
  spare->manifest = manifest;
  spare->ready = 0;
  spare->own = true;
  *id_of(file) = manifest->id;
  return true;
}

rw_image *rw_image_open(rw_manifest *manifest, const rw_region_name *name, size_t region_size) {
  rw_image_file *file = RW_NEW(rw_image_file);
  if (region_size < HEADER + manifest->extent ||
      rw_region_open(&file->region, name, region_size, NULL) != RW_OK) {
    free(file);
    return NULL;
  }
  rw_image *image = NULL;
  if (adopt(file, manifest, &image, NULL) == RW_OK && *id_of(file) != manifest->id) {
    unref_file(file);
    free(image);
    return NULL;
  }
  return image;
}

rw_image *rw_image_ref(rw_image *image) {
  image->references++;
  return image;
}

/* A segment that the program keeps must not keep the rest of the version. */
static void discard_unmapped(const rw_image *image) {
  const rw_image_file *file = image->file;
  const rw_manifest *manifest = image->manifest;
  if (!rw_region_is_held(&file->region, HEADER, manifest->extent + 1) || !claim(file, 1)) {
    return;
  }
  uint64_t end = 0;
  for (size_t i = 0; i < manifest->segment_count; i++) {
    const rw_segment_place *segment = &manifest->segments[i];
    if (segment->size >= RW_PAGED_SEGMENT) {
      discard_unless_mapped(file, segment->offset, whole_pages(segment->size));
      end = segment->offset + whole_pages(segment->size);
    }
  }
  rw_region_discard(&file->region, HEADER + end, file->region.size - HEADER - end);
}

void rw_image_unref(rw_image *image) {
  if (image == NULL || --image->references > 0) {
    return;
  }
  rw_region_let_go(&image->file->region, 0);
  image->file->has_image = false;
  kept_files++;
  discard_unmapped(image);
  rw_region_unmap_from(&image->file->region, HEADER);
  unref_file(image->file);
  free(image->manifest);
  free((void *)image->arrived);
  free(image->previous);
  free(image);
}

const rw_region *rw_image_region(const rw_image *image) { return &image->file->region; }

const uint8_t *rw_image_data(const rw_image *image) { return image->file->region.memory + HEADER; }

bool rw_image_is_whole(const rw_image *image) { return image->ready == image->manifest->extent; }

bool rw_image_has(const rw_image *image, uint64_t offset, uint64_t size) {
  const rw_manifest *manifest = image->manifest;
  if (offset + size <= image->ready) {
    return true;
  }
  bool has = image->arrived != NULL && offset + size <= manifest->extent;
  for (size_t i = rw_manifest_block_from(manifest, offset);
       has && i < manifest->block_count && manifest->blocks[i].offset < offset + size; i++) {
    has = image->arrived[i];
  }
  return has;
}

void rw_image_mark_arrived(rw_image *image, uint64_t offset, uint64_t size) {
  const rw_manifest *manifest = image->manifest;
  for (size_t i = rw_manifest_block_from(manifest, offset);
       i < manifest->block_count && manifest->blocks[i].offset < offset + size; i++) {
    image->arrived[i] = true;
  }
}

bool rw_image_kept(const rw_image *image, const rw_block *block) {
  const rw_block *before = rw_manifest_counterpart(image->manifest, block, image->previous);
  return before != NULL && before->stamp != 0 && before->stamp == block->stamp &&
         before->offset == block->offset;
}

const uint8_t *rw_image_find_in_base(const rw_image *image, const rw_block *block) {
  const rw_image *base = image->base;
  if (base == NULL) {
    return NULL;
  }
  const rw_block *before = rw_manifest_counterpart(image->manifest, block, base->manifest);
  return before != NULL && before->stamp == block->stamp ? rw_image_data(base) + before->offset
                                                         : NULL;
}

/* To new pages this is quicker than a copy, which would fault on each. */
rw_status rw_image_write(rw_image *image, uint64_t offset, rw_bytes bytes, rw_error *error) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t written = pwrite(image->file->region.name.descriptor, (const char *)bytes.data + done,
                             bytes.size - done, (off_t)(HEADER + offset + done));
    if (written < 0 && errno != EINTR) {
      return rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot copy it to shared memory: %s",
                     strerror(errno));
    }
    done += (size_t)RW_MAX(written, 0);
  }
  return RW_OK;
}

static const uint8_t *find_in_value(const rw_buffer *value, const rw_manifest *manifest,
                                    const rw_block *block) {
  const uint8_t *segment = rw_buffer_segment(value, block->segment).data;
  return segment + (block->offset - manifest->segments[block->segment].offset);
}

/* A block that has changed mostly differs in its first bytes, so this costs less than a hash. */
void rw_image_find_unchanged(const rw_image *base, const rw_buffer *value, rw_manifest *manifest) {
  for (rw_block *block = manifest->blocks; block < manifest->blocks + manifest->block_count;
       block++) {
    const rw_block *before = rw_manifest_counterpart(manifest, block, base->manifest);
    if (before != NULL && memcmp(rw_image_data(base) + before->offset,
                                 find_in_value(value, manifest, block), block->size) == 0) {
      block->stamp = before->stamp;
    }
  }
}

/* Where to copy a block from; or NULL if it is in place. One with an old stamp never comes from
 * the value, which another thread may have written to since it was compared: fetchers would then
 * keep other bytes under that stamp, in later versions too. */
static const uint8_t *find_origin(const rw_image *image, const rw_buffer *value, rw_block *block) {
  if (rw_image_kept(image, block)) {
    return NULL;
  }
  const uint8_t *unchanged = rw_image_find_in_base(image, block);
  if (unchanged != NULL) {
    return unchanged;
  }
  block->stamp = image->manifest->id;
  return find_in_value(value, image->manifest, block);
}

rw_status rw_image_fill(rw_image *image, const rw_buffer *value, rw_error *error) {
  rw_manifest *manifest = image->manifest;
  const rw_block *end = manifest->blocks + manifest->block_count;
  rw_status status = RW_OK;
  for (rw_block *block = manifest->blocks; block < end && status == RW_OK;) {
    rw_block *first = block++;
    const uint8_t *origin = find_origin(image, value, first);
    if (origin == NULL) {
      continue;
    }
    /* One long copy is quicker than many, since it goes past the cache. */
    size_t size = first->size;
    for (; block < end && block->segment == first->segment &&
           find_origin(image, value, block) == origin + size;
         block++) {
      size += block->size;
    }
    if (first->offset + size <= image->previous_ready) {
      memcpy(image->file->region.memory + HEADER + first->offset, origin, size);
    } else {
      status = rw_image_write(image, first->offset, (rw_bytes){origin, size}, error);
    }
  }
  rw_image_unref(image->base);
  image->base = NULL;
  image->ready = status == RW_OK ? manifest->extent : 0;
  return status;
}

static void release_slice(void *image) { rw_image_unref(image); }

rw_buffer *rw_image_slice(rw_image *image, uint64_t offset, uint64_t size) {
  rw_buffer *slice =
      rw_buffer_wrap(&(rw_bytes){rw_image_data(image) + offset, size}, 1, release_slice, image);
  if (slice != NULL) {
    rw_image_ref(image);
  }
  return slice;
}

typedef struct mapping {
  rw_image_file *file;
  void *memory;
  uint64_t offset;
  uint64_t size;
} mapping;

static void unmap(void *context) {
  mapping *segment = context;
  rw_image_file *file = segment->file;
  munmap(segment->memory, segment->size);
  kept_mappings--;
  /* A forked child has the mapping, but not the region. */
  if (file->region.memory != NULL && !file->has_image && claim(file, 1)) {
    discard_unless_mapped(file, segment->offset, segment->size);
  }
  unref_file(file);
  free(segment);
}

static rw_buffer *map_or_copy(const rw_image *image, const rw_segment_place *place) {
  bool worth_mapping =
      place->size >= RW_MAX((uint64_t)RW_PAGED_SEGMENT, image->manifest->size / MAX_MAPPINGS) &&
      kept_files < MAX_KEPT_FILES && kept_mappings < MAX_KEPT_MAPPINGS;
  uint64_t size = whole_pages(place->size);
  void *memory = worth_mapping
                     ? rw_region_map_private(&image->file->region, HEADER + place->offset, size)
                     : NULL;
  if (memory == NULL) {
    return rw_buffer_copy(rw_image_data(image) + place->offset, place->size);
  }
  mapping *segment = RW_NEW(mapping);
  *segment = (mapping){image->file, memory, place->offset, size};
  image->file->references++;
  kept_mappings++;
  rw_buffer *buffer = rw_buffer_wrap(&(rw_bytes){memory, place->size}, 1, unmap, segment);
  if (buffer == NULL) {
    unmap(segment);
  }
  return buffer;
}

rw_buffer *rw_image_value(const rw_image *image) {
  size_t count = image->manifest->segment_count;
  rw_buffer **parts = (rw_buffer **)gpr_zalloc((count + 1) * sizeof(rw_buffer *));
  for (size_t i = 0; i < count; i++) {
    parts[i] = map_or_copy(image, &image->manifest->segments[i]);
  }
  rw_buffer *value = rw_buffer_join(parts, count);
  free((void *)parts);
  return value;
}
