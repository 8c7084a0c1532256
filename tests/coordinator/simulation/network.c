/* Streams: each keeps its own order, and none keeps order with another. */
#include "tests/coordinator/simulation/simulation.h"

typedef struct flight {
  stream *stream;
  const packet *packet;
} flight;

static rw_time latency(simulation *sim) {
  bool slow = !sim_is_calm(sim) && sim_chance(sim, 4);
  return sim_below(sim, (slow ? 600 : 20) * RW_MILLISECOND);
}

/* The delay of the next message in the direction whose last one arrives at `*last`. */
static rw_time queue_behind(simulation *sim, rw_time *last) {
  rw_time arrival = sim->now + latency(sim);
  *last = RW_MAX(*last, arrival);
  return *last - sim->now;
}

static void arrive_up(simulation *sim, void *subject) {
  const flight *message = subject;
  if (message->stream->broken) {
    sim->reached->message_dropped++;
  } else {
    coordinator_receive(sim, message->stream, message->packet);
  }
}

static void arrive_down(simulation *sim, void *subject) {
  const reply *message = subject;
  if (message->stream->broken) {
    sim->reached->response_dropped += rankwire_v1_ToWorker_has_response(message->message);
  } else {
    session_receive(sim, subject);
  }
}

void network_send_up(simulation *sim, stream *on, const packet *message) {
  flight *sent = SIM_NEW(sim, flight);
  *sent = (flight){on, message};
  sim_after(sim, queue_behind(sim, &on->up_at), &sim->coordinator, arrive_up, sent);
}

void network_send_down(simulation *sim, reply *message) {
  stream *on = message->stream;
  sim_after(sim, queue_behind(sim, &on->down_at), &on->session->owner->process, arrive_down,
            message);
}

void network_cancel(simulation *sim, stream *on) {
  sim_after(sim, queue_behind(sim, &on->up_at), &sim->coordinator, coordinator_disconnected, on);
}

void network_hang_up(simulation *sim, stream *on) {
  sim_after(sim, queue_behind(sim, &on->down_at), &on->session->owner->process, session_closed, on);
}

static rw_time time_to_detect(simulation *sim) {
  return sim_below(sim, sim_chance(sim, 25) ? HEARTBEAT_TIMEOUT : 30 * RW_MILLISECOND);
}

void network_break(simulation *sim, stream *on) {
  TRACE(sim, "stream %d breaks", on->number);
  on->broken = true;
  sim_after(sim, time_to_detect(sim), &sim->coordinator, coordinator_disconnected, on);
  sim_after(sim, time_to_detect(sim), &on->session->owner->process, session_closed, on);
}

stream *network_dial(simulation *sim, session *from, const packet *hello) {
  stream *opened = SIM_NEW(sim, stream);
  *opened =
      (stream){.at_core.origin.ip = "192.0.2.1", .session = from, .number = ++sim->stream_count};
  TRACE(sim, "%s#%d dials %s stream %d", WHO(from->owner), from->bulk ? "bulk" : "control",
        opened->number);
  if (!sim_is_calm(sim) && sim_chance(sim, 8)) {
    /* Held up for so long that a later Hello may overtake it. */
    opened->up_at = sim->now + sim_below(sim, 2 * HEARTBEAT_TIMEOUT);
  }
  network_send_up(sim, opened, hello);
  if (from->owner->cut_off_until > sim->now) {
    network_break(sim, opened);
  }
  return opened;
}
