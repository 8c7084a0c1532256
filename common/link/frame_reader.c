/* Parses and checks incoming frames, and copies payloads into their buffers. */
#include "common/link/frame_reader.h"

#include <endian.h>
#include <string.h>

#include "common/base/error.h"
#include "common/transport/bulk/bulk.h"
#include "common/transport/shm/segment.h"

/* Past any real limit, and low enough that sums and costs cannot overflow. */
static const uint64_t absurd_size = (uint64_t)1 << 46U;

static uint32_t get32(const uint8_t *in) {
  uint32_t value = 0;
  memcpy(&value, in, sizeof value);
  return le32toh(value);
}

static uint64_t get64(const uint8_t *in) {
  uint64_t value = 0;
  memcpy(&value, in, sizeof value);
  return le64toh(value);
}

static rw_frame_header parse_header(const uint8_t *in) {
  return (rw_frame_header){in[0], in[1], in[2], in[3], get32(in + 4), get64(in + 8)};
}

static bool has_envelope(const rw_frame_header *frame) {
  return frame->kind == RW_FRAME_REQUEST || frame->kind == RW_FRAME_REPLY;
}

static rw_status malformed(rw_error *error, const char *what) {
  return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: %s", what);
}

void rw_reader_init(rw_reader *reader, const rw_reader_events *events, void *context) {
  *reader = (rw_reader){.events = events, .context = context};
}

static void drop_partial(rw_partial_payload *partial) {
  rw_buffer_unref(partial->payload);
  *partial = (rw_partial_payload){0};
}

void rw_reader_clear(rw_reader *reader) {
  drop_partial(&reader->partials[RW_LANE_SMALL]);
  drop_partial(&reader->partials[RW_LANE_LARGE]);
  free(reader->frame);
  rw_reader_init(reader, reader->events, reader->context);
}

static void deliver_if_whole(rw_reader *reader, rw_partial_payload *partial) {
  if (partial->left == 0 && partial->payload != NULL) {
    rw_buffer *payload = partial->payload;
    partial->payload = NULL;
    reader->events->arrived(reader->context, partial->id, partial->code, payload);
  }
}

static void fill(rw_reader *reader, const uint8_t *data, size_t size) {
  rw_partial_payload *partial = reader->filling;
  reader->fill_left -= size;
  partial->left -= size;
  while (partial->payload != NULL && size > 0) {
    size_t room = rw_buffer_segment(partial->payload, partial->segment).size - partial->offset;
    size_t step = RW_MIN(room, size);
    memcpy(rw_buffer_writable(partial->payload, partial->segment) + partial->offset, data, step);
    data += step;
    size -= step;
    partial->offset = step == room ? 0 : partial->offset + step;
    partial->segment += step == room;
  }
  deliver_if_whole(reader, partial);
}

static rw_buffer *make_payload(const rw_reader *reader, const uint8_t *encoded_sizes,
                               size_t count) {
  size_t few[8] = {0};
  size_t *sizes = count <= RW_COUNT(few) ? few : gpr_malloc(count * sizeof(size_t));
  for (size_t i = 0; i < count; i++) {
    sizes[i] = get64(encoded_sizes + (i * sizeof(uint64_t)));
  }
  rw_buffer *payload = reader->placed ? rw_shm_borrow(rw_transport_shm(reader->transport),
                                                      reader->place, sizes, count)
                                      : rw_buffer_allocate(sizes, count);
  if (sizes != few) {
    free(sizes);
  }
  return payload;
}

/* Takes a payload that lies in shared memory. An unwanted one is taken too, because only releasing
 * it frees the sender's block. */
static rw_status take_placed(rw_reader *reader, const rw_envelope *envelope, const uint8_t *sizes,
                             size_t count, bool wanted, rw_error *error) {
  rw_buffer *payload = make_payload(reader, sizes, count);
  reader->placed = false;
  if (payload == NULL) {
    return malformed(error, "its payload lies outside the shared memory");
  }
  if (wanted) {
    reader->events->arrived(reader->context, envelope->id, envelope->code, payload);
  } else {
    rw_buffer_unref(payload);
  }
  return RW_OK;
}

static rw_status read_metadata(const uint8_t *entry, const uint8_t *end, rw_envelope *envelope,
                               rw_error *error) {
  for (; entry < end; entry += 2 + entry[1]) {
    if (end - entry < 2 || end - entry - 2 < entry[1]) {
      return malformed(error, "an entry of its metadata is cut short");
    }
    if (entry[0] == RW_METADATA_LABEL) {
      envelope->label = (rw_bytes){entry + 2, entry[1]};
    } else if (entry[0] == RW_METADATA_SERIAL_KEY && entry[1] == sizeof(uint64_t)) {
      envelope->serial_key = get64(entry + 2);
    }
  }
  return RW_OK;
}

static rw_status begin_message(rw_reader *reader, const rw_frame_header *frame, rw_error *error) {
  const uint8_t *body = reader->frame + RW_FRAME_HEADER_SIZE;
  const uint8_t *name = body + RW_FRAME_FIXED_BODY_SIZE;
  size_t count = get32(body + 8);
  if (count > RW_MAX_SEGMENTS ||
      frame->body_size != rw_envelope_size(frame->name_size, frame->metadata_size, count)) {
    return malformed(error, "its size does not fit its name and its list of segments");
  }
  if (memchr(name, '\0', frame->name_size) != NULL) {
    return malformed(error, "the function's name holds a NUL");
  }
  const uint8_t *sizes = name + frame->name_size + frame->metadata_size;
  uint64_t total = 0;
  for (size_t i = 0; i < count; i++) {
    total += RW_MIN(get64(sizes + (i * sizeof(uint64_t))), absurd_size);
  }
  if (total >= absurd_size) {
    return malformed(error, "its segments add up to 64 TiB or more");
  }
  rw_partial_payload *partial = &reader->partials[rw_lane_of(total)];
  if (reader->in_bulk && rw_lane_of(total) == RW_LANE_SMALL) {
    return malformed(error, "a small payload comes as a bulk transfer");
  }
  if (partial->left > 0 && !reader->placed && !reader->in_bulk) {
    return malformed(error, "a large payload begins before the last has ended");
  }
  char function[RW_MAX_NAME + 1];
  *(char *)mempcpy(function, name, frame->name_size) = '\0';
  rw_envelope envelope = {.kind = (rw_frame_kind)frame->kind,
                          .id = frame->id,
                          .code = rw_status_from_number(frame->code),
                          .timeout_us = get64(body),
                          .function = function,
                          .generation = get32(body + 12)};
  RW_TRY(read_metadata(name + frame->name_size, sizes, &envelope, error));
  bool wanted = true;
  RW_TRY(reader->events->announced(reader->context, &envelope, total, count, &wanted, error));
  if (reader->placed) {
    return take_placed(reader, &envelope, sizes, count, wanted, error);
  }
  rw_buffer *payload = wanted ? make_payload(reader, sizes, count) : NULL;
  if (wanted && payload == NULL) {
    reader->events->arrived(reader->context, frame->id, envelope.code, NULL);
  }
  if (reader->in_bulk) {
    reader->in_bulk = false;
    rw_bulk_receive(reader->transport->bulk, frame->id, envelope.code, total, payload);
    return RW_OK;
  }
  *partial = (rw_partial_payload){frame->id, envelope.code, payload, .left = total};
  reader->filling = partial;
  reader->fill_left = rw_lane_of(total) == RW_LANE_SMALL ? total : 0;
  deliver_if_whole(reader, partial);
  return RW_OK;
}

static rw_status handle_bodiless(rw_reader *reader, const rw_frame_header *frame, rw_error *error) {
  rw_partial_payload *large = &reader->partials[RW_LANE_LARGE];
  bool continues = frame->kind == RW_FRAME_CHUNK || frame->kind == RW_FRAME_ABANDON;
  if (continues && (large->left == 0 || large->id != frame->id || frame->body_size > large->left)) {
    return malformed(error, "a chunk does not belong to the payload that is under way");
  }
  if (frame->kind == RW_FRAME_CHUNK) {
    reader->filling = large;
    reader->fill_left = frame->body_size;
    return RW_OK;
  }
  if (frame->kind == RW_FRAME_PLACE && frame->body_size == 0 &&
      rw_transport_shm(reader->transport) != NULL) {
    reader->placed = true;
    reader->place = frame->id;
    return RW_OK;
  }
  if (frame->kind < RW_FRAME_ABANDON || frame->kind > RW_FRAME_FEATURES ||
      frame->kind == RW_FRAME_PLACE || frame->body_size != 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: kind %u with a body of %zu bytes",
                   frame->kind, frame->body_size);
  }
  if (frame->kind == RW_FRAME_ABANDON) {
    drop_partial(large);
  }
  return reader->events->signalled(reader->context, (rw_frame_kind)frame->kind, frame->code,
                                   frame->id, error);
}

static rw_status handle_bulk(rw_reader *reader, const rw_frame_header *frame, rw_error *error) {
  rw_bytes body = {reader->frame + RW_FRAME_HEADER_SIZE, frame->body_size};
  if (frame->code == RW_BULK_BEGIN && body.size == 0) {
    reader->in_bulk = true;
    return RW_OK;
  }
  return rw_bulk_handle(reader->transport->bulk, frame->code, frame->id, body)
             ? RW_OK
             : malformed(error, "it fits no bulk transfer or offer");
}

/* How many bytes of the current frame must be buffered before it can be handled. */
static size_t frame_goal(const rw_reader *reader) {
  if (reader->frame_size < RW_FRAME_HEADER_SIZE) {
    return RW_FRAME_HEADER_SIZE;
  }
  return RW_FRAME_HEADER_SIZE + parse_header(reader->frame).body_size;
}

static rw_status handle_buffered(rw_reader *reader, rw_error *error) {
  rw_frame_header frame = parse_header(reader->frame);
  if (has_envelope(&frame) && reader->frame_size == RW_FRAME_HEADER_SIZE) {
    size_t most = rw_envelope_size(RW_MAX_NAME, RW_MAX_METADATA, RW_MAX_SEGMENTS);
    bool possible = frame.body_size >= RW_FRAME_FIXED_BODY_SIZE && frame.body_size <= most;
    return possible ? RW_OK : malformed(error, "no request or reply has a body of that size");
  }
  if (frame.kind == RW_FRAME_BULK && frame.body_size <= RW_BULK_CHUNK_SIZE &&
      rw_transport_bulk(reader->transport) != NULL) {
    if (reader->frame_size < frame_goal(reader)) {
      return RW_OK;
    }
    reader->frame_size = 0;
    return handle_bulk(reader, &frame, error);
  }
  reader->frame_size = 0;
  return has_envelope(&frame) ? begin_message(reader, &frame, error)
                              : handle_bodiless(reader, &frame, error);
}

rw_status rw_reader_feed(rw_reader *reader, const uint8_t *data, size_t size, rw_error *error) {
  for (size_t step = 0; size > 0; data += step, size -= step) {
    if (reader->fill_left > 0) {
      step = RW_MIN(size, reader->fill_left);
      fill(reader, data, step);
      continue;
    }
    size_t goal = frame_goal(reader);
    if (goal > reader->frame_capacity) {
      reader->frame_capacity = goal;
      reader->frame = gpr_realloc(reader->frame, goal);
    }
    step = RW_MIN(size, goal - reader->frame_size);
    memcpy(reader->frame + reader->frame_size, data, step);
    reader->frame_size += step;
    if (reader->frame_size == goal) {
      RW_TRY(handle_buffered(reader, error));
    }
  }
  return RW_OK;
}
