/* Wraps each batch of frames in a rankwire.v1.Frames message, and unwraps those that arrive. */
#include "common/transport/stream/stream_transport.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/grpc/slices.h"

typedef struct grpc_pipe {
  rw_transport base;
  rw_stream *stream;
  const rw_transport_events *events;
  void *context;
  bool malformed;
} grpc_pipe;

/* Reads the tag and the length of a `Frames` message, which may span slices. */
typedef struct prefix_reader {
  size_t taken;
  uint64_t length;
  bool done;
} prefix_reader;

static bool read_prefix(prefix_reader *prefix, upb_StringView *bytes, size_t message_size) {
  for (; !prefix->done && bytes->size > 0; bytes->data++, bytes->size--) {
    uint64_t byte = (uint8_t)bytes->data[0];
    if (prefix->taken > 5 || (prefix->taken == 0 && byte != RW_FIELD_ONE_TAG)) {
      return false;
    }
    if (prefix->taken > 0) {
      prefix->length |= (byte & 0x7fU) << (7 * (prefix->taken - 1));
      prefix->done = byte < 0x80;
    }
    prefix->taken++;
  }
  return !prefix->done || prefix->taken + prefix->length == message_size;
}

bool rw_frames_unwrap(const grpc_byte_buffer *message,
                      void (*received)(void *context, const uint8_t *data, size_t size),
                      void *context) {
  const grpc_slice_buffer *slices = &message->data.raw.slice_buffer;
  prefix_reader prefix = {0};
  for (size_t i = 0; i < slices->count; i++) {
    upb_StringView bytes = rw_slice_view(&slices->slices[i]);
    if (!read_prefix(&prefix, &bytes, slices->length)) {
      return false;
    }
    if (bytes.size > 0) {
      received(context, (const uint8_t *)bytes.data, bytes.size);
    }
  }
  return prefix.done || slices->length == 0;
}

static bool on_received(void *context, const grpc_byte_buffer *message) {
  grpc_pipe *pipe = context;
  if (message == NULL) {
    rw_stream_finish(pipe->stream, NULL);
    return false;
  }
  pipe->malformed =
      pipe->malformed || !rw_frames_unwrap(message, pipe->events->received, pipe->context);
  if (pipe->malformed) {
    rw_error reason =
        rw_error_of(RW_INVALID_ARGUMENT,
                    "malformed frame: the message is not a rankwire.v1.Frames with one field");
    rw_stream_finish(pipe->stream, &reason);
  } else {
    pipe->events->caught_up(pipe->context);
  }
  return true;
}

static void on_written(void *context) {
  grpc_pipe *pipe = context;
  pipe->events->written(pipe->context);
}

static void on_closed(void *context, rw_status code, const char *details) {
  grpc_pipe *pipe = context;
  pipe->events->closed(pipe->context, code, details);
}

static grpc_pipe *pipe_of(rw_transport *transport) {
  return RW_CONTAINER(transport, grpc_pipe, base);
}

static void start(rw_transport *transport, const rw_transport_events *events, void *context) {
  static const rw_stream_events stream_events = {on_received, on_written, on_closed};
  grpc_pipe *pipe = pipe_of(transport);
  pipe->events = events;
  pipe->context = context;
  rw_stream_start(pipe->stream, &stream_events, pipe);
}

static bool write_batch(rw_transport *transport, const rw_batch *batch) {
  size_t size = rw_buffer_size(batch->frames);
  for (size_t i = 0; i < batch->piece_count; i++) {
    size += batch->pieces[i].size;
  }
  grpc_byte_buffer *message = rw_slices_create_field(size);
  rw_slices_append_all(message, batch->frames);
  for (size_t i = 0; i < batch->piece_count; i++) {
    rw_slices_append(message, batch->pieces[i], batch->payload);
  }
  rw_stream_write(pipe_of(transport)->stream, message);
  return false;
}

static void finish(rw_transport *transport, const rw_error *reason) {
  rw_stream_finish(pipe_of(transport)->stream, reason);
}

static void abort_pipe(rw_transport *transport) { rw_stream_cancel(pipe_of(transport)->stream); }

static void destroy(rw_transport *transport) {
  rw_stream_release(pipe_of(transport)->stream);
  free(pipe_of(transport));
}

rw_transport *rw_stream_transport_create(rw_stream *stream) {
  static const rw_transport_methods methods = {start,      write_batch, finish,
                                               abort_pipe, destroy,     NULL};
  grpc_pipe *pipe = RW_NEW(grpc_pipe);
  pipe->base.methods = &methods;
  pipe->stream = stream;
  return &pipe->base;
}
