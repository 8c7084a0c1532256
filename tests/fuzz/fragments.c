/* The control stream, before it is decoded. The input is a limit, a byte that chooses the cuts, and
 * then gRPC messages, each after a byte with its size. */
#include <string.h>

#include "common/grpc/message_fragments.h"
#include "common/grpc/slices.h"
#include "common/membership/proto_conversions.h"
#include "tests/fuzz/support.h"

enum { WHOLE_SIZE_TAG = 14 << 3, DATA_TAG = (15 << 3) | 2 };

typedef struct stream {
  rw_fragments fragments;
  size_t limit;
  unsigned cuts;
  size_t offers; /* for the message that is arriving */
  /* What a reader of the .proto file would have put together. */
  char expected[UINT8_MAX];
  size_t filled;
  size_t whole;
} stream;

static bool is_wanted(char first) { return first != '-'; }

static bool on_offer(void *context, size_t size, upb_StringView start) {
  stream *on = context;
  REQUIRE(size <= on->limit && start.size > 0 && start.size <= size);
  REQUIRE(on->offers++ == 0 && on->fragments.bytes.data == NULL);
  return is_wanted(start.data[0]);
}

static rw_fragments_state add(stream *on, grpc_byte_buffer *message) {
  rw_fragments_state state = rw_fragments_add(
      &on->fragments, message, &(rw_fragments_options){on->limit, on_offer, .context = on});
  grpc_byte_buffer_destroy(message);
  return state;
}

static rw_fragments_state predict(stream *on, upb_StringView bytes, upb_Arena *arena) {
  if (on->filled == 0 && (bytes.size == 0 || bytes.data[0] != WHOLE_SIZE_TAG)) {
    memcpy(on->expected, bytes.data, bytes.size);
    on->whole = bytes.size;
    return RW_FRAGMENTS_WHOLE;
  }
  const rankwire_v1_Part *part = rankwire_v1_Part_parse(bytes.data, bytes.size, arena);
  if (part == NULL) {
    return RW_FRAGMENTS_REJECTED;
  }
  upb_StringView data = rankwire_v1_Part_data(part);
  on->whole = on->filled == 0 ? rankwire_v1_Part_whole_size(part) : on->whole;
  if (on->whole != rankwire_v1_Part_whole_size(part) || on->whole > on->limit || data.size == 0 ||
      on->filled + data.size > on->whole) {
    return RW_FRAGMENTS_REJECTED;
  }
  memcpy(on->expected + on->filled, data.data, data.size);
  on->filled += data.size;
  if (on->filled < on->whole) {
    return RW_FRAGMENTS_PARTIAL;
  }
  return is_wanted(on->expected[0]) ? RW_FRAGMENTS_WHOLE : RW_FRAGMENTS_SKIPPED;
}

static void require_same_in_parts(upb_StringView whole, unsigned cuts) {
  stream on = {.limit = whole.size};
  rw_fragments_state last = is_wanted(whole.data[0]) ? RW_FRAGMENTS_WHOLE : RW_FRAGMENTS_SKIPPED;
  for (upb_StringView left = whole; left.size > 0;) {
    upb_StringView piece = fuzz_take(&left, 1 + fuzz_below(&cuts, left.size));
    grpc_byte_buffer *part = rw_slices_create();
    rw_slices_append_number(part, WHOLE_SIZE_TAG, whole.size);
    rw_slices_append_number(part, DATA_TAG, piece.size);
    fuzz_append_slices(part, piece, &cuts);
    REQUIRE(add(&on, part) == (left.size > 0 ? RW_FRAGMENTS_PARTIAL : last));
  }
  REQUIRE(last == RW_FRAGMENTS_SKIPPED || fuzz_same(on.fragments.bytes, whole));
  rw_fragments_clear(&on.fragments);
}

/* A start gives the id that the whole does, or none. As we encode a request, that is its own. */
static void check_request_id(upb_StringView bytes, upb_Arena *arena) {
  uint64_t id = rw_request_id_from_start(bytes);
  for (size_t size = 1; size < RW_MIN(bytes.size, (size_t)24); size++) {
    char *start = memcpy(gpr_malloc(size), bytes.data, size);
    uint64_t early = rw_request_id_from_start((upb_StringView){start, size});
    REQUIRE(early == 0 || early == id);
    free(start);
  }
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_parse(bytes.data, bytes.size, arena);
  const rankwire_v1_Request *request =
      message == NULL ? NULL : rankwire_v1_FromWorker_request(message);
  if (request != NULL && rankwire_v1_Request_id(request) != 0) {
    upb_StringView ours;
    ours.data = rankwire_v1_FromWorker_serialize_ex(message, kUpb_EncodeOption_SkipUnknown, arena,
                                                    &ours.size);
    REQUIRE(rw_request_id_from_start(ours) == rankwire_v1_Request_id(request));
  }
}

static rw_fragments_state step(stream *on, upb_StringView bytes, upb_Arena *arena) {
  grpc_byte_buffer *message = rw_slices_create();
  fuzz_append_slices(message, bytes, &on->cuts);
  rw_fragments_state state = add(on, message);
  REQUIRE(state == predict(on, bytes, arena));
  REQUIRE(state != RW_FRAGMENTS_REJECTED || on->filled > 0 || on->fragments.arena == NULL);
  if (state == RW_FRAGMENTS_SKIPPED) {
    REQUIRE(on->fragments.bytes.data == NULL && on->fragments.bytes.size == on->whole);
  } else if (state == RW_FRAGMENTS_WHOLE) {
    REQUIRE(fuzz_same(on->fragments.bytes, (upb_StringView){on->expected, on->whole}));
    check_request_id(on->fragments.bytes, arena);
    if (on->whole > 0) {
      require_same_in_parts(on->fragments.bytes, on->cuts);
    }
  }
  if (state != RW_FRAGMENTS_PARTIAL) {
    rw_fragments_clear(&on->fragments);
    *on = (stream){.limit = on->limit, .cuts = on->cuts};
  }
  return state;
}

bool fuzz_one(upb_StringView input) {
  stream on = {.limit = fuzz_take_byte(&input)};
  on.cuts = fuzz_take_byte(&input);
  upb_Arena *arena = rw_arena_create();
  bool too_large = false;
  while (input.size > 0 && !too_large) {
    too_large =
        step(&on, fuzz_take(&input, fuzz_take_byte(&input)), arena) == RW_FRAGMENTS_REJECTED;
  }
  rw_fragments_clear(&on.fragments);
  upb_Arena_Free(arena);
  return !too_large;
}
