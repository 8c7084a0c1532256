#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/protobuf.h"
#include "common/link/frame_reader.h"
#include "common/link/frame_writer.h"

enum { MESSAGES = 24 };

typedef struct inbox {
  rw_buffer *payloads[MESSAGES];
  size_t order[MESSAGES];
  size_t arrivals;
  size_t abandoned;
  uint64_t limit;
  char label[RW_MAX_METADATA];    /* of the last message */
  uint64_t serial_keys[MESSAGES]; /* those that are not 0, as they were announced */
  size_t serial_count;
} inbox;

static rw_status announced(void *context, const rw_envelope *envelope, uint64_t size,
                           size_t segments, bool *wanted, rw_error *error) {
  (void)segments;
  (void)error;
  rw_view_to_string(((inbox *)context)->label, RW_MAX_METADATA,
                    (upb_StringView){envelope->label.data, envelope->label.size});
  inbox *box = context;
  if (envelope->serial_key != 0 && box->serial_count < MESSAGES) {
    box->serial_keys[box->serial_count++] = envelope->serial_key;
  }
  *wanted = envelope->id < MESSAGES && size <= ((inbox *)context)->limit;
  return RW_OK;
}

static void arrived(void *context, uint64_t id, rw_status code, rw_buffer *payload) {
  (void)code;
  inbox *box = context;
  rw_buffer_unref(box->payloads[id]);
  box->payloads[id] = payload;
  box->order[box->arrivals++ % MESSAGES] = id;
}

static rw_status signalled(void *context, rw_frame_kind kind, uint8_t code, uint64_t id,
                           rw_error *error) {
  (void)code;
  (void)id;
  (void)error;
  ((inbox *)context)->abandoned += kind == RW_FRAME_ABANDON;
  return RW_OK;
}

static const rw_reader_events events = {announced, arrived, signalled};

typedef struct pipe_ends {
  rw_writer writer;
  rw_reader reader;
  inbox box;
  unsigned seed;
} pipe_ends;

static void open_pipe(pipe_ends *ends, unsigned seed) {
  *ends = (pipe_ends){.box.limit = 4 * RW_MIB, .seed = seed};
  rw_writer_init(&ends->writer);
  rw_reader_init(&ends->reader, &events, &ends->box);
}

static void close_pipe(pipe_ends *ends) {
  rw_writer_clear(&ends->writer);
  rw_reader_clear(&ends->reader);
  for (size_t i = 0; i < MESSAGES; i++) {
    rw_buffer_unref(ends->box.payloads[i]);
  }
}

static size_t below(pipe_ends *ends, size_t limit) { return (size_t)rand_r(&ends->seed) % limit; }

static void feed_in_scraps(pipe_ends *ends, rw_bytes bytes) {
  for (size_t at = 0; at < bytes.size;) {
    size_t step = 1 + below(ends, below(ends, 2) ? 20 : 50000);
    step = RW_MIN(step, bytes.size - at);
    rw_error error;
    if (rw_reader_feed(&ends->reader, (const uint8_t *)bytes.data + at, step, &error) != RW_OK) {
      cr_assert_fail("%s", error.message);
    }
    at += step;
  }
}

static bool carry_one_write(pipe_ends *ends) {
  rw_batch batch;
  if (!rw_writer_take(&ends->writer, &batch)) {
    return false;
  }
  feed_in_scraps(ends, rw_buffer_segment(batch.frames, 0));
  for (size_t i = 0; i < batch.piece_count; i++) {
    feed_in_scraps(ends, batch.pieces[i]);
  }
  rw_buffer_unref(batch.frames);
  rw_buffer_unref(batch.payload);
  return true;
}

static uint8_t noise[2 * RW_MIB];

static void send_payload(pipe_ends *ends, uint64_t id, rw_buffer *payload) {
  rw_envelope envelope = {.kind = RW_FRAME_REQUEST, .id = id, .function = "f"};
  rw_writer_message(&ends->writer, &envelope, payload);
}

static void send_size(pipe_ends *ends, uint64_t id, size_t size) {
  rw_buffer *payload = rw_buffer_wrap(&(rw_bytes){noise, size}, 1, NULL, NULL);
  send_payload(ends, id, payload);
  rw_buffer_unref(payload);
}

static rw_buffer *random_payload(pipe_ends *ends) {
  static const size_t scales[] = {1, 100, 3000, 70000, 400000};
  rw_bytes segments[200];
  size_t scale = scales[below(ends, RW_COUNT(scales))];
  size_t count = below(ends, scale <= 3000 ? RW_COUNT(segments) : 4);
  for (size_t i = 0; i < count; i++) {
    segments[i] = (rw_bytes){noise + below(ends, RW_MIB), below(ends, scale)};
  }
  return rw_buffer_wrap(segments, count, NULL, NULL);
}

static bool same_segments(const rw_buffer *sent, const rw_buffer *got) {
  bool same = got != NULL && rw_buffer_count(sent) == rw_buffer_count(got);
  for (size_t i = 0; same && i < rw_buffer_count(sent); i++) {
    rw_bytes a = rw_buffer_segment(sent, i);
    rw_bytes b = rw_buffer_segment(got, i);
    same = a.size == b.size && memcmp(a.data, b.data, a.size) == 0 && (uintptr_t)b.data % 64 == 0;
  }
  return same;
}

Test(frames, any_payloads_arrive_with_their_segments_however_the_bytes_are_cut) {
  for (size_t i = 0; i < sizeof noise; i++) {
    noise[i] = (uint8_t)((i * 2654435761U) >> 13U);
  }
  for (unsigned seed = 0; seed < 100; seed++) {
    pipe_ends ends;
    open_pipe(&ends, seed);
    rw_buffer *sent[MESSAGES];
    for (size_t id = 0; id < MESSAGES; id++) {
      sent[id] = random_payload(&ends);
      send_payload(&ends, id, sent[id]);
      while (below(&ends, 2) && carry_one_write(&ends)) {
      }
    }
    while (carry_one_write(&ends)) {
    }
    cr_assert_eq(ends.box.arrivals, MESSAGES, "seed %u", seed);
    for (size_t id = 0; id < MESSAGES; id++) {
      cr_assert(same_segments(sent[id], ends.box.payloads[id]), "seed %u, message %zu", seed, id);
      rw_buffer_unref(sent[id]);
    }
    close_pipe(&ends);
  }
}

Test(frames, a_burst_of_small_messages_is_one_write) {
  pipe_ends ends;
  open_pipe(&ends, 1);
  for (size_t id = 0; id < MESSAGES; id++) {
    send_size(&ends, id, 64);
  }
  cr_assert(carry_one_write(&ends));
  cr_assert_eq(ends.box.arrivals, MESSAGES);
  close_pipe(&ends);
}

Test(frames, a_small_message_overtakes_a_large_one_whose_bytes_are_not_copied) {
  pipe_ends ends;
  open_pipe(&ends, 1);
  send_size(&ends, 0, sizeof noise);
  carry_one_write(&ends);
  send_size(&ends, 1, 8);
  carry_one_write(&ends);
  cr_assert(ends.box.arrivals == 1 && ends.box.order[0] == 1);
  rw_batch batch;
  cr_assert(rw_writer_take(&ends.writer, &batch));
  const uint8_t *piece = batch.pieces[0].data;
  cr_assert(piece > noise && piece < noise + sizeof noise);
  rw_buffer_unref(batch.frames);
  rw_buffer_unref(batch.payload);
  close_pipe(&ends);
}

Test(frames, an_abandoned_or_unwanted_payload_does_not_disturb_the_next) {
  pipe_ends ends;
  open_pipe(&ends, 1);
  ends.box.limit = RW_MIB;
  send_size(&ends, 0, RW_MIB);
  send_size(&ends, 1, RW_MIB);
  send_size(&ends, 2, RW_MIB + 1);
  send_size(&ends, 3, RW_MIB);
  carry_one_write(&ends);
  cr_assert_not(rw_writer_abandon(&ends.writer, 0));
  cr_assert(rw_writer_abandon(&ends.writer, 1));
  while (carry_one_write(&ends)) {
  }
  cr_assert(ends.box.arrivals == 1 && ends.box.order[0] == 3 && ends.box.abandoned == 1);
  close_pipe(&ends);
}

Test(frames, a_label_travels_with_a_payload_of_either_lane) {
  pipe_ends ends;
  open_pipe(&ends, 1);
  for (size_t id = 0; id < 2; id++) {
    char label[] = {'m', '.', (char)('a' + id), '\0'};
    rw_envelope envelope = {RW_FRAME_REQUEST, id, .function = "f", .label = {label, 3}};
    rw_buffer *payload = rw_buffer_wrap(&(rw_bytes){noise, 1 + (id * RW_MIB)}, 1, NULL, NULL);
    rw_writer_message(&ends.writer, &envelope, payload);
    label[0] = '?';
    while (carry_one_write(&ends)) {
    }
    cr_assert_str_eq(ends.box.label, id == 0 ? "m.a" : "m.b");
    cr_assert_eq(rw_buffer_size(ends.box.payloads[id]), rw_buffer_size(payload));
    rw_buffer_unref(payload);
  }
  close_pipe(&ends);
}

static void add_noise(pipe_ends *ends, rw_envelope envelope, size_t size) {
  rw_buffer *payload = rw_buffer_wrap(&(rw_bytes){noise, size}, 1, NULL, NULL);
  rw_writer_message(&ends->writer, &envelope, payload);
  rw_buffer_unref(payload);
}

Test(frames, serial_keys_are_announced_in_order_if_the_writer_says_so) {
  static const size_t sizes[] = {0, 60 * RW_KIB, 64 * RW_KIB, 65 * RW_KIB, 300 * RW_KIB};
  for (unsigned seed = 0; seed < 20; seed++) {
    unsigned state = seed;
    pipe_ends ends;
    open_pipe(&ends, seed + 1);
    uint64_t keys = 0;
    for (size_t id = 0; id < MESSAGES; id++) {
      size_t size = sizes[rand_r(&state) % RW_COUNT(sizes)];
      bool serial = rand_r(&state) % 3 > 0;
      while (serial && !rw_writer_keeps_order(&ends.writer, rw_lane_of(size))) {
        cr_assert(carry_one_write(&ends));
      }
      add_noise(&ends,
                (rw_envelope){RW_FRAME_REQUEST, id, .function = "f", .label = {"label", id % 6},
                              .serial_key = serial ? UINT64_MAX - keys++ : 0},
                size);
    }
    while (carry_one_write(&ends)) {
    }
    cr_assert_eq(ends.box.serial_count, keys);
    for (uint64_t i = 0; i < keys; i++) {
      cr_assert_eq(ends.box.serial_keys[i], UINT64_MAX - i, "seed %u", seed);
    }
    close_pipe(&ends);
  }
}

Test(frames, metadata_of_an_unknown_key_is_skipped) {
  static const uint8_t request[] = {RW_FRAME_REQUEST,  [3] = 7, 23, [32] = 200, 2, 'x', 'y',
                                    RW_METADATA_LABEL, 1,       'f'};
  pipe_ends ends;
  open_pipe(&ends, 1);
  feed_in_scraps(&ends, (rw_bytes){request, sizeof request});
  cr_assert_eq(ends.box.arrivals, 1);
  cr_assert_str_eq(ends.box.label, "f");
  close_pipe(&ends);
}

static void assert_malformed(const char *cause, const void *bytes, size_t size) {
  pipe_ends ends;
  open_pipe(&ends, 1);
  rw_error error;
  cr_assert_eq(rw_reader_feed(&ends.reader, bytes, size, &error), RW_INVALID_ARGUMENT, "%s", cause);
  cr_assert_not_null(strstr(error.message, cause), "%s", error.message);
  close_pipe(&ends);
}

Test(frames, each_malformed_frame_is_named) {
  assert_malformed("kind 99", (uint8_t[16]){99}, 16);
  assert_malformed("kind 7 with a body", (uint8_t[16]){RW_FRAME_PING, [4] = 1}, 16);
  assert_malformed("a body of that size", (uint8_t[16]){RW_FRAME_REQUEST, [7] = 0xff}, 16);
  assert_malformed("a chunk does not belong", (uint8_t[16]){RW_FRAME_CHUNK, [4] = 1}, 16);
  assert_malformed("does not fit", (uint8_t[32]){RW_FRAME_REQUEST, [4] = 16, [24] = 1}, 32);
  assert_malformed("NUL", (uint8_t[33]){RW_FRAME_REQUEST, [2] = 1, [4] = 17}, 33);
  assert_malformed("cut short", (uint8_t[33]){RW_FRAME_REQUEST, [3] = 1, 17}, 33);
  assert_malformed("cut short", (uint8_t[34]){RW_FRAME_REQUEST, [3] = 2, 18, [33] = 1}, 34);
  assert_malformed("64 TiB", (uint8_t[40]){RW_FRAME_REQUEST, [4] = 24, [24] = 1, [39] = 0xff}, 40);
}

Test(frames, damaged_streams_are_refused_or_read_but_never_overrun) {
  size_t refused = 0;
  for (unsigned seed = 0; seed < 3000; seed++) {
    pipe_ends ends;
    open_pipe(&ends, seed);
    for (size_t id = 0; id < 4; id++) {
      send_size(&ends, id, id == 3 ? 100000 : below(&ends, 40));
    }
    rw_batch batch;
    cr_assert(rw_writer_take(&ends.writer, &batch));
    size_t size = rw_buffer_size(batch.frames);
    uint8_t *bytes = rw_buffer_writable(batch.frames, 0);
    for (size_t flips = 1 + below(&ends, 3); flips > 0; flips--) {
      bytes[below(&ends, size)] = (uint8_t)below(&ends, 256);
    }
    refused += rw_reader_feed(&ends.reader, bytes, size, NULL) != RW_OK ||
               rw_reader_feed(&ends.reader, noise, 100000, NULL) != RW_OK;
    rw_buffer_unref(batch.frames);
    rw_buffer_unref(batch.payload);
    close_pipe(&ends);
  }
  cr_assert(refused > 500 && refused < 3000, "%zu were refused", refused);
}
