/* Payloads: reference-counted lists of byte segments. */
#ifndef RANKWIRE_BUFFER_H
#define RANKWIRE_BUFFER_H

#include <rankwire/error.h>

typedef struct rw_bytes {
  const void *data;
  size_t size;
} rw_bytes;

/* Between workers a payload arrives with the segments that it was sent with. Each received
 * segment is contiguous, aligned to 64 bytes, and the receiver's to write to. A stock gRPC client
 * sends one segment, and receives the segments joined.
 *
 * Every function that takes a buffer accepts NULL as the empty payload, and takes a reference of
 * its own if it needs one: the caller still releases its own. References are thread-safe. */
typedef struct rw_buffer rw_buffer;

enum { RW_MAX_SEGMENTS = 65536 };

typedef void (*rw_release_fn)(void *context);

/* One segment that holds a copy of `data`, or NULL if memory ran out. Release it with
 * rw_buffer_unref. */
RW_API RW_MUST_USE rw_buffer *rw_buffer_copy(const void *data, size_t size);

/* Borrows the memory of `segments` (the array itself is copied), which must stay valid and
 * unchanged until `release` runs. That can be after a call that timed out has returned.
 * `release` may be NULL; it runs once, on any thread, and must not block or call Rankwire.
 * Returns NULL, without running `release`, if memory ran out. Release it with rw_buffer_unref. */
RW_API RW_MUST_USE rw_buffer *rw_buffer_wrap(const rw_bytes *segments, size_t count,
                                             rw_release_fn release, void *context);

RW_API rw_buffer *rw_buffer_ref(rw_buffer *buffer);
RW_API void rw_buffer_unref(rw_buffer *buffer);

/* The bytes in all segments. */
RW_API size_t rw_buffer_size(const rw_buffer *buffer);
RW_API size_t rw_buffer_count(const rw_buffer *buffer);
/* An index past the end gives an empty segment. `data` is never NULL. */
RW_API rw_bytes rw_buffer_segment(const rw_buffer *buffer, size_t index);

#endif
