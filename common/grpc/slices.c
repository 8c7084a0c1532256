/* Building and reading gRPC's byte buffers. */
#include "common/grpc/slices.h"

#include <grpc/slice_buffer.h>
#include <string.h>

grpc_byte_buffer *rw_slices_create(void) { return grpc_raw_byte_buffer_create(NULL, 0); }

void rw_slices_append_number(grpc_byte_buffer *message, char tag, size_t number) {
  char encoded[16] = {tag};
  size_t used = 1;
  for (; number >= 0x80; number >>= 7U) {
    encoded[used++] = (char)(number | 0x80U);
  }
  encoded[used++] = (char)number;
  grpc_slice_buffer_add(&message->data.raw.slice_buffer,
                        grpc_slice_from_copied_buffer(encoded, used));
}

grpc_byte_buffer *rw_slices_create_field(size_t size) {
  grpc_byte_buffer *message = rw_slices_create();
  rw_slices_append_number(message, RW_FIELD_ONE_TAG, size);
  return message;
}

static void release(void *owner) { rw_buffer_unref(owner); }

void rw_slices_append(grpc_byte_buffer *message, rw_bytes bytes, rw_buffer *owner) {
  if (bytes.size > 0) {
    /* A few bytes fit into the slice itself, which then needs no allocation. */
    grpc_slice_buffer_add(&message->data.raw.slice_buffer,
                          bytes.size <= GRPC_SLICE_INLINED_SIZE
                              ? grpc_slice_from_copied_buffer(bytes.data, bytes.size)
                              : grpc_slice_new_with_user_data((void *)bytes.data, bytes.size,
                                                              release, rw_buffer_ref(owner)));
  }
}

void rw_slices_append_all(grpc_byte_buffer *message, rw_buffer *buffer) {
  for (size_t i = 0; i < rw_buffer_count(buffer); i++) {
    rw_slices_append(message, rw_buffer_segment(buffer, i), buffer);
  }
}

static upb_StringView copy_to(char *start, const grpc_slice_buffer *slices) {
  char *end = start;
  for (size_t i = 0; i < slices->count; i++) {
    upb_StringView piece = rw_slice_view(&slices->slices[i]);
    end = piece.size == 0 ? end : mempcpy(end, piece.data, piece.size);
  }
  return (upb_StringView){start, slices->length};
}

upb_StringView rw_slices_flatten(const grpc_byte_buffer *message, upb_Arena *arena) {
  const grpc_slice_buffer *slices = &message->data.raw.slice_buffer;
  return copy_to(upb_Arena_Malloc(arena, slices->length + 1), slices);
}

bool rw_slices_try_flatten(const grpc_byte_buffer *message, upb_Arena *arena,
                           upb_StringView *bytes) {
  const grpc_slice_buffer *slices = &message->data.raw.slice_buffer;
  char *start = rw_arena_try_malloc(arena, slices->length + 1);
  if (start != NULL) {
    *bytes = copy_to(start, slices);
  }
  return start != NULL;
}
