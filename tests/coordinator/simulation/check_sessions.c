/* Checks the workers' state machines: that no message is lost, repeated or reordered either way,
 * that heartbeats leave, and that a worker gives its coordinator up when it must, and only then. */
#include "tests/coordinator/simulation/simulation.h"

bool is_counted(const rankwire_v1_ToWorker *message) {
  return !rankwire_v1_ToWorker_has_welcome(message) && !rankwire_v1_ToWorker_has_beat(message) &&
         !rankwire_v1_ToWorker_has_refusal(message);
}

void sessions_core_gets(simulation *sim, stream *on, const packet *sent,
                        const rankwire_v1_FromWorker *message) {
  session *of = on->session;
  if (sent->request != NULL) {
    CHECK(sim, sent->number == of->requests_arrived, "the core got message %d of %s#%d, and not %d",
          (int)sent->number, WHO(of->owner), (int)of->requests_arrived);
    of->requests_arrived++;
    return;
  }
  const rankwire_v1_Hello *hello = rankwire_v1_FromWorker_hello(message);
  uint64_t count = hello != NULL ? rankwire_v1_Hello_received(hello)
                                 : rankwire_v1_Beat_received(rankwire_v1_FromWorker_beat(message));
  CHECK(sim, count == sent->number, "%s#%d confirmed %d messages when it had %d", WHO(of->owner),
        (int)count, (int)sent->number);
  on->next_number = hello != NULL ? count : on->next_number;
}

void sessions_core_sends(simulation *sim, reply *sent) {
  session *of = sent->stream->session;
  sent->number = sent->stream->next_number++;
  const reply *first = of->latest_reply;
  if (first == NULL || sent->number > first->number) {
    sent->earlier = first;
    of->latest_reply = sent;
    return;
  }
  while (first->number > sent->number) {
    first = first->earlier;
  }
  CHECK(sim, upb_StringView_IsEqual(sent->bytes, first->bytes),
        "message %d to %s#%d was another when it was sent again", (int)sent->number,
        WHO(of->owner));
  sim->reached->response_resent += rankwire_v1_ToWorker_has_response(sent->message);
}

void sessions_worker_gets(simulation *sim, const reply *arrived) {
  stream *on = arrived->stream;
  session *of = on->session;
  worker *self = of->owner;
  const rankwire_v1_Failure *refusal = rankwire_v1_ToWorker_refusal(arrived->message);
  if (refusal != NULL) {
    on->open_at_worker = false;
    self->rejected = rankwire_v1_Failure_code(refusal) != RW_UNAVAILABLE;
    self->deferred_by_core = !on->misses_core && self->state == RW_UNINITED;
    sim->reached->standby_answered += on->misses_core;
  } else if (rankwire_v1_ToWorker_has_welcome(arrived->message)) {
    on->open_at_worker = true;
    self->joined = true;
    sim->reached->bulk_resumed += of->bulk && of->replies_arrived + of->requests_arrived > 0;
    sim->reached->resumed_at_standby += on->endpoint != 0 && of->requests_arrived > 0;
    self->beat_running = of->bulk ? self->beat_running : sim_running_time(sim, &self->process);
  } else if (is_counted(arrived->message)) {
    CHECK(sim, arrived->number == of->replies_arrived, "%s#%d got message %d, and not %d",
          WHO(self), (int)arrived->number, (int)of->replies_arrived);
    of->replies_arrived++;
  }
  if (on->open_at_worker && !of->bulk) {
    rw_time now = sim_running_time(sim, &self->process);
    sim->reached->outlived_silence +=
        of->requests_arrived > 0 && now - self->coordinator_heard_running > 2 * HEARTBEAT_TIMEOUT;
    self->coordinator_host_answered = false;
    self->coordinator_heard_running = now;
    self->coordinator_heard_charged = sim_charged_time(sim, &self->process);
  }
}

void sessions_review(simulation *sim, const session *of) {
  const worker *self = of->owner;
  CHECK(sim, of->replies_taken == of->replies_arrived, "%s#%d handed on %d messages of %d",
        WHO(self), (int)of->replies_taken, (int)of->replies_arrived);
  if (self->process.ended) {
    return;
  }
  CHECK(sim, !self->rejected, "%s#%d was refused for good, and goes on", WHO(self));
  if (of->bulk || !self->joined) {
    return;
  }
  rw_time now = sim_running_time(sim, &self->process);
  rw_time silence = now - self->coordinator_heard_running;
  bool connected = of->stream != NULL && of->stream->open_at_worker && !of->stream->cancelled;
  /* Without etcd it must have given up by now, and with etcd tried another stream. */
  rw_time allowed = HEARTBEAT_TIMEOUT + (3 * TICK);
  if (!sim->config.durable) {
    allowed += sim->outage_timeout + (2 * INTERVAL) + (self->process.suspensions * JOIN_TIMEOUT);
  }
  CHECK(sim,
        (silence <= allowed || (sim->config.durable && !connected)) &&
            (sim->given_up_by == 0 || sim->now <= sim->given_up_by),
        "%s#%d still waits for a coordinator that has been silent for %.3f s", WHO(self),
        rw_seconds(silence));
  CHECK(sim, !connected || now - self->beat_running <= (HEARTBEAT_TIMEOUT / 4) + (2 * TICK),
        "%s#%d has sent no heartbeat for %.3f s", WHO(self), rw_seconds(now - self->beat_running));
}

void sessions_review_end(simulation *sim, const session *of, const rw_error *reason) {
  const worker *self = of->owner;
  rw_time now = sim_charged_time(sim, &self->process);
  bool justified = false;
  if (of->protocol.state == RW_PROTOCOL_COORDINATOR_GONE) {
    /* A message is dated by the tick before it, which a suspension can leave two ticks behind. */
    bool silent = now - self->coordinator_heard_charged + (2 * TICK) >
                  (self->coordinator_host_answered ? HEARTBEAT_TIMEOUT : sim->outage_timeout);
    justified = !of->bulk && self->joined && !sim->config.durable &&
                (silent || self->coordinator_proven_dead) &&
                (!sim->single_fault || sim->given_up_by != 0);
    ++*(silent ? &sim->reached->gone_by_silence : &sim->reached->gone_by_probe);
  } else if (of->protocol.state == RW_PROTOCOL_FAILED) {
    /* Or a port that answers has hung up on it for the connect timeout, and has done so again. */
    justified =
        self->rejected || (!self->joined && of->stream == NULL &&
                           now - CONNECT_TIMEOUT + (2 * TICK) > self->port_answered_charged);
  }
  CHECK(sim, justified, "%s#%d gave up without reason: %s", WHO(self), reason->message);
}
