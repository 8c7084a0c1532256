/* Drives the batches of one grpc_call: one read and one write at a time, and then its status. */
#include "common/grpc/stream.h"

#include <stdatomic.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/grpc/cert_renewal.h"
#include "common/grpc/channel_and_server.h"
#include "common/grpc/slices.h"
#include "common/net/fork_sockets.h"
#include "common/runtime/grpc_lifetime.h"

/* A run of larger ones would keep their writer, and the locks that it holds, for too long. */
enum { MAX_BYPASSING_MESSAGE = 4096 };

typedef struct outgoing {
  STAILQ_ENTRY(outgoing) next;
  grpc_byte_buffer *message;
} outgoing;

struct rw_stream {
  const rw_stream_events *events;
  void *context;
  atomic_int references;

  grpc_completion_queue *queue_to_bypass; /* see rw_stream_write_without_polling; or NULL */
  rw_stream_observer *observer;
  grpc_metadata headers[2];
  size_t header_count;

  /* A client's. */
  grpc_channel *channel;
  rw_socket_claim claim;
  grpc_metadata_array initial_metadata;
  grpc_metadata_array trailing_metadata;

  /* gRPC writes these. */
  grpc_byte_buffer *incoming;
  grpc_status_code code;
  grpc_slice details;
  int cancelled;

  rw_operation opening;
  rw_operation reading;
  rw_operation writing;
  rw_operation closing;

  rw_mutex lock;
  grpc_call *call; /* NULL once closed */
  int operations;  /* the stream closes when the last ends */
  STAILQ_HEAD(, outgoing) queue;
  outgoing *in_flight;
  bool write_under_way;
  bool metadata_sent;
  bool finishing;
  bool no_more_writes;
  rw_status cancel_code;
  grpc_status_code final_code;
  grpc_slice final_details;
};

static void free_outgoing(outgoing *entry) {
  if (entry != NULL) {
    grpc_byte_buffer_destroy(entry->message);
    free(entry);
  }
}

void rw_stream_release(rw_stream *stream) {
  if (stream != NULL && --stream->references == 0) {
    free(stream);
  }
}

/* The caller has counted the operation, which keeps `call` alive. */
static void start_batch(grpc_call *call, const grpc_op *steps, size_t count, rw_operation *tag) {
  grpc_call_error result = grpc_call_start_batch(call, steps, count, tag, NULL);
  RW_ASSERT(result == GRPC_CALL_OK);
}

static void close_stream(rw_stream *stream, grpc_call *call) {
  RW_EACH_SAFE (entry, STAILQ_FIRST(&stream->queue), STAILQ_NEXT(entry, next)) {
    free_outgoing(entry);
  }
  rw_status code = stream->cancelled ? stream->cancel_code : rw_status_from_number(stream->code);
  char *details = grpc_slice_to_c_string(stream->details);
  grpc_slice_unref(stream->details);
  grpc_slice_unref(stream->final_details);
  for (size_t i = 0; i < stream->header_count; i++) {
    grpc_slice_unref(stream->headers[i].value);
  }
  grpc_metadata_array_destroy(&stream->initial_metadata);
  grpc_metadata_array_destroy(&stream->trailing_metadata);
  grpc_call_unref(call);
  if (stream->channel != NULL) {
    grpc_channel_destroy(stream->channel);
    rw_sockets_drop(&stream->claim);
  }
  if (stream->observer != NULL && stream->observer->gone != NULL) {
    stream->observer->gone(stream->observer);
  }
  stream->events->closed(stream->context, code, details);
  free(details);
  rw_stream_release(stream);
}

void rw_stream_let_close(rw_stream *stream) {
  grpc_call *closed = NULL;
  rw_lock(&stream->lock);
  if (--stream->operations == 0) {
    closed = stream->call;
    stream->call = NULL;
    stream->no_more_writes = true;
  }
  rw_unlock(&stream->lock);
  if (closed != NULL) {
    close_stream(stream, closed);
  }
}

bool rw_stream_hold_open(rw_stream *stream) {
  rw_lock(&stream->lock);
  bool open = stream->call != NULL;
  stream->operations += open;
  rw_unlock(&stream->lock);
  return open;
}

static grpc_op send_headers(rw_stream *stream) {
  grpc_op step = {.op = GRPC_OP_SEND_INITIAL_METADATA};
  step.data.send_initial_metadata.count = stream->header_count;
  step.data.send_initial_metadata.metadata = stream->headers;
  return step;
}

/* A completion that was taken on the wrong thread, on its way to the polling thread. */
typedef struct forwarded {
  rw_operation base;
  rw_operation *operation;
  bool ok;
} forwarded;

static void on_forwarded(rw_operation *base, bool ok RW_UNUSED) {
  forwarded event = *RW_CONTAINER(base, forwarded, base);
  free(RW_CONTAINER(base, forwarded, base));
  event.operation->done(event.operation, event.ok);
}

/* An empty batch completes at once. */
static void forward(grpc_call *call, rw_operation *operation, bool ok) {
  forwarded *event = RW_NEW(forwarded);
  *event = (forwarded){{.done = on_forwarded}, operation, ok};
  start_batch(call, NULL, 0, &event->base);
}

/* Takes the first completion that starting a write has produced on this thread. Returns whether
 * that was the write's, and has ended it. Only the polling thread may close the stream. */
static bool take_own_completion(rw_stream *stream, grpc_call *call) {
  void *tag = NULL;
  int ok = 0;
  if (!grpc_completion_queue_thread_local_cache_flush(stream->queue_to_bypass, &tag, &ok)) {
    return false;
  }
  rw_lock(&stream->lock);
  bool ends = tag == &stream->writing && ok && stream->operations > 1;
  outgoing *sent = ends ? stream->in_flight : NULL;
  if (ends) {
    stream->write_under_way = false;
    stream->operations--;
  }
  rw_unlock(&stream->lock);
  free_outgoing(sent);
  if (!ends) {
    forward(call, tag, ok != 0);
  }
  return ends;
}

/* Starts the next write if none is under way, and returns whether it has ended too. Called with the
 * lock, which it releases: gRPC may encrypt and send on this very thread. */
static bool write_one_and_unlock(rw_stream *stream) {
  RW_ASSERT_HELD(&stream->lock);
  outgoing *entry = STAILQ_FIRST(&stream->queue);
  if (stream->write_under_way || stream->no_more_writes || (entry == NULL && !stream->finishing)) {
    rw_unlock(&stream->lock);
    return false;
  }
  grpc_op steps[3] = {0};
  size_t count = 0;
  if (!stream->metadata_sent) {
    steps[count++] = send_headers(stream);
    stream->metadata_sent = true;
  }
  if (entry != NULL) {
    STAILQ_REMOVE_HEAD(&stream->queue, next);
    steps[count].op = GRPC_OP_SEND_MESSAGE;
    steps[count++].data.send_message.send_message = entry->message;
  }
  if (stream->finishing && STAILQ_EMPTY(&stream->queue)) {
    stream->no_more_writes = true;
    if (stream->channel != NULL) {
      steps[count++].op = GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    } else {
      steps[count].op = GRPC_OP_SEND_STATUS_FROM_SERVER;
      steps[count].data.send_status_from_server.status = stream->final_code;
      steps[count++].data.send_status_from_server.status_details = &stream->final_details;
    }
  }
  stream->in_flight = entry;
  stream->write_under_way = true;
  stream->operations++;
  grpc_call *call = stream->call;
  /* The batch may end, and the stream close, before gRPC has returned from starting it. */
  grpc_call_ref(call);
  rw_grpc_enter();
  bool bypasses = stream->queue_to_bypass != NULL && !stream->finishing &&
                  grpc_byte_buffer_length(entry->message) <= MAX_BYPASSING_MESSAGE;
  rw_unlock(&stream->lock);
  if (bypasses) {
    grpc_completion_queue_thread_local_cache_init(stream->queue_to_bypass);
  }
  start_batch(call, steps, count, &stream->writing);
  bool ended = bypasses && take_own_completion(stream, call);
  grpc_call_unref(call);
  rw_grpc_exit();
  return ended;
}

static void write_next_and_unlock(rw_stream *stream) {
  while (write_one_and_unlock(stream)) {
    rw_lock(&stream->lock);
  }
}

static void on_written(rw_operation *operation, bool ok) {
  rw_stream *stream = RW_CONTAINER(operation, rw_stream, writing);
  rw_lock(&stream->lock);
  outgoing *sent = stream->in_flight;
  stream->write_under_way = false;
  stream->no_more_writes |= !ok;
  write_next_and_unlock(stream);
  bool notify = ok && sent != NULL && stream->events->written != NULL;
  free_outgoing(sent);
  if (notify) {
    stream->events->written(stream->context);
  }
  rw_stream_let_close(stream);
}

static void read_next(rw_stream *stream) {
  grpc_op step = {.op = GRPC_OP_RECV_MESSAGE};
  step.data.recv_message.recv_message = &stream->incoming;
  start_batch(stream->call, &step, 1, &stream->reading);
}

void rw_stream_read_on(rw_stream *stream) {
  if (rw_stream_hold_open(stream)) {
    grpc_call *call = stream->call;
    grpc_call_ref(call);
    read_next(stream);
    grpc_call_unref(call);
  }
}

static void on_read(rw_operation *operation, bool ok) {
  rw_stream *stream = RW_CONTAINER(operation, rw_stream, reading);
  grpc_byte_buffer *message = stream->incoming;
  stream->incoming = NULL;
  bool read_on = stream->events->received(stream->context, ok ? message : NULL);
  read_on = read_on && ok && message != NULL;
  grpc_byte_buffer_destroy(message);
  if (read_on) {
    read_next(stream);
  } else {
    rw_stream_let_close(stream);
  }
}

static void on_opened(rw_operation *operation, bool ok) {
  rw_stream *stream = RW_CONTAINER(operation, rw_stream, opening);
  if (ok && stream->observer != NULL && stream->observer->opened != NULL) {
    stream->observer->opened(stream->observer, stream->call, &stream->initial_metadata);
  }
  rw_stream_let_close(stream);
}

static void on_closing(rw_operation *operation, bool ok RW_UNUSED) {
  rw_stream *stream = RW_CONTAINER(operation, rw_stream, closing);
  if (stream->observer != NULL && stream->observer->ending != NULL) {
    stream->observer->ending(stream->observer);
  }
  rw_stream_let_close(stream);
}

rw_stream *rw_stream_adopt(grpc_call *call) {
  rw_stream *stream = RW_NEW(rw_stream);
  stream->references = 2; /* the owner's, and one until it has closed */
  stream->call = call;
  stream->cancel_code = RW_CANCELLED;
  stream->details = grpc_empty_slice();
  stream->final_details = grpc_empty_slice();
  stream->opening.done = on_opened;
  stream->reading.done = on_read;
  stream->writing.done = on_written;
  stream->closing.done = on_closing;
  rw_mutex_init(&stream->lock, RW_LOCK_STREAM);
  STAILQ_INIT(&stream->queue);
  return stream;
}

rw_stream *rw_stream_dial(const rw_runtime *runtime, const rw_dial *dial) {
  grpc_channel *channel = rw_channel_create(runtime, dial);
  rw_stream *stream = rw_stream_adopt(
      grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, rw_pool_queue(runtime->pool),
                               grpc_slice_from_static_string(dial->method), NULL,
                               gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL));
  stream->channel = channel;
  stream->metadata_sent = true;
  stream->claim.address = *dial->address;
  rw_sockets_claim(&stream->claim);
  if (dial->header_key != NULL) {
    rw_stream_add_header(stream, dial->header_key, dial->header);
  }
  if (!dial->brief && !rw_credentials_insecure(runtime->credentials)) {
    rw_renewal_attach(stream, runtime, dial);
  }
  return stream;
}

void rw_stream_write_without_polling(rw_stream *stream, const rw_runtime *runtime) {
  stream->queue_to_bypass = rw_pool_queue(runtime->pool);
}

void rw_stream_observe(rw_stream *stream, rw_stream_observer *observer) {
  stream->observer = observer;
}

void rw_stream_add_header(rw_stream *stream, const char *key, rw_bytes value) {
  RW_ASSERT(stream->header_count < RW_COUNT(stream->headers));
  stream->headers[stream->header_count++] =
      (grpc_metadata){.key = grpc_slice_from_static_string(key),
                      .value = grpc_slice_from_copied_buffer(value.data, value.size)};
}

upb_StringView rw_metadata_find(const grpc_metadata_array *metadata, const char *key) {
  for (size_t i = 0; i < metadata->count; i++) {
    if (rw_view_equals(rw_slice_view(&metadata->metadata[i].key), key)) {
      return rw_slice_view(&metadata->metadata[i].value);
    }
  }
  return rw_view("");
}

static void start(rw_stream *stream, const rw_stream_events *events, void *context, bool reads) {
  RW_ASSERT(stream->events == NULL);
  bool client = stream->channel != NULL;
  stream->events = events;
  stream->context = context;
  stream->operations = 1 + client + reads;
  grpc_call *call = stream->call;
  grpc_call_ref(call);
  grpc_op last = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER};
  last.data.recv_close_on_server.cancelled = &stream->cancelled;
  if (client) {
    grpc_op steps[2] = {send_headers(stream), {.op = GRPC_OP_RECV_INITIAL_METADATA}};
    steps[1].data.recv_initial_metadata.recv_initial_metadata = &stream->initial_metadata;
    start_batch(call, steps, 2, &stream->opening);
    last = (grpc_op){.op = GRPC_OP_RECV_STATUS_ON_CLIENT};
    last.data.recv_status_on_client.trailing_metadata = &stream->trailing_metadata;
    last.data.recv_status_on_client.status = &stream->code;
    last.data.recv_status_on_client.status_details = &stream->details;
  }
  if (reads) {
    read_next(stream);
  }
  start_batch(call, &last, 1, &stream->closing);
  grpc_call_unref(call);
}

void rw_stream_start(rw_stream *stream, const rw_stream_events *events, void *context) {
  start(stream, events, context, events->received != NULL);
}

void rw_stream_start_paused(rw_stream *stream, const rw_stream_events *events, void *context) {
  start(stream, events, context, false);
}

static void release_when_closed(void *stream, rw_status code RW_UNUSED,
                                const char *details RW_UNUSED) {
  rw_stream_release(stream);
}

void rw_stream_dismiss(rw_stream *stream, const rw_error *reason) {
  static const rw_stream_events events = {.closed = release_when_closed};
  stream->references++;
  rw_stream_start(stream, &events, stream);
  if (reason == NULL) {
    rw_stream_write(stream, rw_slices_create());
  }
  rw_stream_finish(stream, reason);
  rw_stream_release(stream);
}

void rw_stream_write(rw_stream *stream, grpc_byte_buffer *message) {
  rw_lock(&stream->lock);
  if (stream->finishing || stream->no_more_writes) {
    rw_unlock(&stream->lock);
    grpc_byte_buffer_destroy(message);
    return;
  }
  outgoing *entry = RW_NEW(outgoing);
  entry->message = message;
  STAILQ_INSERT_TAIL(&stream->queue, entry, next);
  write_next_and_unlock(stream);
}

void rw_stream_send(rw_stream *stream, rw_buffer *message) {
  if (message == NULL) {
    rw_error reason = rw_error_of(RW_RESOURCE_EXHAUSTED, "there was no memory to encode a message");
    rw_stream_cancel_with(stream, &reason);
    return;
  }
  grpc_byte_buffer *slices = rw_slices_create();
  rw_slices_append_all(slices, message);
  rw_stream_write(stream, slices);
}

void rw_stream_finish(rw_stream *stream, const rw_error *failure) {
  rw_lock(&stream->lock);
  if (!stream->finishing && !stream->no_more_writes && failure != NULL) {
    stream->final_code = (grpc_status_code)failure->code;
    stream->final_details = grpc_slice_from_copied_string(failure->message);
  }
  stream->finishing = true;
  write_next_and_unlock(stream);
}

void rw_stream_cancel(rw_stream *stream) {
  rw_lock(&stream->lock);
  if (stream->call != NULL) {
    grpc_call_cancel(stream->call, NULL);
  }
  rw_unlock(&stream->lock);
}

void rw_stream_cancel_with(rw_stream *stream, const rw_error *reason) {
  rw_lock(&stream->lock);
  if (stream->call != NULL) {
    stream->cancel_code = reason->code;
    grpc_call_cancel_with_status(stream->call, (grpc_status_code)reason->code, reason->message,
                                 NULL);
  }
  rw_unlock(&stream->lock);
}

bool rw_stream_was_rejected(rw_status code) {
  return code == RW_PERMISSION_DENIED || code == RW_UNAUTHENTICATED || code == RW_UNIMPLEMENTED ||
         code == RW_FAILED_PRECONDITION || code == RW_INVALID_ARGUMENT;
}

bool rw_stream_reached_host(const char *details) {
  return strstr(details, "Connection refused") != NULL ||
         (strcasestr(details, "handshake") != NULL && strstr(details, "timed out") == NULL);
}

const char *rw_stream_failure_cause(const char *details) {
  if (strstr(details, "Connection refused") != NULL) {
    return "connection refused";
  }
  if (strstr(details, "Handshake read failed") != NULL ||
      strstr(details, "Handshake write failed") != NULL) {
    return "it hung up in the handshake, as a server does at its limit on connections";
  }
  const char *last = details;
  for (const char *found = strstr(last, ": "); found != NULL; found = strstr(last, ": ")) {
    last = found + 2;
  }
  return last;
}
