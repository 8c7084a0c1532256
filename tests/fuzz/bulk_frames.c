/* Bulk transfers on the stream, at an end that is sending two of its own. The input is a byte that
 * chooses the end and the cuts, and then a peer's bytes, for fuzz_expand. */
#include <string.h>

#include "common/link/frame_reader.h"
#include "common/transport/bulk/bulk.h"
#include "tests/common/transport/simulated_time.h"
#include "tests/fuzz/support.h"

enum { MAX_WANTED = 300 * 1024, UNWANTED_ID = 13, MAX_TRANSFERS = 16, INDEX_BITS = 24 };
enum { OWN_TRANSFERS = 2, OWN_SIZE = RW_BULK_CHUNK_SIZE + 1 };

static const rw_address server = {"127.0.0.1", 0};

typedef struct transfer {
  uint64_t id;
  uint64_t size;
  bool awaited;
  uint64_t confirmed;
} transfer;

typedef struct receiver {
  rw_reader reader;
  rw_transport transport;
  rw_status status;
  rw_error error;
  bool serving;
  uint64_t events; /* a digest of them all */
  transfer incoming[MAX_TRANSFERS];
  size_t transfers;
  int own_payloads;
} receiver;

static receiver *current;
/* Differs between two runs, so a byte that is delivered without having been received shows. */
static uint8_t fresh_memory;

// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the linker's names.
typedef rw_buffer *allocate_fn(const size_t *, size_t);
allocate_fn __real_rw_buffer_allocate, __wrap_rw_buffer_allocate;
rw_status __wrap_rw_bulk_connection_dial(rw_bulk *bulk, rw_error *error);

rw_buffer *__wrap_rw_buffer_allocate(const size_t *sizes, size_t count) {
  rw_buffer *buffer = __real_rw_buffer_allocate(sizes, count);
  for (size_t i = 0; buffer != NULL && i < count; i++) {
    memset(rw_buffer_writable(buffer, i), fresh_memory, sizes[i]);
  }
  return buffer;
}

/* The input chooses the port, so nothing is dialled. */
rw_status __wrap_rw_bulk_connection_dial(rw_bulk *bulk RW_UNUSED, rw_error *error) {
  REQUIRE(!current->serving);
  return rw_fail(error, RW_UNAVAILABLE, "this test makes no connection");
}
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

static void record(receiver *to, uint64_t number) {
  to->events = (to->events ^ number) * 0x100000001b3U;
}

/* Like a server, it refuses an id that is in use. It wants only bulk transfers. */
static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments RW_UNUSED, bool *wanted, rw_error *error) {
  receiver *to = context;
  bool refused = to->transfers == MAX_TRANSFERS;
  for (size_t i = 0; i < to->transfers; i++) {
    refused |= to->incoming[i].id == envelope->id;
  }
  if (refused) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "its id is in use");
  }
  *wanted = to->reader.in_bulk && size <= MAX_WANTED && envelope->id != UNWANTED_ID;
  if (to->reader.in_bulk) {
    REQUIRE(rw_lane_of(size) == RW_LANE_LARGE);
    to->incoming[to->transfers++] = (transfer){envelope->id, size, *wanted, 0};
  }
  record(to, envelope->id);
  return RW_OK;
}

static void on_arrived(void *context, uint64_t id, rw_status code, rw_buffer *payload) {
  receiver *to = context;
  size_t number = 0;
  while (number < to->transfers && to->incoming[number].id != id) {
    number++;
  }
  REQUIRE(number < to->transfers && to->incoming[number].awaited);
  REQUIRE(rw_buffer_size(payload) == to->incoming[number].size);
  to->incoming[number].awaited = false;
  record(to, code);
  for (size_t i = 0; i < rw_buffer_count(payload); i++) {
    rw_bytes segment = rw_buffer_segment(payload, i);
    for (size_t at = 0; at < segment.size; at += RW_MAX(RW_MIN(segment.size - at - 1, 61), 1)) {
      record(to, ((const uint8_t *)segment.data)[at]);
    }
  }
  rw_buffer_unref(payload);
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code RW_UNUSED,
                              uint64_t id RW_UNUSED, rw_error *error RW_UNUSED) {
  REQUIRE(kind != RW_FRAME_BULK);
  record(context, kind);
  return RW_OK;
}

/* A payload is confirmed whole only once it has been delivered, or if it is not wanted. */
static void require_true(receiver *to, const rw_bulk_message *message) {
  uint64_t number = message->id >> INDEX_BITS;
  uint64_t index = message->id % (1U << INDEX_BITS);
  if (message->code == RW_BULK_CHUNK) {
    REQUIRE(number < OWN_TRANSFERS && index < 2);
    REQUIRE(rw_buffer_size(message->body) == (index == 0 ? RW_BULK_CHUNK_SIZE : 1));
    return;
  }
  REQUIRE(message->code == RW_BULK_CONFIRM && number < to->transfers);
  transfer *known = &to->incoming[number];
  uint64_t chunks = (known->size + RW_BULK_CHUNK_SIZE - 1) / RW_BULK_CHUNK_SIZE;
  REQUIRE(index > known->confirmed && index <= chunks - known->awaited);
  known->confirmed = index;
}

static void take_messages(void *context) {
  receiver *to = context;
  for (rw_bulk_message message; rw_bulk_next(to->transport.bulk, false, &message);) {
    require_true(to, &message);
    record(to, message.id);
    rw_buffer_unref(message.body);
  }
}

static void count_release(void *context) { ((receiver *)context)->own_payloads--; }

static void begin(receiver *to, rw_bulk_poller *poller, bool serving) {
  static const rw_reader_events events = {on_announced, on_arrived, on_signalled};
  static uint8_t own[OWN_SIZE];
  *to = (receiver){.serving = serving, .events = 1, .own_payloads = OWN_TRANSFERS};
  rw_bulk_options options = {
      .poller = poller, .server = serving ? NULL : &server, .window = RW_MIB};
  to->transport.bulk = rw_bulk_create(options, (rw_bulk_events){on_arrived, take_messages}, to);
  rw_reader_init(&to->reader, &events, to);
  to->reader.transport = &to->transport;
  for (uint64_t id = 0; id < OWN_TRANSFERS; id++) {
    rw_buffer *payload = rw_buffer_wrap(&(rw_bytes){own, sizeof own}, 1, count_release, to);
    REQUIRE(rw_bulk_send(to->transport.bulk, id, payload));
    rw_buffer_unref(payload);
  }
}

/* `cuts` is NULL to give it all at once. */
static void run(receiver *to, upb_StringView stream, bool serving, unsigned *cuts) {
  rw_bulk_poller *poller = rw_bulk_poller_create(NULL);
  current = to;
  fresh_memory = cuts == NULL ? 0 : UINT8_MAX;
  begin(to, poller, serving);
  while (stream.size > 0 && to->status == RW_OK) {
    size_t most = cuts != NULL && fuzz_below(cuts, 2) == 0 ? 20 : stream.size;
    upb_StringView piece = fuzz_take(&stream, cuts == NULL ? most : 1 + fuzz_below(cuts, most));
    to->status = rw_reader_feed(&to->reader, (const uint8_t *)piece.data, piece.size, &to->error);
  }
  simulated_time_advance(50 * RW_MILLISECOND);
  REQUIRE(rw_bulk_has_room(to->transport.bulk));
  REQUIRE(rw_bulk_is_sending(to->transport.bulk) == (to->own_payloads > 0));
  rw_reader_clear(&to->reader);
  rw_bulk_stop(to->transport.bulk);
  rw_bulk_destroy(to->transport.bulk);
  rw_bulk_poller_destroy(poller);
  current = NULL;
  REQUIRE(to->own_payloads == 0 && simulated_time_reset() == 0);
}

bool fuzz_one(upb_StringView input) {
  unsigned cuts = fuzz_take_byte(&input);
  bool serving = cuts % 2 == 1;
  upb_StringView stream = fuzz_expand(input);
  receiver whole;
  receiver cut;
  run(&whole, stream, serving, NULL);
  run(&cut, stream, serving, &cuts);
  REQUIRE(cut.status == whole.status && cut.events == whole.events);
  if (whole.status != RW_OK) {
    fuzz_require_error(&whole.error, RW_INVALID_ARGUMENT);
  }
  return whole.status == RW_OK;
}
