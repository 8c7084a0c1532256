/* The server, which uses its link as server/peer_service.c does, and checks each request. */
#include "tests/common/link/simulation/simulation.h"

static end *const self = &sim.ends[SERVER];

static void answer(size_t id, rw_status code) {
  call *answered = &sim.calls[id];
  sim_trace("call %zu is answered, with %zu bytes", id, answered->reply.size);
  answered->awaited = false;
  answered->replied = true;
  answered->code = code;
  rw_buffer *reply = payload_make(&answered->reply, NULL);
  rw_envelope envelope = {.kind = RW_FRAME_REPLY, .id = id, .code = code, .function = ""};
  rw_writer_message(&self->link.writer, &envelope, reply);
  rw_buffer_unref(reply);
}

static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments, bool *wanted, rw_error *error RW_UNUSED) {
  rw_lock(&end_of(context)->lock);
  size_t id = envelope->id;
  CHECK(envelope->kind == RW_FRAME_REQUEST && id < sim.started_calls && sim.calls[id].sent,
        "the server gets a request %zu that nobody sent", id);
  call *begun = &sim.calls[id];
  CHECK(!begun->announced, "request %zu is announced twice", id);
  CHECK(size == begun->request.size && segments == begun->request.segments,
        "request %zu has the wrong size", id);
  begun->announced = true;
  begun->awaited = *wanted = !self->stopping && sim_chance(92);
  if (!*wanted && !self->stopping) {
    REACHED(refused, size > RW_BULK_CHUNK_SIZE);
    answer(id, RW_NOT_FOUND);
  }
  rw_unlock(&self->lock);
  return RW_OK;
}

static void on_arrived(void *context, uint64_t id, rw_status code RW_UNUSED, rw_buffer *request) {
  end_of(context);
  call *whole = &sim.calls[id];
  sim_trace("request %zu arrives", (size_t)id);
  CHECK(whole->announced && !whole->arrived, "call %zu runs twice", (size_t)id);
  CHECK(whole->code == RW_OK, "request %zu arrives, and was refused", (size_t)id);
  CHECK(payload_matches(&whole->request, request), "request %zu is not what was sent", (size_t)id);
  whole->arrived = true;
  rw_buffer_unref(request);
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code RW_UNUSED,
                              uint64_t id, rw_error *error RW_UNUSED) {
  rw_lock(&end_of(context)->lock);
  CHECK((kind == RW_FRAME_CANCEL || kind == RW_FRAME_ABANDON) && id < sim.started_calls &&
            sim.calls[id].announced && sim.calls[id].completed,
        "the server gets a frame of kind %d that nobody sent", kind);
  call *cancelled = &sim.calls[id];
  /* A caller that has its refusal stops sending, and waits for nothing more. */
  if (!cancelled->awaited) {
    REACHED(reply_abandoned, cancelled->replied && !cancelled->reply_arrived &&
                                 cancelled->reply.size > RW_BULK_CHUNK_SIZE);
    rw_writer_abandon(&self->link.writer, id);
  }
  cancelled->awaited = false;
  rw_unlock(&self->lock);
  return RW_OK;
}

static void fill(rw_link *link) { end_of(link); }

static void on_interrupted(rw_link *link, rw_status code RW_UNUSED, const char *details) {
  end_interrupted(link, details);
  self->deadline = rw_after(EXPIRY);
  rw_session_transport_expire(self->session, self->deadline);
}

/* The end of the caller's messages comes after all that it has written. */
static void on_closed(rw_link *link, rw_status code, const char *details) {
  bool expired = self->interrupted && rw_now() == self->deadline;
  REACHED(expired, expired && !sim.doomed);
  sim.doomed |= expired;
  end_closed(link, code, details);
  for (size_t id = 0; id < sim.started_calls; id++) {
    const call *each = &sim.calls[id];
    REACHED(finished_with_replies, code == FINISHED && each->replied && !each->completed);
    REACHED(finished_with_requests, code == RW_OK && each->awaited);
    CHECK(code != RW_OK || self->stopping || !each->sent || each->cancelled || each->arrived ||
              each->replied,
          "the caller has finished without request %zu", id);
  }
}

static rw_status resume(rw_transport *transport) {
  if (!end_is_open(SERVER)) {
    REACHED(session_not_found, true);
    return RW_NOT_FOUND;
  }
  CHECK(!self->interrupted || rw_now() <= self->deadline, "the session has not expired");
  if (!rw_session_transport_prepare(self->session)) {
    REACHED(old_stream_looked_alive, !self->interrupted);
    return RW_UNAVAILABLE;
  }
  self->deadline = RW_NEVER;
  rw_session_transport_resume(self->session, transport);
  return RW_OK;
}

rw_status server_accept(rw_transport *transport, bool resumes) {
  static const rw_link_events events = {.frames = {on_announced, on_arrived, on_signalled},
                                        .fill = fill,
                                        .interrupted = on_interrupted,
                                        .resumed = end_resumed,
                                        .closed = on_closed,
                                        .destroy = end_destroy};
  rw_lock(&self->lock);
  if (resumes) {
    rw_status status = resume(transport);
    rw_unlock(&self->lock);
    return status;
  }
  end_start(SERVER, transport, &events);
  if (sim.offers_bulk) {
    rw_writer_signal(&self->link.writer, RW_FRAME_FEATURES, 0, 0);
    end_use_bulk(SERVER);
  }
  rw_writer_signal(&self->link.writer, RW_FRAME_CREDIT, 0, 0);
  rw_link_flush_and_unlock(&self->link);
  return RW_OK;
}

/* Answers one call that has arrived. */
void server_step(void) {
  size_t first = sim_below(MAX_CALLS);
  for (size_t i = 0; end_is_open(SERVER) && !self->stopping && i < sim.started_calls; i++) {
    size_t id = (first + i) % sim.started_calls;
    if (sim.calls[id].arrived && sim.calls[id].awaited) {
      rw_lock(&self->lock);
      answer(id, RW_OK);
      rw_link_flush_and_unlock(&self->link);
      return;
    }
  }
}
