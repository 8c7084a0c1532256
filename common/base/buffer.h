/* Making buffers to receive into. */
#ifndef RW_COMMON_BASE_BUFFER_H
#define RW_COMMON_BASE_BUFFER_H

#include <rankwire/buffer.h>

enum { RW_SEGMENT_ALIGNMENT = 64 };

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

/* Two segments, without a copy: the first of each of these buffers. */
rw_buffer *rw_buffer_pair(rw_buffer *first, rw_buffer *second);

/* The memory of a segment of a buffer from rw_buffer_allocate. */
uint8_t *rw_buffer_writable(rw_buffer *buffer, size_t index);

/* Copies all segments, one after the other, to `out`, and returns the end. */
uint8_t *rw_buffer_flatten(const rw_buffer *buffer, uint8_t *out);

#endif
