/* rw_buffer: a reference-counted list of byte segments. */
#include "common/base/buffer.h"

#include <stdatomic.h>
#include <string.h>

#include "common/base/block_cache.h"
#include "common/base/memory.h"

struct rw_buffer {
  atomic_size_t references;
  size_t size;
  size_t count;
  rw_release_fn release;
  void *context;
  rw_lifetime lifetime;
  rw_bytes segments[];
};

/* From here on malloc tends to map fresh pages for every request. */
static const size_t large_size = 128 * RW_KIB;

/* A segment that is less than this part of its allocation is copied out of it to be kept. */
static const size_t extract_ratio = 4;

static size_t align(size_t size) {
  return (size + RW_SEGMENT_ALIGNMENT - 1) & ~(size_t)(RW_SEGMENT_ALIGNMENT - 1);
}

static rw_buffer *create(size_t count, size_t extra, rw_release_fn release, void *context) {
  if (count > SIZE_MAX / 4 / sizeof(rw_bytes)) {
    return NULL;
  }
  rw_buffer *buffer = malloc(sizeof(rw_buffer) + (count * sizeof(rw_bytes)) + extra);
  if (buffer != NULL) {
    *buffer = (rw_buffer){.references = 1, .count = count, .release = release, .context = context};
  }
  return buffer;
}

size_t rw_buffer_room(const size_t *sizes, size_t count) {
  size_t room = 0;
  for (size_t i = 0; i < count; i++) {
    room = RW_MIN(room + align(RW_MIN(sizes[i], SIZE_MAX / 4)), SIZE_MAX / 2);
  }
  return room;
}

static rw_buffer *lay_out(rw_buffer *buffer, const char *data, const size_t *sizes) {
  for (size_t i = 0; i < buffer->count; i++) {
    buffer->segments[i] = (rw_bytes){data, sizes[i]};
    buffer->size += sizes[i];
    data += align(sizes[i]);
  }
  return buffer;
}

rw_buffer *rw_buffer_over(void *data, const size_t *sizes, size_t count, rw_release_fn release,
                          void *context) {
  rw_buffer *buffer = create(count, 0, release, context);
  return buffer == NULL ? NULL : lay_out(buffer, data, sizes);
}

static rw_buffer *allocate_together(const size_t *sizes, size_t count) {
  size_t room = rw_buffer_room(sizes, count);
  if (room >= large_size) {
    void *block = rw_block_take(room);
    rw_buffer *buffer =
        block == NULL ? NULL : rw_buffer_over(block, sizes, count, rw_block_give, block);
    if (block != NULL && buffer == NULL) {
      rw_block_give(block);
    }
    return buffer;
  }
  rw_buffer *buffer = create(count, room + RW_SEGMENT_ALIGNMENT, NULL, NULL);
  if (buffer == NULL) {
    return NULL;
  }
  char *data = (char *)&buffer->segments[count];
  return lay_out(buffer, data + (align((uintptr_t)data) - (uintptr_t)data), sizes);
}

/* The context of a buffer whose segments are each the first of another buffer. */
typedef struct part_list {
  size_t count;
  rw_buffer *parts[];
} part_list;

static void release_parts(void *context) {
  part_list *list = context;
  for (size_t i = 0; i < list->count; i++) {
    rw_buffer_unref(list->parts[i]);
  }
  free(list);
}

/* Takes over `list`. */
static rw_buffer *join(part_list *list) {
  rw_buffer *buffer = create(list->count, 0, release_parts, list);
  if (buffer == NULL) {
    release_parts(list);
    return NULL;
  }
  for (size_t i = 0; i < list->count; i++) {
    buffer->segments[i] = rw_buffer_segment(list->parts[i], 0);
    buffer->size += buffer->segments[i].size;
  }
  return buffer;
}

rw_buffer *rw_buffer_join(rw_buffer *const *parts, size_t count) {
  part_list *list = gpr_malloc(sizeof *list + (count * sizeof(rw_buffer *)));
  bool whole = true;
  for (list->count = 0; list->count < count; list->count++) {
    list->parts[list->count] = parts[list->count];
    whole &= parts[list->count] != NULL;
  }
  if (!whole) {
    release_parts(list);
    return NULL;
  }
  return join(list);
}

rw_buffer *rw_buffer_allocate(const size_t *sizes, size_t count) {
  if (count < 2 || rw_buffer_room(sizes, count) < large_size) {
    return allocate_together(sizes, count);
  }
  /* Each segment apart, so that rw_buffer_extract need copy none. */
  part_list *list = calloc(1, sizeof *list + (count * sizeof(rw_buffer *)));
  for (size_t i = 0; list != NULL && i < count; i++) {
    list->parts[list->count++] = allocate_together(&sizes[i], 1);
    if (list->parts[i] == NULL) {
      release_parts(list);
      return NULL;
    }
  }
  return list == NULL ? NULL : join(list);
}

static void release_whole(void *whole) { rw_buffer_unref(whole); }

rw_buffer *rw_buffer_extract(rw_buffer *buffer, size_t index) {
  if (buffer->release == release_parts) {
    return rw_buffer_ref(((part_list *)buffer->context)->parts[index]);
  }
  rw_bytes segment = buffer->segments[index];
  if (segment.size < buffer->size / extract_ratio) {
    return rw_buffer_copy(segment.data, segment.size);
  }
  rw_buffer *part = rw_buffer_wrap(&segment, 1, release_whole, buffer);
  if (part != NULL) {
    rw_buffer_ref(buffer);
  }
  return part;
}

void rw_buffer_set_lifetime(rw_buffer *buffer, rw_lifetime lifetime) {
  buffer->lifetime = lifetime;
}

rw_lifetime rw_buffer_lifetime(const rw_buffer *buffer) {
  return buffer == NULL ? RW_UNTIL_RELEASED : buffer->lifetime;
}

rw_buffer *rw_buffer_copy_segments(const rw_bytes *segments, size_t count) {
  size_t *sizes = calloc(count + 1, sizeof *sizes);
  for (size_t i = 0; sizes != NULL && i < count; i++) {
    sizes[i] = segments[i].size;
  }
  rw_buffer *buffer = sizes == NULL ? NULL : rw_buffer_allocate(sizes, count);
  for (size_t i = 0; buffer != NULL && i < count; i++) {
    if (sizes[i] > 0) {
      memcpy(rw_buffer_writable(buffer, i), segments[i].data, sizes[i]);
    }
  }
  free(sizes);
  return buffer;
}

rw_buffer *rw_buffer_keep(rw_buffer *buffer) {
  return buffer->lifetime == RW_UNTIL_RETURN
             ? rw_buffer_copy_segments(buffer->segments, buffer->count)
             : rw_buffer_ref(buffer);
}

void *rw_buffer_context(const rw_buffer *buffer, rw_release_fn release) {
  return buffer != NULL && buffer->release == release ? buffer->context : NULL;
}

uint8_t *rw_buffer_writable(rw_buffer *buffer, size_t index) {
  return (uint8_t *)buffer->segments[index].data;
}

rw_buffer *rw_buffer_concatenate(const rw_bytes *pieces, size_t count) {
  size_t size = 0;
  for (size_t i = 0; i < count; i++) {
    size += pieces[i].size;
  }
  rw_buffer *buffer = rw_buffer_allocate(&size, 1);
  uint8_t *out = buffer == NULL || size == 0 ? NULL : rw_buffer_writable(buffer, 0);
  for (size_t i = 0; out != NULL && i < count; i++) {
    out = mempcpy(out, pieces[i].data, pieces[i].size);
  }
  return buffer;
}

rw_buffer *rw_buffer_copy(const void *data, size_t size) {
  return rw_buffer_concatenate(&(rw_bytes){data, size}, 1);
}

rw_buffer *rw_buffer_wrap(const rw_bytes *segments, size_t count, rw_release_fn release,
                          void *context) {
  rw_buffer *buffer = create(count, 0, release, context);
  for (size_t i = 0; buffer != NULL && i < count; i++) {
    buffer->segments[i] = segments[i].data == NULL ? (rw_bytes){"", 0} : segments[i];
    buffer->size += buffer->segments[i].size;
  }
  return buffer;
}

rw_buffer *rw_buffer_ref(rw_buffer *buffer) {
  if (buffer != NULL) {
    buffer->references++;
  }
  return buffer;
}

void rw_buffer_unref(rw_buffer *buffer) {
  if (buffer == NULL || --buffer->references > 0) {
    return;
  }
  if (buffer->release != NULL) {
    buffer->release(buffer->context);
  }
  free(buffer);
}

size_t rw_buffer_size(const rw_buffer *buffer) { return buffer == NULL ? 0 : buffer->size; }

size_t rw_buffer_count(const rw_buffer *buffer) { return buffer == NULL ? 0 : buffer->count; }

rw_bytes rw_buffer_segment(const rw_buffer *buffer, size_t index) {
  return index < rw_buffer_count(buffer) ? buffer->segments[index] : (rw_bytes){"", 0};
}

uint8_t *rw_buffer_flatten(const rw_buffer *buffer, uint8_t *out) {
  for (size_t i = 0; i < rw_buffer_count(buffer); i++) {
    out = mempcpy(out, buffer->segments[i].data, buffer->segments[i].size);
  }
  return out;
}

rw_buffer *rw_buffer_pair(rw_buffer *first, rw_buffer *second) {
  return rw_buffer_join((rw_buffer *[]){rw_buffer_ref(first), rw_buffer_ref(second)}, 2);
}
