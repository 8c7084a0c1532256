/* The caller, which uses its link as client/connection.c does, and checks each reply. */
#include "tests/common/link/simulation/simulation.h"

static end *const self = &sim.ends[CALLER];

static bool is_large(const payload *plan) { return rw_lane_of(plan->size) == RW_LANE_LARGE; }

static void complete(call *done) {
  done->completed = true;
  payload_revoke(&done->request, &done->memory);
}

void caller_fail_all(void) {
  sim.ready = false;
  sim.planned_calls = sim.started_calls;
  for (size_t id = 0; id < sim.started_calls; id++) {
    sim.calls[id].cancelled |= !sim.calls[id].completed;
    complete(&sim.calls[id]);
  }
}

static void fill(rw_link *link) {
  for (size_t id = 0; sim.ready && !end_of(link)->stopping && id < sim.started_calls; id++) {
    call *next = &sim.calls[id];
    /* Some large ones wait in the writer, so that they can be withdrawn from there. */
    bool has_room = rw_writer_has_room(&link->writer, rw_lane_of(next->request.size)) ||
                    (is_large(&next->request) && id % 4 == 3);
    if (next->sent || next->completed || !has_room) {
      continue;
    }
    sim_trace("call %zu leaves, with %zu bytes", id, next->request.size);
    next->sent = true;
    next->resumes = sim.resumes;
    rw_buffer *request = payload_make(&next->request, sim_chance(50) ? &next->memory : NULL);
    rw_envelope envelope = {.kind = RW_FRAME_REQUEST, .id = id, .function = "f"};
    rw_writer_message(&link->writer, &envelope, request);
    rw_buffer_unref(request);
  }
}

static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments, bool *wanted, rw_error *error RW_UNUSED) {
  end_of(context);
  size_t id = envelope->id;
  CHECK(envelope->kind == RW_FRAME_REPLY && id < sim.started_calls && sim.calls[id].replied,
        "the caller gets a reply to %zu that nobody sent", id);
  call *answered = &sim.calls[id];
  CHECK(!answered->reply_announced, "the reply to %zu is announced twice", id);
  CHECK(size == answered->reply.size && segments == answered->reply.segments,
        "the reply to %zu has the wrong size", id);
  answered->reply_announced = true;
  *wanted = !answered->completed;
  REACHED(reply_skipped, !*wanted && size > RW_BULK_CHUNK_SIZE);
  return RW_OK;
}

static void on_arrived(void *context, uint64_t id, rw_status code, rw_buffer *reply) {
  rw_lock(&end_of(context)->lock);
  call *answered = &sim.calls[id];
  sim_trace("the reply to %zu arrives", (size_t)id);
  CHECK(answered->reply_announced && !answered->reply_arrived, "call %zu completes twice",
        (size_t)id);
  CHECK(code == answered->code && payload_matches(&answered->reply, reply),
        "the reply to %zu is not what was sent", (size_t)id);
  answered->reply_arrived = true;
  if (!answered->completed && is_large(&answered->request)) {
    rw_writer_abandon(&self->link.writer, id);
  }
  bool resumed = answered->resumes < sim.resumes;
  REACHED(answered, true);
  REACHED(answered_after_resume, resumed);
  REACHED(large_after_resume, resumed && is_large(&answered->reply));
  REACHED(bulk_after_resume,
          resumed && sim.offers_bulk && answered->reply.size > RW_BULK_CHUNK_SIZE);
  REACHED(arrived_on_connection, sim.serving_connection);
  complete(answered);
  rw_unlock(&self->lock);
  rw_buffer_unref(reply);
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code RW_UNUSED,
                              uint64_t id, rw_error *error RW_UNUSED) {
  rw_lock(&end_of(context)->lock);
  if (kind == RW_FRAME_FEATURES) {
    end_use_bulk(CALLER);
  } else if (kind == RW_FRAME_CREDIT) {
    CHECK(!sim.ready, "the first credit arrives twice");
    sim.ready = true;
  } else {
    CHECK(kind == RW_FRAME_ABANDON && id < sim.started_calls && sim.calls[id].cancelled,
          "the caller gets a frame of kind %d that nobody sent", kind);
  }
  rw_unlock(&self->lock);
  return RW_OK;
}

static void resume(void) {
  self->deadline = RW_NEVER;
  CHECK(rw_session_transport_prepare(self->session), "the caller's session takes no stream");
  rw_session_transport_resume(self->session, stream_dial(true));
}

static void on_interrupted(rw_link *link, rw_status code RW_UNUSED, const char *details) {
  end_interrupted(link, details);
  sim.ready = false;
  self->deadline = sim_later(sim_chance(10) ? 4 * EXPIRY : EXPIRY / 8);
  if (!self->stopping && sim_chance(30)) {
    resume();
  }
}

static void on_resumed(rw_link *link) {
  end_resumed(link);
  sim.ready = true;
  sim.resumes++;
}

/* A status comes after all that was written before it. */
static void on_closed(rw_link *link, rw_status code, const char *details) {
  end_closed(link, code, details);
  for (size_t id = 0; code == FINISHED && !self->stopping && id < sim.started_calls; id++) {
    CHECK(sim.calls[id].completed || !sim.calls[id].replied,
          "the server has finished without the reply to %zu", id);
  }
  caller_fail_all();
}

void caller_dial(void) {
  static const rw_link_events events = {.frames = {on_announced, on_arrived, on_signalled},
                                        .fill = fill,
                                        .interrupted = on_interrupted,
                                        .resumed = on_resumed,
                                        .closed = on_closed,
                                        .destroy = end_destroy};
  rw_lock(&self->lock);
  end_start(CALLER, stream_dial(false), &events);
  rw_unlock(&self->lock);
}

/* Makes the next attempt at a stream if that is due, or else starts a call. */
void caller_step(void) {
  if (!end_is_open(CALLER) || self->stopping) {
    return;
  }
  rw_lock(&self->lock);
  if (self->interrupted && rw_now() >= self->deadline) {
    resume();
  } else if (sim.started_calls < sim.planned_calls) {
    call *started = &sim.calls[sim.started_calls++];
    started->request = payload_choose();
    started->reply = payload_choose();
    rw_link_flush_and_unlock(&self->link);
    return;
  }
  rw_unlock(&self->lock);
}

void caller_cancel_one(void) {
  size_t id = sim.started_calls - 1 - sim_below(8);
  if (id >= sim.started_calls || sim.calls[id].completed) {
    return;
  }
  call *cancelled = &sim.calls[id];
  sim_trace("call %zu is cancelled", id);
  rw_lock(&self->lock);
  if (cancelled->sent && is_large(&cancelled->request) &&
      rw_writer_abandon(&self->link.writer, id)) {
    REACHED(withdrawn_unsent, true);
    cancelled->sent = false;
  } else if (cancelled->sent) {
    REACHED(withdrawn_on_its_way, cancelled->memory != NULL && !cancelled->arrived &&
                                      cancelled->request.size > RW_BULK_CHUNK_SIZE);
    REACHED(cancelled_while_interrupted, self->interrupted);
    rw_writer_signal(&self->link.writer, RW_FRAME_CANCEL, 0, id);
  }
  cancelled->cancelled = true;
  complete(cancelled);
  rw_link_flush_and_unlock(&self->link);
}
