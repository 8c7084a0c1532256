/* Our buffers as gRPC's, and back. */
#pragma once

#include <grpc/byte_buffer.h>
#include <grpc/slice.h>

#include "common/base/protobuf.h"

enum { RW_FIELD_ONE_TAG = 0x0a };

/* An empty message to append to. */
grpc_byte_buffer *rw_slices_create(void);

/* The start of a protobuf message whose only field is number 1, of `size` bytes. Appending them
 * completes it, and encodes them without a copy. */
grpc_byte_buffer *rw_slices_create_field(size_t size);

/* Appends a protobuf tag of one byte, and a varint: a value, or a length. */
void rw_slices_append_number(grpc_byte_buffer *message, char tag, size_t number);

/* Appends `bytes`, which lie in `owner`, and keeps a reference to it. */
void rw_slices_append(grpc_byte_buffer *message, rw_bytes bytes, rw_buffer *owner);
void rw_slices_append_all(grpc_byte_buffer *message, rw_buffer *buffer);

/* A copy of all the bytes, in `arena`. */
upb_StringView rw_slices_flatten(const grpc_byte_buffer *message, upb_Arena *arena);
/* The same for a message that may be large. False if memory ran out. */
RW_MUST_USE bool rw_slices_try_flatten(const grpc_byte_buffer *message, upb_Arena *arena,
                                       upb_StringView *bytes);

static inline upb_StringView rw_slice_view(const grpc_slice *slice) {
  return (upb_StringView){(const char *)GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice)};
}
