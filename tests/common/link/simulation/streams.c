/* A model of gRPC streams, as transports. Messages arrive whole, in order and in any pieces, or are
 * lost with their stream. As in gRPC, their memory is read long after the write. */
#include "tests/common/link/simulation/simulation.h"

/* A write; or without frames, the end of the stream with a status. */
typedef struct message {
  STAILQ_ENTRY(message) order;
  rw_batch batch;
  rw_status status;
} message;

typedef struct stream_end {
  rw_transport base;
  stream *stream;
  side at;
  const rw_transport_events *events;
  void *context;
  STAILQ_HEAD(, message) inbox;
  size_t received;
  bool writing;
  bool finishing;
  bool closed;
  bool destroyed;
  rw_time closes_at; /* from then on it may close, with `code` */
  rw_status code;
} stream_end;

struct stream {
  LIST_ENTRY(stream) order;
  stream_end ends[SIDES];
  int number;
  bool resumes;
  bool broken;
  rw_time arrives_at; /* at the server */
  /* If it is not 0: it is held back until the caller has resumed this often, on other streams, and
   * the server has again no stream. */
  uint64_t held_until;
};

static stream_end *of_transport(rw_transport *transport) {
  return RW_CONTAINER(transport, stream_end, base);
}

static stream_end *other(const stream_end *here) {
  return &here->stream->ends[here->at == CALLER ? SERVER : CALLER];
}

static void free_message(message *sent) {
  rw_buffer_unref(sent->batch.frames);
  rw_buffer_unref(sent->batch.payload);
  free(sent);
}

static void keep_first(stream_end *here, size_t count) {
  message *sent = STAILQ_FIRST(&here->inbox);
  STAILQ_INIT(&here->inbox);
  for (message *next = NULL; sent != NULL; sent = next) {
    next = STAILQ_NEXT(sent, order);
    if (count > 0) {
      count--;
      STAILQ_INSERT_TAIL(&here->inbox, sent, order);
    } else {
      REACHED(message_lost, true);
      free_message(sent);
    }
  }
}

static void close_later(stream_end *here, rw_time when, rw_status code) {
  if (when < here->closes_at) {
    here->closes_at = when;
    here->code = code;
  }
}

static void post(const stream_end *from, const rw_batch *batch, rw_status status) {
  if (from->stream->broken || other(from)->closed) {
    return;
  }
  message *sent = RW_NEW(message);
  sent->status = status;
  if (batch != NULL) {
    sent->batch = *batch;
    rw_buffer_ref(batch->frames);
    rw_buffer_ref(batch->payload);
  }
  STAILQ_INSERT_TAIL(&other(from)->inbox, sent, order);
}

/* A few messages may still arrive, and each end learns of it in its own time. */
static void break_stream(stream *broken) {
  static const rw_status codes[] = {RW_UNAVAILABLE, RW_CANCELLED, RW_INTERNAL, RW_UNKNOWN};
  const stream_end *caller = &broken->ends[CALLER];
  bool early = !broken->resumes && caller->received == 0;
  REACHED(broke_before_first_message, early);
  REACHED(broke_while_resuming, broken->resumes && caller->received == 0);
  sim.doomed |= early || sim.declines_session;
  if (broken->resumes && broken->ends[SERVER].events == NULL && sim_chance(50)) {
    broken->held_until = sim.resumes + 1;
  }
  broken->broken = true;
  for (side at = CALLER; at < SIDES; at++) {
    keep_first(&broken->ends[at], sim_below(5));
    rw_status code = at == CALLER ? codes[sim_below(RW_COUNT(codes))] : RW_CANCELLED;
    close_later(&broken->ends[at], sim_later(EXPIRY / 2), code);
  }
}

static void start(rw_transport *transport, const rw_transport_events *events, void *context) {
  of_transport(transport)->events = events;
  of_transport(transport)->context = context;
}

static bool write_batch(rw_transport *transport, const rw_batch *batch) {
  stream_end *here = of_transport(transport);
  CHECK(!here->writing, "%s writes before its last write is done", sim_name(here->at));
  end_preempt(here->at);
  if (!here->finishing && !here->closed) {
    here->writing = true;
    post(here, batch, RW_OK);
  }
  return false;
}

static void finish_with(stream_end *here, rw_status status) {
  if (!here->finishing && !here->closed) {
    here->finishing = true;
    post(here, NULL, status);
    if (here->at == SERVER) {
      close_later(here, rw_now(), RW_OK);
    }
  }
}

static void finish(rw_transport *transport, const rw_error *reason) {
  CHECK(reason->code == FINISHED, "%s ends its stream: %s", sim_name(of_transport(transport)->at),
        reason->message);
  finish_with(of_transport(transport), reason->code);
}

static void cancel(rw_transport *transport) {
  stream_end *here = of_transport(transport);
  if (!here->closed) {
    close_later(here, rw_now(), RW_CANCELLED);
    break_stream(here->stream);
  }
}

static void destroy(rw_transport *transport) {
  stream_end *here = of_transport(transport);
  CHECK(here->closed && !here->destroyed, "%s frees a stream out of turn", sim_name(here->at));
  here->destroyed = true;
  if (other(here)->destroyed) {
    LIST_REMOVE(here->stream, order);
    free(here->stream);
  }
}

rw_transport *stream_dial(bool resumes) {
  static const rw_transport_methods methods = {start, write_batch, finish, cancel, destroy, NULL};
  stream *dialled = RW_NEW(stream);
  dialled->number = ++sim.dialled;
  dialled->resumes = resumes;
  dialled->arrives_at = resumes ? sim_later(EXPIRY / 4) : 0;
  for (side at = CALLER; at < SIDES; at++) {
    dialled->ends[at] =
        (stream_end){.base.methods = &methods, .stream = dialled, .at = at, .closes_at = RW_NEVER};
    STAILQ_INIT(&dialled->ends[at].inbox);
  }
  LIST_INSERT_HEAD(&sim.streams, dialled, order);
  sim_trace("the caller dials stream %d", dialled->number);
  return &dialled->ends[CALLER].base;
}

static bool has_arrived(const stream *dialled) {
  bool held = dialled->held_until > 0 && sim.faulty &&
              (sim.resumes < dialled->held_until || !sim.ends[SERVER].interrupted);
  return !held && rw_now() >= dialled->arrives_at;
}

static void arrive(stream_end *here) {
  const stream *arrived = here->stream;
  rw_status status = arrived->broken && sim_chance(30)
                         ? RW_UNAVAILABLE
                         : server_accept(&here->base, arrived->resumes);
  sim_trace("stream %d arrives: %s", arrived->number, rw_status_name(status));
  REACHED(stale_stream_adopted,
          status == RW_OK && arrived->held_until > 0 && sim.resumes >= arrived->held_until);
  if (status != RW_OK) {
    finish_with(here, status);
    here->closed = true;
    keep_first(here, 0);
    destroy(&here->base);
  }
}

static void give_in_pieces(const stream_end *here, rw_bytes bytes) {
  for (size_t done = 0, step = 0; done < bytes.size; done += step) {
    size_t left = bytes.size - done;
    step = sim_chance(50) ? left : 1 + sim_below(sim_chance(50) ? RW_MIN(left, (size_t)20) : left);
    here->events->received(here->context, (const uint8_t *)bytes.data + done, step);
    end_preempt(here->at);
  }
}

static void deliver(stream_end *here) {
  message *sent = STAILQ_FIRST(&here->inbox);
  STAILQ_REMOVE_HEAD(&here->inbox, order);
  if (sent->batch.frames != NULL) {
    here->received++;
    give_in_pieces(here, rw_buffer_segment(sent->batch.frames, 0));
    for (size_t i = 0; i < sent->batch.piece_count; i++) {
      give_in_pieces(here, sent->batch.pieces[i]);
    }
    here->events->caught_up(here->context);
  } else if (here->at == SERVER) {
    finish_with(here, RW_OK);
  } else {
    close_later(here, rw_now(), sent->status);
  }
  free_message(sent);
}

/* Returns whether anything happened, after which the stream may be gone. */
static bool step(stream_end *here) {
  bool reads = !STAILQ_EMPTY(&here->inbox) && rw_now() >= sim.ends[here->at].busy_until;
  if (here->closed || (here->events == NULL && !has_arrived(here->stream))) {
    return false;
  }
  if (here->events == NULL) {
    arrive(here);
  } else if (rw_now() >= here->closes_at && sim_chance(50)) {
    sim_trace("stream %d closes at %s: %s", here->stream->number, sim_name(here->at),
              rw_status_name(here->code));
    here->closed = true;
    keep_first(here, 0);
    here->events->closed(here->context, here->code, "the stream has closed");
  } else if (here->writing && (!reads || sim_chance(50))) {
    here->writing = false;
    here->events->written(here->context);
  } else if (reads) {
    deliver(here);
  } else {
    return false;
  }
  return true;
}

void streams_step(side at) {
  LIST_EACH (each, &sim.streams, order) {
    if (sim_chance(80) && step(&each->ends[at])) {
      return;
    }
  }
}

void streams_break_one(void) {
  stream *newest = LIST_FIRST(&sim.streams);
  if (newest != NULL && !newest->broken) {
    sim_trace("stream %d breaks", newest->number);
    break_stream(newest);
  }
}
