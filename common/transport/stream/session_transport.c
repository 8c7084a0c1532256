/* Starts each message with the count of those received, and sends the unconfirmed ones again on a
 * new stream. */
#include "common/transport/stream/session_transport.h"

#include <endian.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/membership/session.h"

/* The first byte of a message, which no frame starts with. The count fills the next seven. */
enum { COUNT_ONLY = 0x80, WITH_DATA = 0x81, PREFIX_SIZE = 8 };

/* The count usually leaves with data. It leaves alone once the other end keeps this much. */
static const size_t report_bytes = 256 * RW_KIB;
/* No further write is taken while this much is unconfirmed. */
static const size_t max_kept_bytes = 16 * RW_MIB;

typedef struct session_pipe session_pipe;

/* One stream. A thread that writes to it without the lock holds a reference. */
typedef struct carrier {
  rw_transport *stream;
  session_pipe *pipe;
  atomic_int references;
  bool resumes; /* it is not the session's first */
  bool writing;
  bool synchronized; /* we know where the other end's count stands */
  /* The message that is being received. Only the stream's events touch these. */
  uint8_t prefix[PREFIX_SIZE];
  size_t size;
  bool malformed;
  bool stale;
} carrier;

struct session_pipe {
  rw_transport base;
  const rw_transport_events *events;
  void *context;
  rw_timers *timers;
  rw_timer timer;        /* closes it while it has no stream */
  atomic_int references; /* the owner's, the timer's and its stream's */
  _Atomic enum { UNDECIDED, DECLINED, ACCEPTED } state;

  rw_mutex lock;
  carrier *carrier; /* NULL while it is interrupted */
  rw_session session;
  const rw_kept_message *unsent; /* the first that this stream has not been given */
  uint64_t transmitted;          /* the number of those before it */
  bool report_due;
  bool written_due; /* the owner waits for `written` */
  int notifying;    /* of interruptions, which `closed` must not overtake */
  bool serving;
  bool expires;
  bool ending; /* the end of this stream is the end of the session */
  bool closed;
  rw_error *finish_reason;
};

static session_pipe *pipe_of(rw_transport *transport) {
  return RW_CONTAINER(transport, session_pipe, base);
}

static void unref_pipe(session_pipe *pipe) {
  if (--pipe->references == 0) {
    free(pipe->finish_reason);
    free(pipe);
  }
}

static void unref_carrier(carrier *on) {
  if (--on->references == 0) {
    on->stream->methods->destroy(on->stream);
    unref_pipe(on->pipe);
    free(on);
  }
}

static void set_timer(session_pipe *pipe, rw_time deadline) {
  pipe->references += !rw_timer_stop(pipe->timers, &pipe->timer);
  rw_timer_start(pipe->timers, &pipe->timer, deadline);
}

static void end_now(session_pipe *pipe) {
  RW_ASSERT_HELD(&pipe->lock);
  pipe->ending = true;
  if (pipe->carrier != NULL) {
    pipe->carrier->stream->methods->abort(pipe->carrier->stream);
  } else if (!pipe->closed) {
    set_timer(pipe, 0);
  }
}

static void write_and_unlock(carrier *on, const rw_batch *batch) {
  on->writing = true;
  on->references++;
  rw_unlock(&on->pipe->lock); /* gRPC may encrypt and send on this very thread */
  on->stream->methods->write(on->stream, batch);
  unref_carrier(on);
}

static void send_next_and_unlock(session_pipe *pipe) {
  RW_ASSERT_HELD(&pipe->lock);
  carrier *on = pipe->carrier;
  const rw_kept_message *next = on != NULL && on->synchronized ? pipe->unsent : NULL;
  if (on == NULL || on->writing || (next == NULL && !pipe->report_due)) {
    if (on != NULL && pipe->finish_reason != NULL && pipe->unsent == NULL) {
      on->stream->methods->finish(on->stream, pipe->finish_reason);
    }
    rw_unlock(&pipe->lock);
    return;
  }
  uint64_t prefix =
      htole64((rw_session_report(&pipe->session) << 8U) | (next == NULL ? COUNT_ONLY : WITH_DATA));
  rw_batch batch;
  batch.frames = rw_buffer_copy(&prefix, sizeof prefix);
  if (batch.frames == NULL) {
    end_now(pipe);
    rw_unlock(&pipe->lock);
    return;
  }
  batch.payload = next == NULL ? NULL : rw_buffer_ref(next->message);
  batch.pieces[0] = rw_buffer_segment(batch.payload, 0);
  batch.piece_count = next != NULL;
  if (next != NULL) {
    pipe->unsent = STAILQ_NEXT(next, next);
    pipe->transmitted++;
  }
  pipe->report_due = false;
  write_and_unlock(on, &batch);
  rw_buffer_unref(batch.frames);
  rw_buffer_unref(batch.payload);
}

/* Tells the owner if its write is done, and then sends what is still due. */
static void proceed_and_unlock(session_pipe *pipe) {
  if (pipe->written_due && pipe->unsent == NULL && !pipe->carrier->writing &&
      pipe->session.kept_bytes < max_kept_bytes) {
    bool more = pipe->report_due || pipe->finish_reason != NULL;
    pipe->written_due = false;
    rw_unlock(&pipe->lock);
    pipe->events->written(pipe->context);
    if (!more) {
      return;
    }
    rw_lock(&pipe->lock);
  }
  send_next_and_unlock(pipe);
}

static void on_received(void *context, const uint8_t *data, size_t size) {
  carrier *on = context;
  session_pipe *pipe = on->pipe;
  if (pipe->state == UNDECIDED) {
    pipe->state = data[0] == COUNT_ONLY || data[0] == WITH_DATA ? ACCEPTED : DECLINED;
  }
  if (pipe->state == DECLINED) {
    pipe->events->received(pipe->context, data, size);
    return;
  }
  size_t skipped = on->size < PREFIX_SIZE ? RW_MIN(PREFIX_SIZE - on->size, size) : 0;
  memcpy(on->prefix + RW_MIN(on->size, (size_t)PREFIX_SIZE), data, skipped);
  on->size += size;
  if (size > skipped && on->prefix[0] == WITH_DATA && !on->malformed) {
    pipe->events->received(pipe->context, data + skipped, size - skipped);
  }
}

static uint64_t count_of(const carrier *on) {
  uint64_t prefix = 0;
  memcpy(&prefix, on->prefix, sizeof prefix);
  return le64toh(prefix) >> 8U;
}

/* An attempt that the caller has given up may arrive after a later one has carried messages. */
static bool is_stale(const carrier *on) {
  return !on->synchronized && !on->malformed && on->prefix[0] == COUNT_ONLY &&
         on->size == PREFIX_SIZE && count_of(on) < on->pipe->session.confirmed;
}

/* Takes the count of the message that has just ended. False if the message is malformed. */
static bool take_count(carrier *on) {
  session_pipe *pipe = on->pipe;
  uint64_t count = count_of(on);
  bool whole = on->prefix[0] == WITH_DATA ? on->size >= PREFIX_SIZE
                                          : on->prefix[0] == COUNT_ONLY && on->size == PREFIX_SIZE;
  if (!whole || (on->synchronized && count > pipe->transmitted) ||
      !rw_session_confirm(&pipe->session, count)) {
    return false;
  }
  if (!on->synchronized) {
    on->synchronized = true;
    pipe->unsent = STAILQ_FIRST(&pipe->session.kept);
    pipe->transmitted = count;
  }
  if (on->prefix[0] == WITH_DATA) {
    rw_session_receive(&pipe->session, on->size);
    pipe->report_due |= pipe->session.unreported_bytes > report_bytes;
  }
  return true;
}

static void on_caught_up(void *context) {
  carrier *on = context;
  session_pipe *pipe = on->pipe;
  if (pipe->state != ACCEPTED) {
    pipe->state = DECLINED;
    pipe->events->caught_up(pipe->context);
    return;
  }
  rw_lock(&pipe->lock);
  on->stale = on->stale || is_stale(on);
  if (on->stale) {
    on->stream->methods->abort(on->stream); /* Its prefix stays, so no data follows. */
    rw_unlock(&pipe->lock);
    return;
  }
  bool resumed = on->resumes && !on->synchronized;
  on->malformed = on->malformed || !take_count(on);
  on->size = 0;
  if (on->malformed) {
    rw_error reason = rw_error_of(RW_INVALID_ARGUMENT,
                                  "malformed frame: a session's message has no possible count");
    pipe->ending = true;
    on->stream->methods->finish(on->stream, &reason);
    rw_unlock(&pipe->lock);
    return;
  }
  bool more = pipe->report_due || pipe->unsent != NULL || (pipe->written_due && !on->writing);
  rw_unlock(&pipe->lock);
  if (resumed) {
    pipe->events->resumed(pipe->context);
  }
  if (on->prefix[0] == WITH_DATA) {
    pipe->events->caught_up(pipe->context);
  }
  if (more) {
    rw_lock(&pipe->lock);
    proceed_and_unlock(pipe);
  }
}

static void on_written(void *context) {
  carrier *on = context;
  rw_lock(&on->pipe->lock);
  on->writing = false;
  proceed_and_unlock(on->pipe);
}

static bool is_over(const session_pipe *pipe) {
  return pipe->ending && pipe->carrier == NULL && pipe->notifying == 0 && !pipe->closed;
}

/* The caller holds a reference. */
static void close_and_unlock(session_pipe *pipe, rw_status code, const char *details) {
  pipe->closed = true;
  pipe->unsent = NULL;
  rw_session_clear(&pipe->session);
  pipe->references -= rw_timer_stop(pipe->timers, &pipe->timer);
  rw_unlock(&pipe->lock);
  pipe->events->closed(pipe->context, code, details);
}

/* The statuses that gRPC gives a call whose connection has broken. */
static bool is_broken(rw_status code) {
  return code == RW_UNAVAILABLE || code == RW_CANCELLED || code == RW_INTERNAL ||
         code == RW_UNKNOWN;
}

static void on_closed(void *context, rw_status code, const char *details) {
  carrier *on = context;
  session_pipe *pipe = on->pipe;
  rw_lock(&pipe->lock);
  pipe->carrier = NULL;
  pipe->ending |= pipe->state != ACCEPTED || !is_broken(code);
  if (!pipe->ending) {
    pipe->notifying++;
    rw_unlock(&pipe->lock);
    pipe->events->interrupted(pipe->context, code, details);
    rw_lock(&pipe->lock);
    pipe->notifying--;
  }
  if (is_over(pipe)) {
    close_and_unlock(pipe, code, details);
  } else {
    rw_unlock(&pipe->lock);
  }
  unref_carrier(on);
}

static void on_timer(rw_timer *timer) {
  session_pipe *pipe = RW_CONTAINER(timer, session_pipe, timer);
  rw_lock(&pipe->lock);
  pipe->ending |= pipe->expires;
  if (is_over(pipe)) {
    close_and_unlock(pipe, RW_CANCELLED, "its stream broke, and no other took its place");
  } else {
    rw_unlock(&pipe->lock);
  }
  unref_pipe(pipe);
}

static void adopt(session_pipe *pipe, rw_transport *stream) {
  pipe->carrier = RW_NEW(carrier);
  *pipe->carrier = (carrier){.stream = stream, .pipe = pipe, .references = 1};
  pipe->references++;
}

static void start_stream(carrier *on) {
  static const rw_transport_events events = {on_received, on_caught_up, on_written,
                                             on_closed,   NULL,         NULL};
  on->stream->methods->start(on->stream, &events, on);
}

static void start(rw_transport *transport, const rw_transport_events *events, void *context) {
  session_pipe *pipe = pipe_of(transport);
  pipe->events = events;
  pipe->context = context;
  start_stream(pipe->carrier);
}

/* One segment, which holds on to none of the program's memory. NULL if memory ran out. */
static rw_buffer *message_of(const rw_batch *batch) {
  if (batch->piece_count == 0 && batch->frames != NULL) {
    return rw_buffer_ref(batch->frames);
  }
  rw_bytes parts[1 + RW_BATCH_PIECES] = {rw_buffer_segment(batch->frames, 0)};
  memcpy(parts + 1, batch->pieces, batch->piece_count * sizeof(rw_bytes));
  return rw_buffer_concatenate(parts, 1 + batch->piece_count);
}

static bool write_batch(rw_transport *transport, const rw_batch *batch) {
  session_pipe *pipe = pipe_of(transport);
  bool in_session = pipe->state == ACCEPTED;
  rw_buffer *message = in_session ? message_of(batch) : NULL;
  rw_lock(&pipe->lock);
  pipe->written_due = true;
  if (!in_session && pipe->carrier != NULL) {
    write_and_unlock(pipe->carrier, batch);
  } else if (message == NULL || pipe->closed) {
    pipe->written_due = false;
    end_now(pipe);
    rw_unlock(&pipe->lock);
  } else {
    const rw_kept_message *kept = rw_session_keep(&pipe->session, message);
    pipe->unsent = pipe->unsent == NULL ? kept : pipe->unsent;
    send_next_and_unlock(pipe);
  }
  rw_buffer_unref(message);
  return false;
}

static void finish(rw_transport *transport, const rw_error *reason) {
  session_pipe *pipe = pipe_of(transport);
  rw_lock(&pipe->lock);
  pipe->ending = true;
  if (pipe->finish_reason == NULL) {
    pipe->finish_reason = RW_NEW(rw_error);
    *pipe->finish_reason = *reason;
  }
  if (pipe->carrier == NULL) {
    end_now(pipe);
  }
  send_next_and_unlock(pipe);
}

static void abort_pipe(rw_transport *transport) {
  rw_lock(&pipe_of(transport)->lock);
  end_now(pipe_of(transport));
  rw_unlock(&pipe_of(transport)->lock);
}

static void destroy(rw_transport *transport) { unref_pipe(pipe_of(transport)); }

rw_transport *rw_session_transport_create(rw_transport *stream, rw_timers *timers, bool serving) {
  static const rw_transport_methods methods = {start,      write_batch, finish,
                                               abort_pipe, destroy,     NULL};
  session_pipe *pipe = RW_NEW(session_pipe);
  pipe->base.methods = &methods;
  pipe->timers = timers;
  pipe->timer.fire = on_timer;
  pipe->references = 1;
  pipe->serving = serving;
  pipe->state = serving ? ACCEPTED : UNDECIDED;
  rw_mutex_init(&pipe->lock, RW_LOCK_SESSION);
  rw_session_init(&pipe->session);
  adopt(pipe, stream);
  pipe->carrier->synchronized = serving;
  return &pipe->base;
}

bool rw_session_transport_prepare(rw_transport *transport) {
  session_pipe *pipe = pipe_of(transport);
  rw_lock(&pipe->lock);
  if (pipe->carrier != NULL) {
    pipe->carrier->stream->methods->abort(pipe->carrier->stream);
  }
  /* A caller resumes from within `interrupted`. A server sets the expiry there. */
  bool ready = pipe->carrier == NULL && !pipe->ending && !(pipe->serving && pipe->notifying > 0);
  pipe->expires &= !ready;
  rw_unlock(&pipe->lock);
  return ready;
}

void rw_session_transport_resume(rw_transport *transport, rw_transport *stream) {
  session_pipe *pipe = pipe_of(transport);
  rw_lock(&pipe->lock);
  RW_ASSERT(pipe->carrier == NULL && !pipe->closed);
  adopt(pipe, stream);
  pipe->carrier->resumes = true;
  start_stream(pipe->carrier);
  pipe->report_due = true;
  send_next_and_unlock(pipe);
}

void rw_session_transport_expire(rw_transport *transport, rw_time deadline) {
  session_pipe *pipe = pipe_of(transport);
  rw_lock(&pipe->lock);
  pipe->expires = true;
  if (!pipe->ending) {
    set_timer(pipe, deadline);
  }
  rw_unlock(&pipe->lock);
}
