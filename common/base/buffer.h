/* Making buffers to receive into, and keeping them no longer than their memory is valid. */
#pragma once

#include <rankwire/buffer.h>

enum { RW_SEGMENT_ALIGNMENT = 64 };

/* For how long the memory of a buffer from rw_buffer_wrap may be read. */
typedef enum rw_lifetime {
  RW_UNTIL_RELEASED,  /* the default */
  RW_UNTIL_COMPLETED, /* of a request: until its call completes, even by a timeout */
  RW_UNTIL_RETURN,    /* until rw_client_start or rw_call_reply returns */
} rw_lifetime;

/* Before the buffer is shared. */
void rw_buffer_set_lifetime(rw_buffer *buffer, rw_lifetime lifetime);
rw_lifetime rw_buffer_lifetime(const rw_buffer *buffer);

/* These four return NULL if memory ran out. */

/* A copy of these pieces, as one segment. */
RW_MUST_USE rw_buffer *rw_buffer_concatenate(const rw_bytes *pieces, size_t count);

/* A copy of these segments. */
RW_MUST_USE rw_buffer *rw_buffer_copy_segments(const rw_bytes *segments, size_t count);

/* A reference to `buffer`, which is not NULL; or to a copy, if it lasts only RW_UNTIL_RETURN. */
RW_MUST_USE rw_buffer *rw_buffer_keep(rw_buffer *buffer);

/* One segment as a buffer of its own, which keeps at most four times its size allocated. It is
 * copied only where that needs it. */
RW_MUST_USE rw_buffer *rw_buffer_extract(rw_buffer *buffer, size_t index);

/* Uninitialized, writable segments of the given sizes, whose sum must not overflow. NULL if memory
 * ran out. */
RW_MUST_USE rw_buffer *rw_buffer_allocate(const size_t *sizes, size_t count);

/* The bytes that segments of these sizes take, when each is aligned. */
size_t rw_buffer_room(const size_t *sizes, size_t count);

/* As rw_buffer_wrap, for such segments that lie one after the other from `data`. */
RW_MUST_USE rw_buffer *rw_buffer_over(void *data, const size_t *sizes, size_t count,
                                      rw_release_fn release, void *context);

/* The buffer's context, if `release` is its function; or else NULL. */
void *rw_buffer_context(const rw_buffer *buffer, rw_release_fn release);

/* A segment for each of `parts`, which have one each. It takes over their references. NULL if any
 * is NULL, or memory ran out. */
RW_MUST_USE rw_buffer *rw_buffer_join(rw_buffer *const *parts, size_t count);

/* Two segments, without a copy: the first of each of these buffers. */
rw_buffer *rw_buffer_pair(rw_buffer *first, rw_buffer *second);

/* The memory of a segment of a buffer from rw_buffer_allocate. */
uint8_t *rw_buffer_writable(rw_buffer *buffer, size_t index);

/* Copies all segments, one after the other, to `out`, and returns the end. */
uint8_t *rw_buffer_flatten(const rw_buffer *buffer, uint8_t *out);
