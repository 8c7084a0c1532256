/* The bytes of two bulk connections after their handshakes. The input is steps: bytes on one of
 * them, or something that the stream says. Headers come from the input, and each is followed by the
 * true bytes of the chunk that it names. */
#include <endian.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/buffer.h"
#include "tests/common/transport/open_connection.h"
#include "tests/common/transport/simulated_time.h"
#include "tests/fuzz/support.h"

enum { HEADER_SIZE = 12, INDEX_BITS = 24, MAX_TRANSFERS = 4, MAX_CHUNKS = 3, CONNECTIONS = 2 };
enum { MAX_STEPS = 64 };

/* A step's byte also chooses the connection, and the next byte is its argument. HEADER takes up to
 * that many bytes of the input, and BODY sends up to that many KiB. */
enum { HEADER, BODY, ANNOUNCE, ABANDON, RECONNECT, STEPS };

typedef struct transfer {
  size_t size;
  bool awaited;
  bool sent[MAX_CHUNKS]; /* whole, on some connection */
} transfer;

typedef struct sender {
  uint64_t id;
  int socket;
  uint8_t header[HEADER_SIZE];
  size_t done;   /* of the header and its chunk */
  bool may_fail; /* it has sent a header that is wrong, or may turn out to be */
} sender;

static struct {
  rw_bulk_poller *poller;
  rw_bulk *bulk;
  transfer transfers[MAX_TRANSFERS];
  size_t announced;
  sender senders[CONNECTIONS];
  uint64_t highest; /* of the transfers that a header has named */
  bool reconnected;
  bool failed;
} model;

/* A chunk that cannot exist gets the bytes of some other. */
static const uint8_t *bytes_of(uint64_t number, uint64_t index) {
  static uint8_t text[(MAX_CHUNKS * RW_BULK_CHUNK_SIZE) + MAX_TRANSFERS];
  static unsigned state;
  for (size_t i = state == 0 ? 0 : sizeof text; i < sizeof text; i++) {
    text[i] = (uint8_t)fuzz_below(&state, 256);
  }
  return text + (number % MAX_TRANSFERS) + (index % MAX_CHUNKS * RW_BULK_CHUNK_SIZE);
}

static size_t chunk_size(const transfer *whole, uint64_t index) {
  size_t start = RW_MIN(index * RW_BULK_CHUNK_SIZE, whole->size);
  return RW_MIN(whole->size - start, (size_t)RW_BULK_CHUNK_SIZE);
}

static bool is_sent(const transfer *whole) {
  bool sent = true;
  for (size_t index = 0; chunk_size(whole, index) > 0; index++) {
    sent = sent && whole->sent[index];
  }
  return sent;
}

static void on_arrived(void *context RW_UNUSED, uint64_t id, rw_status code, rw_buffer *payload) {
  REQUIRE(id < model.announced && model.transfers[id].awaited && code == RW_OK);
  transfer *whole = &model.transfers[id];
  whole->awaited = false;
  REQUIRE(is_sent(whole) && rw_buffer_size(payload) == whole->size);
  const uint8_t *expected = bytes_of(id, 0);
  for (size_t i = 0; i < rw_buffer_count(payload); i++) {
    rw_bytes segment = rw_buffer_segment(payload, i);
    REQUIRE(memcmp(segment.data, expected, segment.size) == 0);
    expected += segment.size;
  }
  rw_buffer_unref(payload);
}

static void on_flush(void *context RW_UNUSED) {}

static void serve(void) {
  for (uint64_t id = 0; (id = open_connection_poll(model.poller)) != 0;) {
    open_connection_serve(model.poller, id);
  }
}

/* The far end of the old one sees its end, unless it waits for an announcement. */
static void reconnect(sender *from) {
  if (from->id != 0) {
    close(from->socket);
    serve();
    open_connection_break(model.poller, from->id);
  }
  int sockets[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets) == 0);
  *from = (sender){.id = open_connection_add(model.bulk, sockets[0]), .socket = sockets[1]};
}

static size_t put(sender *from, const void *data, size_t size) {
  ssize_t count = send(from->socket, data, size, MSG_NOSIGNAL);
  from->done += (size_t)RW_MAX(count, 0);
  return (size_t)RW_MAX(count, 0);
}

static void send_header(sender *from, upb_StringView bytes) {
  if (from->done < HEADER_SIZE) {
    size_t size = RW_MIN(bytes.size, HEADER_SIZE - from->done);
    memcpy(from->header + from->done, bytes.data, size);
    put(from, bytes.data, size);
  }
}

static void send_body(sender *from, size_t most) {
  if (from->done < HEADER_SIZE) {
    return;
  }
  uint64_t chunk = 0;
  uint32_t size = 0;
  memcpy(&chunk, from->header, sizeof chunk);
  memcpy(&size, from->header + sizeof chunk, sizeof size);
  size = le32toh(size);
  uint64_t number = le64toh(chunk) >> INDEX_BITS;
  uint64_t index = le64toh(chunk) % (1U << INDEX_BITS);
  model.highest = RW_MAX(model.highest, number);
  const transfer *known = number < model.announced ? &model.transfers[number] : NULL;
  from->may_fail |= known == NULL || size == 0 || size != chunk_size(known, index);
  if (size > RW_BULK_CHUNK_SIZE) {
    return;
  }
  size_t end = RW_MIN(from->done + most, HEADER_SIZE + size);
  while (from->done < end &&
         put(from, bytes_of(number, index) + from->done - HEADER_SIZE, end - from->done) > 0 &&
         from->done < end) {
    serve();
  }
  if (from->done == HEADER_SIZE + size) {
    from->done = 0;
    if (number < MAX_TRANSFERS && index < MAX_CHUNKS) {
      model.transfers[number].sent[index] = true;
    }
  }
}

/* The argument chooses the size, the segments, and whether it is wanted. */
static void announce(unsigned argument) {
  static const size_t sizes[] = {RW_BULK_CHUNK_SIZE / 2 + 1, RW_BULK_CHUNK_SIZE,
                                 RW_BULK_CHUNK_SIZE + 1, (2 * RW_BULK_CHUNK_SIZE) + 100};
  transfer *next = &model.transfers[model.announced];
  next->size = sizes[argument % RW_COUNT(sizes)];
  next->awaited = argument < 0xf0;
  size_t first = next->size * (argument / 4 % 4) / 3;
  size_t segments[] = {first, 0, next->size - first};
  rw_buffer *payload = next->awaited ? rw_buffer_allocate(segments, RW_COUNT(segments)) : NULL;
  for (size_t i = 0; i < rw_buffer_count(payload); i++) {
    memset(rw_buffer_writable(payload, i), 0, segments[i]);
  }
  rw_bulk_receive(model.bulk, model.announced++, RW_OK, next->size, payload);
}

static void take_step(upb_StringView *input) {
  unsigned choice = fuzz_take_byte(input);
  unsigned argument = fuzz_take_byte(input);
  unsigned step = choice / CONNECTIONS % STEPS;
  sender *from = &model.senders[choice % CONNECTIONS];
  if (step == HEADER) {
    send_header(from, fuzz_take(input, argument % (HEADER_SIZE + 1)));
    send_body(from, 0);
  } else if (step == BODY) {
    send_body(from, argument * RW_KIB);
  } else if (step == ANNOUNCE && model.announced < MAX_TRANSFERS) {
    announce(argument);
  } else if (step == ABANDON && argument < model.announced) {
    REQUIRE(rw_bulk_handle(model.bulk, RW_BULK_ABANDON, argument, (rw_bytes){"", 0}));
    model.transfers[argument].awaited = false;
  } else if (step == RECONNECT) {
    model.reconnected = true;
    reconnect(from);
  }
  serve();
  for (size_t i = 0; i < CONNECTIONS; i++) {
    bool failed = !open_connection_exists(model.poller, model.senders[i].id);
    REQUIRE(!failed || model.senders[i].may_fail);
    model.failed |= failed;
  }
  /* Unless bytes were lost, or wait behind a chunk that is not announced, all have been read. */
  for (size_t i = 0; i < model.announced; i++) {
    REQUIRE(model.failed || model.reconnected || model.highest >= model.announced ||
            !model.transfers[i].awaited || !is_sent(&model.transfers[i]));
  }
}

/* Whatever came before, a new connection that carries every chunk completes every transfer. */
static void require_all_arrive_when_sent_again(sender *from) {
  reconnect(from);
  for (uint64_t number = 0; number < model.announced; number++) {
    const transfer *each = &model.transfers[number];
    for (uint64_t index = 0; each->awaited && chunk_size(each, index) > 0; index++) {
      char header[HEADER_SIZE];
      memcpy(mempcpy(header, &(uint64_t){htole64((number << INDEX_BITS) | index)}, 8),
             &(uint32_t){htole32((uint32_t)chunk_size(each, index))}, 4);
      send_header(from, (upb_StringView){header, sizeof header});
      send_body(from, RW_BULK_CHUNK_SIZE);
      serve();
    }
    REQUIRE(!each->awaited);
  }
}

bool fuzz_one(upb_StringView input) {
  memset(&model, 0, sizeof model);
  model.poller = rw_bulk_poller_create(NULL);
  model.bulk = rw_bulk_create((rw_bulk_options){.poller = model.poller, .window = RW_MIB},
                              (rw_bulk_events){on_arrived, on_flush}, NULL);
  for (size_t i = 0; i < CONNECTIONS; i++) {
    reconnect(&model.senders[i]);
  }
  for (int steps = 0; input.size > 0 && steps < MAX_STEPS; steps++) {
    take_step(&input);
  }
  require_all_arrive_when_sent_again(&model.senders[0]);
  rw_bulk_stop(model.bulk);
  rw_bulk_destroy(model.bulk);
  rw_bulk_poller_destroy(model.poller);
  for (size_t i = 0; i < CONNECTIONS; i++) {
    close(model.senders[i].socket);
  }
  REQUIRE(simulated_time_reset() == 0);
  return !model.failed;
}
