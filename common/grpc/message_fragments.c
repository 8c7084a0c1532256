/* Splitting a large control message into parts, and reassembling it. */
#include "common/grpc/message_fragments.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/grpc/slices.h"
#include "proto/coordinator.upb.h"

/* The fields of a Part, in the order in which they are sent. */
enum { WHOLE_SIZE_TAG = 14 << 3, DATA_TAG = (15 << 3) | 2 };

static const size_t part_size = 128 * RW_KIB;

void rw_fragments_send(rw_stream *stream, rw_buffer *message) {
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

static rw_fragments_state add_part(rw_fragments *fragments, const rankwire_v1_Part *part,
                                   const rw_fragments_options *options) {
  uint64_t whole = part == NULL ? 0 : rankwire_v1_Part_whole_size(part);
  if (whole == 0 || whole > options->limit ||
      (fragments->arena != NULL && whole != fragments->bytes.size)) {
    return RW_FRAGMENTS_REJECTED;
  }
  upb_StringView data = rankwire_v1_Part_data(part);
  if (data.size == 0 || data.size > whole - fragments->filled) {
    return RW_FRAGMENTS_REJECTED;
  }
  if (fragments->arena == NULL) {
    fragments->arena = rw_arena_create();
    fragments->skipped = options->wanted != NULL && !options->wanted(options->context, whole, data);
    fragments->bytes.data =
        fragments->skipped ? NULL : rw_arena_try_malloc(fragments->arena, whole);
    fragments->bytes.size = whole;
    if (!fragments->skipped && fragments->bytes.data == NULL) {
      fragments->skipped = true;
      if (options->no_memory == NULL) {
        return RW_FRAGMENTS_REJECTED;
      }
      options->no_memory(options->context, data);
    }
  }
  if (!fragments->skipped) {
    memcpy((char *)fragments->bytes.data + fragments->filled, data.data, data.size);
  }
  fragments->filled += data.size;
  if (fragments->filled < whole) {
    return RW_FRAGMENTS_PARTIAL;
  }
  return fragments->skipped ? RW_FRAGMENTS_SKIPPED : RW_FRAGMENTS_WHOLE;
}

rw_fragments_state rw_fragments_add(rw_fragments *fragments, const grpc_byte_buffer *slices,
                                    const rw_fragments_options *options) {
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes;
  if (!rw_slices_try_flatten(slices, arena, &bytes)) {
    upb_Arena_Free(arena);
    return RW_FRAGMENTS_REJECTED;
  }
  if (fragments->arena == NULL && (bytes.size == 0 || bytes.data[0] != WHOLE_SIZE_TAG)) {
    *fragments = (rw_fragments){arena, bytes, bytes.size, false};
    return RW_FRAGMENTS_WHOLE;
  }
  rw_fragments_state state = add_part(
      fragments,
      rankwire_v1_Part_parse_ex(bytes.data, bytes.size, NULL, kUpb_DecodeOption_AliasString, arena),
      options);
  upb_Arena_Free(arena);
  return state;
}

void rw_fragments_clear(rw_fragments *fragments) {
  if (fragments->arena != NULL) {
    upb_Arena_Free(fragments->arena);
  }
  *fragments = (rw_fragments){0};
}
