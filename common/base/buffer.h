/* Making buffers to receive into. */
#ifndef RW_COMMON_BASE_BUFFER_H
#define RW_COMMON_BASE_BUFFER_H

#include <rankwire/buffer.h>

enum { RW_SEGMENT_ALIGNMENT = 64 };

/* Uninitialized, writable segments of the given sizes, whose sum must not overflow. NULL if memory
 * ran out. */
RW_MUST_USE rw_buffer *rw_buffer_allocate(const size_t *sizes, size_t count);

/* Two segments, without a copy: the first of each of these buffers. */
rw_buffer *rw_buffer_pair(rw_buffer *first, rw_buffer *second);

/* The memory of a segment of a buffer from rw_buffer_allocate. */
uint8_t *rw_buffer_writable(rw_buffer *buffer, size_t index);

/* Copies all segments, one after the other, to `out`, and returns the end. */
uint8_t *rw_buffer_flatten(const rw_buffer *buffer, uint8_t *out);

#endif
