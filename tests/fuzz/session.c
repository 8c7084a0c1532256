/* One end of a session between workers. The input is a byte that chooses the end and the cuts, and
 * then steps: a message from the peer, or something that the stream or the owner does. */
#include <endian.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/transport/stream/session_transport.h"
#include "tests/common/transport/simulated_time.h"
#include "tests/fuzz/support.h"

enum { COUNT_ONLY = 0x80, WITH_DATA = 0x81, PREFIX_SIZE = 8 };

/* A message has a byte for its size, and those bytes. A break has a byte for its status. */
enum { MESSAGE, WRITE, WRITTEN, BREAK, RESUME, FINISH, ABORT, EXPIRE, STEPS };

/* What is known of one stream. */
typedef struct stream_model {
  const rw_transport_events *events; /* NULL once it has closed */
  void *context;
  bool writing;
  bool synchronized;
  bool refused;   /* the session has ended it, for a malformed message */
  bool cancelled; /* the session has cancelled it */
  bool ignored;   /* its first count was out of date, or a message was malformed */
  uint64_t next;  /* the number of the next write that it should be given */
} stream_model;

static struct {
  rw_transport *session;
  enum { UNDECIDED, DECLINED, ACCEPTED } state;
  stream_model stream;
  int streams; /* that have not been destroyed */
  uint64_t sent;
  uint64_t confirmed;
  uint64_t received;
  upb_StringView expected; /* what the owner may still be given of this message */
  bool writing;
  bool finished;
  bool interrupted;
  bool closed;
  bool malformed;
} model;

static uint64_t get64(const void *bytes) {
  uint64_t value = 0;
  memcpy(&value, bytes, sizeof value);
  return le64toh(value);
}

static void start_stream(rw_transport *stream RW_UNUSED, const rw_transport_events *events,
                         void *context) {
  model.stream.events = events;
  model.stream.context = context;
}

/* Each of the owner's writes holds its own number. */
static bool write_to_stream(rw_transport *stream RW_UNUSED, const rw_batch *batch) {
  REQUIRE(model.stream.events != NULL && !model.stream.writing);
  model.stream.writing = true;
  rw_bytes first = rw_buffer_segment(batch->frames, 0);
  REQUIRE(first.size == PREFIX_SIZE);
  if (model.state != ACCEPTED) {
    REQUIRE(batch->piece_count == 0 && get64(first.data) == model.stream.next++);
    return false;
  }
  REQUIRE(get64(first.data) ==
          ((model.received << 8U) | (batch->piece_count == 0 ? COUNT_ONLY : WITH_DATA)));
  if (batch->piece_count > 0) {
    REQUIRE(model.stream.synchronized && get64(batch->pieces[0].data) == model.stream.next++);
  }
  return false;
}

static void finish_stream(rw_transport *stream RW_UNUSED, const rw_error *reason) {
  if (reason->code != RW_ABORTED) {
    fuzz_require_error(reason, RW_INVALID_ARGUMENT);
    model.stream.refused = true;
  }
}

static void cancel_stream(rw_transport *stream RW_UNUSED) { model.stream.cancelled = true; }

static void destroy_stream(rw_transport *stream) {
  model.streams--;
  free(stream);
}

static rw_transport *new_stream(bool synchronized) {
  static const rw_transport_methods methods = {start_stream,  write_to_stream, finish_stream,
                                               cancel_stream, destroy_stream,  NULL};
  model.stream = (stream_model){.synchronized = synchronized};
  model.streams++;
  rw_transport *stream = RW_NEW(rw_transport);
  stream->methods = &methods;
  return stream;
}

static void on_received(void *context RW_UNUSED, const uint8_t *data, size_t size) {
  REQUIRE(!model.closed && size > 0);
  REQUIRE(fuzz_same(fuzz_take(&model.expected, size), (upb_StringView){(const char *)data, size}));
}

static void on_caught_up(void *context RW_UNUSED) {
  REQUIRE(!model.closed && model.expected.size == 0);
}

static void on_written(void *context RW_UNUSED) {
  REQUIRE(!model.closed && model.writing);
  model.writing = false;
}

static void on_closed(void *context RW_UNUSED, rw_status code RW_UNUSED,
                      const char *details RW_UNUSED) {
  REQUIRE(!model.closed && model.stream.events == NULL);
  model.closed = true;
}

static void on_interrupted(void *context RW_UNUSED, rw_status code RW_UNUSED,
                           const char *details RW_UNUSED) {
  REQUIRE(!model.closed && !model.malformed && model.state == ACCEPTED);
  model.interrupted = true;
}

static void on_resumed(void *context RW_UNUSED) {
  REQUIRE(!model.closed && model.interrupted && model.stream.synchronized);
  model.interrupted = false;
}

/* Predicts what the session makes of a message. */
static void predict(upb_StringView message) {
  stream_model *stream = &model.stream;
  uint8_t kind = message.size == 0 ? 0 : (uint8_t)message.data[0];
  if (model.state == UNDECIDED) {
    model.state = kind == COUNT_ONLY || kind == WITH_DATA ? ACCEPTED : DECLINED;
  }
  model.expected = message;
  if (model.state == DECLINED) {
    return;
  }
  upb_StringView prefix = fuzz_take(&model.expected, PREFIX_SIZE);
  bool whole = prefix.size == PREFIX_SIZE &&
               (kind == WITH_DATA || (kind == COUNT_ONLY && model.expected.size == 0));
  uint64_t count = whole ? get64(prefix.data) >> 8U : 0;
  model.expected.size = kind == WITH_DATA && !stream->ignored ? model.expected.size : 0;
  if (stream->ignored) {
    return;
  }
  if (whole && kind == COUNT_ONLY && !stream->synchronized && count < model.confirmed) {
    stream->ignored = true;
  } else if (!whole || count < model.confirmed ||
             count > (stream->synchronized ? stream->next : model.sent)) {
    stream->ignored = model.malformed = true;
  } else {
    stream->next = stream->synchronized ? stream->next : count;
    stream->synchronized = true;
    model.confirmed = count;
    model.received += kind == WITH_DATA;
  }
}

static void receive(upb_StringView message, unsigned *cuts) {
  stream_model *stream = &model.stream;
  predict(message);
  while (message.size > 0) {
    upb_StringView piece = fuzz_take(&message, 1 + fuzz_below(cuts, message.size + 4));
    stream->events->received(stream->context, (const uint8_t *)piece.data, piece.size);
  }
  stream->events->caught_up(stream->context);
  REQUIRE(model.expected.size == 0 && stream->refused == model.malformed);
  REQUIRE(!stream->ignored || stream->refused || stream->cancelled);
}

static void close_stream(rw_status code) {
  const rw_transport_events *events = model.stream.events;
  model.stream.events = NULL;
  if (events != NULL) {
    events->closed(model.stream.context, code, "");
    REQUIRE(model.closed || model.interrupted);
  }
}

/* A caller has nothing to write before the server's first message has given it credit. */
static void write_next(void) {
  if (!model.writing && !model.finished && model.state != UNDECIDED) {
    rw_batch batch = {.frames = rw_buffer_copy(&(uint64_t){htole64(model.sent++)}, PREFIX_SIZE)};
    model.writing = true;
    REQUIRE(!model.session->methods->write(model.session, &batch));
    rw_buffer_unref(batch.frames);
  }
}

static void take_step(upb_StringView *input, unsigned *cuts) {
  stream_model *stream = &model.stream;
  unsigned step = fuzz_take_byte(input) % STEPS;
  if (step == MESSAGE) {
    upb_StringView message = fuzz_take(input, fuzz_take_byte(input));
    if (stream->events != NULL) {
      receive(message, cuts);
    }
  } else if (step == WRITE) {
    write_next();
  } else if (step == WRITTEN && stream->events != NULL && stream->writing) {
    stream->writing = false;
    stream->events->written(stream->context);
  } else if (step == BREAK) {
    close_stream(rw_status_from_number(fuzz_take_byte(input)));
  } else if (step == RESUME && rw_session_transport_prepare(model.session)) {
    REQUIRE(model.interrupted && !model.closed && stream->events == NULL);
    rw_session_transport_resume(model.session, new_stream(false));
    REQUIRE(stream->writing);
  } else if (step == FINISH && !model.writing) {
    model.finished = true;
    model.session->methods->finish(model.session, &(rw_error){.code = RW_ABORTED});
  } else if (step == ABORT) {
    model.session->methods->abort(model.session);
  } else if (step == EXPIRE && stream->events == NULL) {
    rw_session_transport_expire(model.session, rw_after(2 * RW_SECOND));
  }
  /* An idle stream has been given all that there is. */
  REQUIRE(stream->events == NULL || stream->writing || stream->ignored || !stream->synchronized ||
          (stream->next == model.sent && !model.writing));
}

bool fuzz_one(upb_StringView input) {
  static const rw_transport_events events = {on_received, on_caught_up,   on_written,
                                             on_closed,   on_interrupted, on_resumed};
  unsigned cuts = fuzz_take_byte(&input);
  bool serving = cuts % 2 == 1;
  memset(&model, 0, sizeof model);
  model.state = serving ? ACCEPTED : UNDECIDED;
  model.session = rw_session_transport_create(new_stream(serving), NULL, serving);
  model.session->methods->start(model.session, &events, NULL);
  while (input.size > 0) {
    take_step(&input, &cuts);
    simulated_time_advance(RW_SECOND);
  }
  model.session->methods->abort(model.session);
  close_stream(RW_CANCELLED);
  simulated_time_advance(0);
  REQUIRE(model.closed);
  model.session->methods->destroy(model.session);
  REQUIRE(model.streams == 0 && simulated_time_reset() == 0);
  return !model.malformed;
}
