/* What the owners of both links do alike, and the order in which their events must come. */
#include "common/membership/session.h"
#include "tests/common/link/simulation/simulation.h"

/* A session takes no write while it keeps this much. */
static const size_t max_kept_bytes = 16 * RW_MIB;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
const rw_kept_message *__real_rw_session_keep(rw_session *session, rw_buffer *message);
const rw_kept_message *__wrap_rw_session_keep(rw_session *session, rw_buffer *message);

const rw_kept_message *__wrap_rw_session_keep(rw_session *session, rw_buffer *message) {
  CHECK(session->kept_bytes < max_kept_bytes && rw_buffer_size(message) < RW_MIB,
        "a session that keeps %zu bytes takes %zu more", session->kept_bytes,
        rw_buffer_size(message));
  REACHED(kept_to_the_limit, session->kept_bytes + rw_buffer_size(message) >= max_kept_bytes);
  return __real_rw_session_keep(session, message);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)

static const char *name_of(const rw_link *link) {
  return sim_name(link == &sim.ends[CALLER].link ? CALLER : SERVER);
}

end *end_of(rw_link *link) {
  end *here = RW_CONTAINER(link, end, link);
  CHECK(!here->closed, "%s gets an event after `closed`", name_of(link));
  return here;
}

bool end_is_open(side at) { return sim.ends[at].started && !sim.ends[at].closed; }

void end_start(side at, rw_transport *transport, const rw_link_events *events) {
  end *here = &sim.ends[at];
  if (at == CALLER || !sim.declines_session) {
    transport = here->session = rw_session_transport_create(transport, NULL, at == SERVER);
  }
  here->started = true;
  rw_link_start(&here->link, transport, events, &here->lock, NULL);
}

/* The server's poller has no address, so it makes no offer, and the caller dials nothing. */
void end_use_bulk(side at) {
  static const rw_address server = {"127.0.0.1", 0};
  end *here = &sim.ends[at];
  rw_link_use_bulk(&here->link, (rw_bulk_options){.poller = here->poller,
                                                  .server = at == CALLER ? &server : NULL,
                                                  .window = here->window});
}

void end_interrupted(rw_link *link, const char *details) {
  sim_trace("%s is interrupted: %s", name_of(link), details);
  CHECK(!sim.declines_session, "%s is interrupted without a session", name_of(link));
  end_of(link)->interrupted = true;
  end_of(link)->deadline = RW_NEVER;
}

void end_resumed(rw_link *link) {
  sim_trace("%s resumes", name_of(link));
  CHECK(end_of(link)->interrupted, "%s resumes, and was not interrupted", name_of(link));
  end_of(link)->interrupted = false;
}

void end_closed(rw_link *link, rw_status code, const char *details) {
  sim_trace("%s closes: %s, %s", name_of(link), rw_status_name(code), details);
  CHECK(sim.doomed && code != RW_INVALID_ARGUMENT, "%s closes without cause: %s, %s", name_of(link),
        rw_status_name(code), details);
  end_of(link)->closed = true;
}

void end_destroy(rw_link *link) {
  end *here = RW_CONTAINER(link, end, link);
  CHECK(here->closed && !here->destroyed, "%s is destroyed out of turn", name_of(link));
  here->destroyed = true;
}

void end_stop(side at, bool in_order) {
  end *here = &sim.ends[at];
  if (!end_is_open(at)) {
    return;
  }
  sim_trace("%s %s", sim_name(at), in_order ? "finishes" : "aborts");
  REACHED(ended_while_interrupted, here->interrupted);
  sim.doomed = true;
  here->stopping = true;
  rw_lock(&here->lock);
  if (in_order) {
    rw_error reason = rw_error_of(FINISHED, "it has finished");
    rw_link_finish(&here->link, &reason);
  } else {
    rw_link_abort(&here->link);
  }
  if (at == CALLER && !in_order) {
    caller_fail_all();
  }
  rw_unlock(&here->lock);
}

void end_preempt(side at) {
  if (!sim.faulty || !sim_chance(10) || !rw_try_lock(&sim.ends[at].lock)) {
    return;
  }
  rw_unlock(&sim.ends[at].lock);
  REACHED(preempted, true);
  if (at == SERVER) {
    server_step();
  } else if (sim_chance(95)) {
    caller_step();
  } else {
    caller_cancel_one();
  }
}
