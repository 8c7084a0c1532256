/* Streams: each keeps its own order, and none keeps order with another. */
#include "tests/coordinator/simulation/simulation.h"

typedef struct flight {
  stream *stream;
  const packet *packet;
} flight;

static bool is_erratic(const simulation *sim) { return !sim_is_calm(sim) && !sim->single_fault; }

static rw_time latency(simulation *sim) {
  bool slow = is_erratic(sim) && sim_chance(sim, 4);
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
  stream *on = message->stream;
  if (on->misses_core) {
    return;
  }
  if (on->broken) {
    sim->reached->message_dropped++;
  } else if (on->endpoint != sim->leader) {
    network_break(sim, on); /* that coordinator has died since the dial */
  } else {
    coordinator_receive(sim, on, message->packet);
  }
}

static void arrive_down(simulation *sim, void *subject) {
  const reply *message = subject;
  if (message->stream->broken) {
    sim->reached->response_dropped += rankwire_v1_ToWorker_has_response(message->message);
  } else {
    session_receive(sim, message);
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
  if (on->broken && on->session->owner->cut_off_until > sim->now) {
    return;
  }
  sim_after(sim, queue_behind(sim, &on->up_at), &sim->coordinator, coordinator_disconnected, on);
}

static void close_cleanly(simulation *sim, void *subject) {
  session_closed(sim, subject, RW_OK, "");
}

/* The details are as gRPC gives them. */
static void close_broken(simulation *sim, void *subject) {
  const stream *on = subject;
  bool dropped = !on->open_at_worker && sim_chance(sim, 30);
  session_closed(
      sim, on, RW_UNAVAILABLE,
      dropped ? "failed to connect to all addresses; last error: Socket closed" : "Socket closed");
}

void network_hang_up(simulation *sim, stream *on) {
  sim_after(sim, queue_behind(sim, &on->down_at), &on->session->owner->process, close_cleanly, on);
}

static rw_time time_to_detect(simulation *sim) {
  return sim_below(
      sim, !sim->single_fault && sim_chance(sim, 25) ? HEARTBEAT_TIMEOUT : 30 * RW_MILLISECOND);
}

void network_break(simulation *sim, stream *on) {
  TRACE(sim, "stream %d breaks", on->number);
  on->broken = true;
  sim_after(sim, time_to_detect(sim), &sim->coordinator, coordinator_disconnected, on);
  sim_after(sim, time_to_detect(sim), &on->session->owner->process, close_broken, on);
}

/* Only the worker finds out, when its TCP user timeout ends the connection. */
static void drop_packets(simulation *sim, stream *on) {
  on->broken = true;
  sim_after(sim, INTERVAL + rw_protocol_user_timeout(&on->session->protocol),
            &on->session->owner->process, close_broken, on);
}

void network_cut_off(simulation *sim, worker *victim, rw_time span, bool silently) {
  victim->cut_off_until = sim->now + span;
  victim->cut_off_silently = silently;
  TRACE(sim, "%s#%d is cut off until %.3f", WHO(victim), rw_seconds(victim->cut_off_until));
  stream *open[] = {victim->control.stream, victim->bulk.stream};
  for (size_t i = 0; i < RW_COUNT(open); i++) {
    if (open[i] != NULL) {
      (silently ? drop_packets : network_break)(sim, open[i]);
    }
  }
}

/* A SYN that is dropped is sent once more, just before the prober gives up. */
rw_time network_probe_time(simulation *sim, const worker *of, bool suspect) {
  bool dropped = of->cut_off_silently && of->cut_off_until > sim->now;
  return dropped ? RW_SECOND : sim_below(sim, (suspect ? 200 : 30) * RW_MILLISECOND);
}

rw_probe_result network_probe_coordinator(const simulation *sim, const worker *from,
                                          uint16_t endpoint) {
  if (sim->coordinator_vanished || from->cut_off_until > sim->now) {
    return RW_PROBE_UNKNOWN;
  }
  bool down = endpoint == sim->leader ? sim->coordinator.ended : sim->standby_down_until > sim->now;
  return down ? RW_PROBE_REFUSED : RW_PROBE_ANSWERED;
}

static void answer_as_standby(simulation *sim, stream *on) {
  rankwire_v1_ToWorker *message = rankwire_v1_ToWorker_new(sim->arena);
  rankwire_v1_Failure *refusal = rankwire_v1_ToWorker_mutable_refusal(message, sim->arena);
  rankwire_v1_Failure_set_code(refusal, RW_UNAVAILABLE);
  rankwire_v1_Failure_set_message(refusal, rw_view("standing by"));
  reply *sent = SIM_NEW(sim, reply);
  *sent = (reply){.stream = on, .message = message};
  network_send_down(sim, sent);
  network_hang_up(sim, on);
}

stream *network_dial(simulation *sim, session *from, uint16_t endpoint) {
  stream *opened = SIM_NEW(sim, stream);
  *opened = (stream){.at_core.origin.ip = "192.0.2.1",
                     .session = from,
                     .number = ++sim->stream_count,
                     .endpoint = endpoint};
  TRACE(sim, "%s#%d dials %s stream %d", WHO(from->owner), from->bulk ? "bulk" : "control",
        opened->number);
  opened->misses_core = opened->closed_at_core = endpoint != sim->leader || sim->coordinator.ended;
  if (is_erratic(sim) && sim_chance(sim, 8)) {
    /* Held up for so long that a later Hello may overtake it. */
    opened->up_at = sim->now + sim_below(sim, 2 * HEARTBEAT_TIMEOUT);
  }
  rw_probe_result port = network_probe_coordinator(sim, from->owner, endpoint);
  if (from->owner->cut_off_silently && from->owner->cut_off_until > sim->now) {
    drop_packets(sim, opened);
  } else if (port != RW_PROBE_ANSWERED && !sim->coordinator_vanished) {
    network_break(sim, opened);
  } else if (endpoint != sim->leader) {
    answer_as_standby(sim, opened);
  }
  return opened;
}
