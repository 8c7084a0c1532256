/* The offer of shared memory and its answer, and copying frames through the FIFOs. */
#include "common/transport/shm/shm_transport.h"

#include <string.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/transport/shm/segment.h"

typedef enum pipe_state { OFFERED, DECLINED, SHARING, FAILED } pipe_state;

/* An event of the stream, which the polling thread is to pass on once it has read the FIFO. */
typedef struct stream_event {
  atomic_bool pending; /* set after the other two */
  rw_status code;
  char details[RW_ERROR_SIZE];
} stream_event;

typedef struct shm_pipe {
  rw_transport base;
  rw_shm_client client;
  rw_transport *stream;
  rw_shm_poller *poller;
  rw_doorbell *own_doorbell;
  rw_region peer_doorbell;
  rw_shm_segment *segment; /* NULL once declined */
  const rw_transport_events *events;
  void *context;
  _Atomic pipe_state state;

  /* Our own copies of the two counts that we move, since the peer can write to the segment's. */
  uint64_t written;
  uint64_t read;
  uint64_t room_end; /* `written` may reach this without a look at the peer's count */

  /* A write that the polling thread is to finish, or to report. */
  atomic_bool writing;
  rw_batch batch;
  size_t part; /* 0 for the frames, and then each piece */
  size_t offset;

  bool serving;
  stream_event closed;
  stream_event interrupted; /* a caller's; no other comes before it has been passed on */
} shm_pipe;

static shm_pipe *pipe_of(rw_transport *transport) {
  return RW_CONTAINER(transport, shm_pipe, base);
}

static void signal_peer(const shm_pipe *pipe) {
  rw_doorbell_signal((rw_doorbell *)pipe->peer_doorbell.memory);
}

static size_t room_for(shm_pipe *pipe, size_t wanted) {
  if (pipe->room_end - pipe->written < wanted) {
    uint64_t unread = pipe->written - pipe->segment->out->read;
    pipe->room_end = pipe->written + RW_FIFO_SIZE - RW_MIN(unread, (uint64_t)RW_FIFO_SIZE);
  }
  return RW_MIN(wanted, pipe->room_end - pipe->written);
}

/* Copies as much of the batch as fits, and returns whether that was all. */
static bool copy_in(shm_pipe *pipe, const rw_batch *batch) {
  rw_shm_direction *out = pipe->segment->out;
  uint64_t before = pipe->written;
  while (pipe->part <= batch->piece_count) {
    rw_bytes bytes =
        pipe->part == 0 ? rw_buffer_segment(batch->frames, 0) : batch->pieces[pipe->part - 1];
    size_t at = pipe->written % RW_FIFO_SIZE;
    size_t step = room_for(pipe, RW_MIN(bytes.size - pipe->offset, RW_FIFO_SIZE - at));
    if (step == 0 && pipe->offset < bytes.size) {
      break;
    }
    memcpy(out->fifo + at, (const char *)bytes.data + pipe->offset, step);
    pipe->written += step;
    pipe->offset += step;
    if (pipe->offset == bytes.size) {
      pipe->part++;
      pipe->offset = 0;
    }
  }
  if (pipe->written != before) {
    out->written = pipe->written;
    signal_peer(pipe);
  }
  return pipe->part > batch->piece_count;
}

static void drop_batch(shm_pipe *pipe) {
  rw_buffer_unref(pipe->batch.frames);
  rw_buffer_unref(pipe->batch.payload);
  pipe->writing = false;
}

static void continue_write(shm_pipe *pipe) {
  bool done = copy_in(pipe, &pipe->batch);
  if (!done) {
    pipe->segment->out->writer_waits = 1;
    done = copy_in(pipe, &pipe->batch);
  }
  if (done) {
    drop_batch(pipe);
    pipe->events->written(pipe->context);
  }
}

static void read_fifo(shm_pipe *pipe) {
  rw_shm_direction *in = pipe->segment->in;
  uint64_t end = in->written;
  if (end - pipe->read > RW_FIFO_SIZE) {
    pipe->stream->methods->abort(pipe->stream);
    return;
  }
  if (end == pipe->read) {
    return;
  }
  while (pipe->read < end) {
    size_t at = pipe->read % RW_FIFO_SIZE;
    size_t step = RW_MIN(RW_MIN(end - pipe->read, RW_FIFO_SIZE - at), (size_t)RW_FIFO_SIZE / 4);
    pipe->events->received(pipe->context, in->fifo + at, step);
    pipe->read += step;
    in->read = pipe->read;
    if (in->writer_waits && atomic_exchange(&in->writer_waits, 0)) {
      signal_peer(pipe);
    }
  }
  pipe->events->caught_up(pipe->context);
}

/* What the peer wrote before its stream ended is read first. */
static bool serve(rw_shm_client *client) {
  shm_pipe *pipe = RW_CONTAINER(client, shm_pipe, client);
  bool closed = pipe->closed.pending;
  bool interrupted = pipe->interrupted.pending;
  read_fifo(pipe);
  if (closed) {
    pipe->events->closed(pipe->context, pipe->closed.code, pipe->closed.details);
    return false;
  }
  if (interrupted) {
    rw_error cause = {.code = pipe->interrupted.code};
    rw_text_copy(cause.message, sizeof cause.message, pipe->interrupted.details);
    pipe->interrupted.pending = false;
    pipe->events->interrupted(pipe->context, cause.code, cause.message);
  }
  if (pipe->writing) {
    continue_write(pipe);
  }
  return true;
}

/* The pipe may be freed as soon as the event is pending. */
static void post(const shm_pipe *pipe, stream_event *event, rw_status code, const char *details) {
  rw_doorbell *doorbell = pipe->own_doorbell;
  event->code = code;
  rw_text_copy(event->details, sizeof event->details, details);
  event->pending = true;
  rw_doorbell_signal(doorbell);
}

static void begin_sharing(shm_pipe *pipe) {
  pipe->state = SHARING;
  pipe->base.shared = true;
  rw_shm_poller_add(pipe->poller, &pipe->client);
}

static void on_received(void *context, const uint8_t *data, size_t size) {
  shm_pipe *pipe = context;
  if (pipe->state == OFFERED) {
    pipe->state = DECLINED;
    rw_shm_close(pipe->segment);
    pipe->segment = NULL;
  }
  if (pipe->state == DECLINED) {
    pipe->events->received(pipe->context, data, size);
  }
}

static void on_caught_up(void *context) {
  shm_pipe *pipe = context;
  if (pipe->state == DECLINED) {
    pipe->events->caught_up(pipe->context);
  } else if (pipe->state == OFFERED) {
    rw_region_name doorbell = pipe->segment->memory->server_doorbell;
    rw_error error;
    if (rw_region_open(&pipe->peer_doorbell, &doorbell, RW_DOORBELL_SIZE, &error) == RW_OK) {
      begin_sharing(pipe);
      return;
    }
    rw_log(RW_LOG_INFO, "calling through gRPC: %s", error.message);
    pipe->state = FAILED;
    pipe->stream->methods->abort(pipe->stream);
  }
}

static void on_written(void *context) {
  shm_pipe *pipe = context;
  if (pipe->state == DECLINED) {
    pipe->events->written(pipe->context);
  }
}

static void on_closed(void *context, rw_status code, const char *details) {
  shm_pipe *pipe = context;
  if (pipe->state != SHARING) {
    pipe->events->closed(pipe->context, code, details);
  } else {
    post(pipe, &pipe->closed, code, details);
  }
}

/* A server that leaves ends the stream just after its last replies, and the caller then fails the
 * calls that have none. A server must be told at once, since a new stream may follow. */
static void on_interrupted(void *context, rw_status code, const char *details) {
  shm_pipe *pipe = context;
  if (pipe->state != SHARING || pipe->serving) {
    pipe->events->interrupted(pipe->context, code, details);
  } else {
    post(pipe, &pipe->interrupted, code, details);
  }
}

static void on_resumed(void *context) {
  shm_pipe *pipe = context;
  pipe->events->resumed(pipe->context);
}

static void start(rw_transport *transport, const rw_transport_events *events, void *context) {
  static const rw_transport_events stream_events = {on_received, on_caught_up,   on_written,
                                                    on_closed,   on_interrupted, on_resumed};
  shm_pipe *pipe = pipe_of(transport);
  pipe->events = events;
  pipe->context = context;
  pipe->stream->methods->start(pipe->stream, &stream_events, pipe);
  if (pipe->serving) {
    pipe->stream->methods->write(pipe->stream, &(rw_batch){0});
    begin_sharing(pipe);
  }
}

/* After each chunk of a large payload, the polling thread goes on with the write, so that other
 * connections are served between chunks. */
static bool write_batch(rw_transport *transport, const rw_batch *batch) {
  shm_pipe *pipe = pipe_of(transport);
  if (pipe->state != SHARING) {
    return pipe->stream->methods->write(pipe->stream, batch);
  }
  pipe->part = 0;
  pipe->offset = 0;
  if (copy_in(pipe, batch) && batch->piece_count == 0) {
    return true;
  }
  pipe->batch = *batch;
  rw_buffer_ref(batch->frames);
  rw_buffer_ref(batch->payload);
  pipe->writing = true;
  rw_doorbell_signal(pipe->own_doorbell);
  return false;
}

static void finish(rw_transport *transport, const rw_error *reason) {
  rw_transport *stream = pipe_of(transport)->stream;
  stream->methods->finish(stream, reason);
}

static void abort_pipe(rw_transport *transport) {
  rw_transport *stream = pipe_of(transport)->stream;
  stream->methods->abort(stream);
}

static void destroy(rw_transport *transport) {
  shm_pipe *pipe = pipe_of(transport);
  if (pipe->writing) {
    drop_batch(pipe);
  }
  if (pipe->stream != NULL) {
    pipe->stream->methods->destroy(pipe->stream);
  }
  if (pipe->segment != NULL) {
    rw_shm_close(pipe->segment);
  }
  rw_region_close(&pipe->peer_doorbell);
  free(pipe);
}

static rw_shm_segment *segment_of(rw_transport *transport) { return pipe_of(transport)->segment; }

static const rw_transport_methods methods = {start,      write_batch, finish,
                                             abort_pipe, destroy,     segment_of};

/* `theirs` is NULL for a caller. */
static shm_pipe *open_pipe(rw_shm_poller *poller, const rw_shm_offer *theirs,
                           rw_region_name *own_doorbell) {
  shm_pipe *pipe = RW_NEW(shm_pipe);
  pipe->base.methods = &methods;
  pipe->client.serve = serve;
  pipe->poller = poller;
  const rw_region *doorbell = NULL;
  rw_error error;
  if (rw_shm_open(theirs == NULL ? NULL : &theirs->segment, &pipe->segment, &error) != RW_OK ||
      (theirs != NULL && rw_region_open(&pipe->peer_doorbell, &theirs->doorbell, RW_DOORBELL_SIZE,
                                        &error) != RW_OK) ||
      rw_shm_poller_open(pipe->poller, &doorbell, &error) != RW_OK) {
    rw_log(RW_LOG_INFO, "%s through gRPC: %s", theirs == NULL ? "calling" : "serving",
           error.message);
    destroy(&pipe->base);
    return NULL;
  }
  pipe->own_doorbell = (rw_doorbell *)doorbell->memory;
  *own_doorbell = doorbell->name;
  return pipe;
}

rw_transport *rw_shm_transport_offer(rw_shm_poller *poller, rw_shm_offer *offer) {
  shm_pipe *pipe = open_pipe(poller, NULL, &offer->doorbell);
  if (pipe == NULL) {
    return NULL;
  }
  offer->segment = pipe->segment->region.name;
  return &pipe->base;
}

void rw_shm_transport_attach(rw_transport *transport, rw_transport *stream) {
  pipe_of(transport)->stream = stream;
}

bool rw_shm_transport_failed(const rw_transport *transport) {
  return transport->methods == &methods && RW_CONTAINER(transport, shm_pipe, base)->state == FAILED;
}

rw_transport *rw_shm_transport_accept(rw_shm_poller *poller, const rw_shm_offer *offer,
                                      rw_transport *stream) {
  rw_region_name doorbell;
  shm_pipe *pipe = open_pipe(poller, offer, &doorbell);
  if (pipe == NULL) {
    return stream;
  }
  pipe->segment->memory->server_doorbell = doorbell;
  pipe->stream = stream;
  pipe->state = SHARING;
  pipe->serving = true;
  return &pipe->base;
}
