#include "common/grpc/fragments.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/grpc/slices.h"
#include "proto/coordinator.upb.h"

/* The fields of a Part, in the order in which they are sent. */
enum { WHOLE_SIZE_TAG = 14 << 3, DATA_TAG = (15 << 3) | 2 };

static const size_t part_size = 128 * RW_KIB;

void rw_parcel_send(rw_stream *stream, rw_buffer *message) {
  size_t whole = rw_buffer_size(message);
  if (whole <= part_size) {
    rw_stream_send(stream, message);
    return;
  }
  for (size_t i = 0; i < rw_buffer_count(message); i++) {
    rw_bytes segment = rw_buffer_segment(message, i);
    for (size_t at = 0; at < segment.size; at += part_size) {
      rw_bytes piece = {(const char *)segment.data + at, RW_MIN(part_size, segment.size - at)};
      grpc_byte_buffer *part = rw_slices_create();
      rw_slices_append_number(part, WHOLE_SIZE_TAG, whole);
      rw_slices_append_number(part, DATA_TAG, piece.size);
      rw_slices_append(part, piece, message);
      rw_stream_write(stream, part);
    }
  }
}

static rw_parcel_state add_part(rw_parcel *parcel, const rankwire_v1_Part *part,
                                const rw_parcel_terms *terms) {
  uint64_t whole = part == NULL ? 0 : rankwire_v1_Part_whole_size(part);
  if (whole == 0 || whole > terms->limit ||
      (parcel->arena != NULL && whole != parcel->bytes.size)) {
    return RW_PARCEL_REFUSED;
  }
  upb_StringView data = rankwire_v1_Part_data(part);
  if (data.size == 0 || data.size > whole - parcel->filled) {
    return RW_PARCEL_REFUSED;
  }
  if (parcel->arena == NULL) {
    parcel->arena = rw_arena_create();
    parcel->skipped = terms->wanted != NULL && !terms->wanted(terms->context, whole, data);
    parcel->bytes.data = parcel->skipped ? NULL : rw_arena_try_malloc(parcel->arena, whole);
    parcel->bytes.size = whole;
    if (!parcel->skipped && parcel->bytes.data == NULL) {
      parcel->skipped = true;
      if (terms->no_memory == NULL) {
        return RW_PARCEL_REFUSED;
      }
      terms->no_memory(terms->context, data);
    }
  }
  if (!parcel->skipped) {
    memcpy((char *)parcel->bytes.data + parcel->filled, data.data, data.size);
  }
  parcel->filled += data.size;
  if (parcel->filled < whole) {
    return RW_PARCEL_PARTIAL;
  }
  return parcel->skipped ? RW_PARCEL_SKIPPED : RW_PARCEL_WHOLE;
}

rw_parcel_state rw_parcel_add(rw_parcel *parcel, const grpc_byte_buffer *slices,
                              const rw_parcel_terms *terms) {
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes;
  if (!rw_slices_try_flatten(slices, arena, &bytes)) {
    upb_Arena_Free(arena);
    return RW_PARCEL_REFUSED;
  }
  if (parcel->arena == NULL && (bytes.size == 0 || bytes.data[0] != WHOLE_SIZE_TAG)) {
    *parcel = (rw_parcel){arena, bytes, bytes.size, false};
    return RW_PARCEL_WHOLE;
  }
  rw_parcel_state state = add_part(
      parcel,
      rankwire_v1_Part_parse_ex(bytes.data, bytes.size, NULL, kUpb_DecodeOption_AliasString, arena),
      terms);
  upb_Arena_Free(arena);
  return state;
}

void rw_parcel_clear(rw_parcel *parcel) {
  if (parcel->arena != NULL) {
    upb_Arena_Free(parcel->arena);
  }
  *parcel = (rw_parcel){0};
}
