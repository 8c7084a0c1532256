/* The fast path. The input is a byte that chooses the cuts, and then a peer's bytes, for
 * fuzz_expand. */
#include <openssl/sha.h>
#include <string.h>

#include "common/grpc/slices.h"
#include "common/link/frame_reader.h"
#include "common/link/frame_writer.h"
#include "common/transport/shm/segment.h"
#include "common/transport/stream/stream_transport.h"
#include "proto/peer.upb.h"
#include "tests/fuzz/support.h"

enum { MAX_WANTED = 200 * 1024, UNWANTED_ID = 13 };

typedef struct announcement {
  rw_envelope envelope;
  char function[RW_MAX_NAME + 1];
  uint64_t size;
  size_t segments;
  bool awaited;
  char label[RW_MAX_METADATA];
} announcement;

typedef struct receiver {
  rw_reader reader;
  rw_status status;
  rw_error error;
  announcement lanes[RW_LANES];
  uint64_t events;   /* a digest of them all */
  uint64_t messages; /* a sum of the digests of those that arrived, in whatever order */
  rw_writer *echo;   /* is given what arrives; may be NULL */
} receiver;

static uint64_t mix(uint64_t digest, uint64_t number) { return (digest ^ number) * 0x100000001b3U; }

static uint64_t mix_bytes(uint64_t digest, const void *data, size_t size) {
  uint8_t hash[SHA_DIGEST_LENGTH];
  uint64_t number = 0;
  memcpy(&number, SHA1(data, size, hash), sizeof number);
  return mix(digest, number);
}

static uint64_t digest_of(const announcement *message) {
  const rw_envelope *envelope = &message->envelope;
  const uint64_t numbers[] = {envelope->kind,       envelope->id,         envelope->code,
                              envelope->timeout_us, envelope->generation, message->size,
                              message->segments,    envelope->serial_key};
  uint64_t digest = mix_bytes(1, numbers, sizeof numbers);
  digest = mix_bytes(digest, message->label, envelope->label.size);
  return mix_bytes(digest, message->function, strlen(message->function));
}

static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments, bool *wanted, rw_error *error) {
  (void)error;
  receiver *to = context;
  REQUIRE(envelope->kind == RW_FRAME_REQUEST || envelope->kind == RW_FRAME_REPLY);
  REQUIRE(segments <= RW_MAX_SEGMENTS && strlen(envelope->function) <= RW_MAX_NAME);
  REQUIRE(rw_request_cost(size, segments) > (int64_t)size && (int64_t)size >= 0);
  announcement *message = &to->lanes[rw_lane_of(size)];
  REQUIRE(!message->awaited);
  *wanted = size <= MAX_WANTED && envelope->id != UNWANTED_ID;
  *message = (announcement){*envelope, "", size, segments, *wanted, {0}};
  memcpy(message->function, envelope->function, strlen(envelope->function));
  message->envelope.function = message->function;
  if (envelope->label.size > 0) {
    message->envelope.label.data =
        memcpy(message->label, envelope->label.data, envelope->label.size);
  }
  to->events = mix(to->events, digest_of(message));
  return RW_OK;
}

static void on_arrived(void *context, uint64_t id, rw_status code, rw_buffer *payload) {
  receiver *to = context;
  announcement *message = &to->lanes[rw_lane_of(rw_buffer_size(payload))];
  REQUIRE(payload != NULL && message->awaited);
  REQUIRE(id == message->envelope.id && code == message->envelope.code);
  REQUIRE(rw_buffer_size(payload) == message->size);
  REQUIRE(rw_buffer_count(payload) == message->segments);
  message->awaited = false;
  uint64_t digest = digest_of(message);
  for (size_t i = 0; i < message->segments; i++) {
    rw_bytes segment = rw_buffer_segment(payload, i);
    REQUIRE(segment.size == 0 || (uintptr_t)segment.data % RW_SEGMENT_ALIGNMENT == 0);
    digest = mix_bytes(digest, segment.data, segment.size);
  }
  to->events = mix(to->events, digest);
  to->messages += digest;
  if (to->echo != NULL) {
    rw_writer_message(to->echo, &message->envelope, payload);
  }
  rw_buffer_unref(payload);
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code, uint64_t id,
                              rw_error *error) {
  (void)error;
  receiver *to = context;
  REQUIRE((kind >= RW_FRAME_ABANDON && kind <= RW_FRAME_PONG) || kind == RW_FRAME_FEATURES);
  if (kind == RW_FRAME_ABANDON) {
    REQUIRE(id == to->lanes[RW_LANE_LARGE].envelope.id);
    to->lanes[RW_LANE_LARGE].awaited = false;
  }
  to->events = mix(mix(mix(to->events, kind), code), id);
  return RW_OK;
}

static void begin(receiver *to, rw_writer *echo) {
  static const rw_reader_events events = {on_announced, on_arrived, on_signalled};
  *to = (receiver){.events = 1, .echo = echo};
  rw_reader_init(&to->reader, &events, to);
}

static void feed(void *context, const uint8_t *data, size_t size) {
  receiver *to = context;
  if (to->status == RW_OK) {
    to->status = rw_reader_feed(&to->reader, data, size, &to->error);
  }
  REQUIRE(to->reader.frame_capacity <=
          RW_FRAME_HEADER_SIZE + rw_envelope_size(RW_MAX_NAME, RW_MAX_METADATA, RW_MAX_SEGMENTS));
}

static void require_same_when_cut(const receiver *whole, upb_StringView stream, unsigned state) {
  receiver cut;
  begin(&cut, NULL);
  while (stream.size > 0) {
    upb_StringView piece = fuzz_take(&stream, fuzz_below(&state, stream.size + 1));
    grpc_byte_buffer *message = rw_slices_create_field(piece.size);
    fuzz_append_slices(message, piece, &state);
    REQUIRE(rw_frames_unwrap(message, feed, &cut));
    grpc_byte_buffer_destroy(message);
  }
  REQUIRE(cut.status == whole->status && cut.events == whole->events);
  REQUIRE(strcmp(cut.error.message, whole->error.message) == 0);
  rw_reader_clear(&cut.reader);
}

static void require_same_when_written_again(const receiver *first) {
  receiver second;
  begin(&second, NULL);
  for (rw_batch batch; rw_writer_take(first->echo, &batch);) {
    rw_bytes frames = rw_buffer_segment(batch.frames, 0);
    feed(&second, frames.data, frames.size);
    for (size_t i = 0; i < batch.piece_count; i++) {
      feed(&second, batch.pieces[i].data, batch.pieces[i].size);
    }
    rw_buffer_unref(batch.frames);
    rw_buffer_unref(batch.payload);
  }
  REQUIRE(second.status == RW_OK && second.messages == first->messages);
  rw_reader_clear(&second.reader);
}

static rw_shm_segment *shared_segment(rw_transport *transport) {
  (void)transport;
  static rw_shm_segment *segment;
  REQUIRE(segment != NULL || rw_shm_open(NULL, &segment, NULL) == RW_OK);
  return segment;
}

static rw_status want_most(void *context, const rw_envelope *envelope, uint64_t size,
                           size_t segments, bool *wanted, rw_error *error) {
  (void)segments;
  (void)error;
  const rw_reader *reader = context;
  *wanted = (reader->placed || size <= MAX_WANTED) && envelope->id != UNWANTED_ID;
  return RW_OK;
}

static void require_on_payload_arena(void *context, uint64_t id, rw_status code,
                                     rw_buffer *payload) {
  (void)context;
  (void)id;
  (void)code;
  const rw_shm_segment *segment = shared_segment(NULL);
  bool lent = !LIST_EMPTY(&segment->leases);
  for (size_t i = 0; lent && i < rw_buffer_count(payload); i++) {
    rw_bytes bytes = rw_buffer_segment(payload, i);
    size_t offset = (uintptr_t)bytes.data - (uintptr_t)segment->region.memory - segment->in_arena;
    REQUIRE(offset <= RW_SHM_ARENA_SIZE && bytes.size <= RW_SHM_ARENA_SIZE - offset);
    REQUIRE(offset % RW_SEGMENT_ALIGNMENT == 0);
  }
  rw_buffer_unref(payload);
}

static rw_status ignore_signal(void *context, rw_frame_kind kind, uint8_t code, uint64_t id,
                               rw_error *error) {
  (void)context;
  (void)kind;
  (void)code;
  (void)id;
  (void)error;
  return RW_OK;
}

/* Here the bytes come through shared memory, where they may place payloads. */
static void require_places_on_the_peers_payload_arena(upb_StringView stream) {
  static const rw_reader_events events = {want_most, require_on_payload_arena, ignore_signal};
  static const rw_transport_methods methods = {.segment = shared_segment};
  rw_transport transport = {.methods = &methods, .shared = true};
  rw_reader reader;
  rw_error error;
  rw_reader_init(&reader, &events, &reader);
  reader.transport = &transport;
  if (rw_reader_feed(&reader, (const uint8_t *)stream.data, stream.size, &error) != RW_OK) {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
  }
  rw_reader_clear(&reader);
  REQUIRE(LIST_EMPTY(&shared_segment(NULL)->leases));
}

static void collect(void *context, const uint8_t *data, size_t size) {
  char **end = context;
  *end = mempcpy(*end, data, size);
}

/* Here the input is a whole gRPC message. */
static void require_prefix_read_as_protobuf_does(upb_StringView input, unsigned state) {
  upb_Arena *arena = rw_arena_create();
  grpc_byte_buffer *message = rw_slices_create();
  fuzz_append_slices(message, input, &state);
  char *start = upb_Arena_Malloc(arena, input.size + 1);
  char *end = start;
  const rankwire_v1_Frames *frames = rankwire_v1_Frames_parse(input.data, input.size, arena);
  if (rw_frames_unwrap(message, collect, (void *)&end)) {
    REQUIRE(frames != NULL);
    REQUIRE(
        fuzz_same(rankwire_v1_Frames_data(frames), (upb_StringView){start, (size_t)(end - start)}));
  } else {
    REQUIRE(end == start);
    REQUIRE(frames == NULL || input.data[0] != RW_FIELD_ONE_TAG ||
            input.size > rankwire_v1_Frames_data(frames).size + 2);
  }
  grpc_byte_buffer_destroy(message);
  upb_Arena_Free(arena);
}

bool fuzz_one(upb_StringView input) {
  unsigned cuts = fuzz_take_byte(&input);
  require_prefix_read_as_protobuf_does(input, cuts);
  upb_StringView stream = fuzz_expand(input);
  rw_writer echo;
  rw_writer_init(&echo);
  receiver whole;
  begin(&whole, &echo);
  feed(&whole, (const uint8_t *)stream.data, stream.size);
  if (whole.status != RW_OK) {
    fuzz_require_error(&whole.error, RW_INVALID_ARGUMENT);
  }
  require_same_when_cut(&whole, stream, cuts);
  require_same_when_written_again(&whole);
  require_places_on_the_peers_payload_arena(stream);
  rw_reader_clear(&whole.reader);
  rw_writer_clear(&echo);
  return whole.status == RW_OK;
}
