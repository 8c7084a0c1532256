/* A worker's two sessions. They are written apart from rw_session, so that a fault in the core's
 * counting cannot cancel out against the same fault here. */
#include "tests/coordinator/simulation/simulation.h"

static const rw_time beat_interval = HEARTBEAT_TIMEOUT / 5;

static packet *encode(simulation *sim, const rankwire_v1_FromWorker *message) {
  packet *encoded = SIM_NEW(sim, packet);
  encoded->bytes.data = rankwire_v1_FromWorker_serialize(message, sim->arena, &encoded->bytes.size);
  return encoded;
}

packet *session_hello(simulation *sim, const session *of) {
  const worker *self = of->owner;
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(sim->arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, sim->arena);
  rankwire_v1_Worker *row = rankwire_v1_Hello_mutable_worker(hello, sim->arena);
  rankwire_v1_Worker_set_name(row, rw_view(self->name));
  rankwire_v1_Worker_set_rank(row, self->launch_rank);
  rankwire_v1_Worker_set_ip(row, rw_view("192.0.2.1"));
  rankwire_v1_Worker_set_port(row, 9000 + self->incarnation);
  rankwire_v1_Worker_set_incarnation(row, self->incarnation);
  rankwire_v1_Hello_set_world_size(hello, RW_MAX(sim->config.world_size, self->launch_rank + 1));
  rankwire_v1_Hello_set_instance(hello, self->instance);
  rankwire_v1_Hello_set_received(hello, of->received);
  rankwire_v1_Hello_set_heartbeat_timeout(hello, rw_seconds(HEARTBEAT_TIMEOUT));
  rankwire_v1_Hello_set_bulk(hello, of->bulk);
  rankwire_v1_Hello_set_join_running(hello, self->join_running);
  return encode(sim, message);
}

static void dial(simulation *sim, void *subject) {
  session *of = subject;
  if (of->stream == NULL) {
    of->stream = network_dial(sim, of, session_hello(sim, of));
    of->heard_at = sim->now;
  }
}

static void want(simulation *sim, session *of) {
  if (!of->wanted) {
    of->wanted = true;
    dial(sim, of);
  }
}

void session_closed(simulation *sim, void *subject) {
  const stream *on = subject;
  session *of = on->session;
  if (of->stream == on) {
    of->stream = NULL;
    of->welcomed = false;
    sim_after(sim, sim_below(sim, beat_interval / 2), &of->owner->process, dial, of);
  }
}

static void send_beat(simulation *sim, session *of) {
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(sim->arena);
  rankwire_v1_Beat_set_received(rankwire_v1_FromWorker_mutable_beat(message, sim->arena),
                                of->received);
  network_send_up(sim, of->stream, encode(sim, message));
}

static void tick(simulation *sim, void *subject) {
  session *control = subject;
  if (control->stream != NULL && sim->now - control->heard_at > HEARTBEAT_TIMEOUT / 2) {
    network_cancel(sim, control->stream);
    session_closed(sim, control->stream);
  } else if (control->welcomed) {
    send_beat(sim, control);
  }
  sim_after(sim, beat_interval, &control->owner->process, tick, control);
}

void session_start(simulation *sim, worker *self) {
  want(sim, &self->control);
  tick(sim, &self->control);
}

static void fill_store(simulation *sim, const request *wait, rankwire_v1_StoreRequest *store) {
  static const int32_t operations[] = {[ADD] = rankwire_v1_StoreRequest_ADD,
                                       [PUSH] = rankwire_v1_StoreRequest_QUEUE_PUSH,
                                       [POP] = rankwire_v1_StoreRequest_QUEUE_POP,
                                       [TRY_POP] = rankwire_v1_StoreRequest_QUEUE_TRY_POP};
  rankwire_v1_StoreRequest_set_operation(store, operations[wait->kind]);
  rankwire_v1_StoreRequest_add_keys(store, rw_view("key"), sim->arena);
  rankwire_v1_StoreRequest_set_amount(store, wait->amount);
  if (wait->kind == PUSH) {
    rankwire_v1_StoreRequest_add_values(store, wait->value, sim->arena);
  }
}

static void fill(simulation *sim, const request *wait, rankwire_v1_Request *message) {
  rankwire_v1_Request_set_id(message, wait->id);
  if (wait->kind == ARRIVAL) {
    rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(message, sim->arena);
    rankwire_v1_Arrival_set_round(arrival, wait->round);
    rankwire_v1_Arrival_set_had_calls(arrival, wait->had_calls);
    rankwire_v1_Arrival_set_generation(arrival, wait->generation);
    rankwire_v1_Arrival_set_name(arrival, rw_view(wait->name));
    rankwire_v1_Arrival_set_root(arrival, wait->root);
    rankwire_v1_Arrival_set_value(arrival, wait->value);
  } else if (wait->kind == REGROUP) {
    rankwire_v1_Regroup *regroup = rankwire_v1_Request_mutable_regroup(message, sim->arena);
    rankwire_v1_Regroup_set_min_workers(regroup, wait->amount);
    rankwire_v1_Regroup_set_generation(regroup, wait->generation);
  } else if (wait->kind == COLLECTIVE_ABORT) {
    rankwire_v1_CollectiveAbort *aborted =
        rankwire_v1_Request_mutable_collective_abort(message, sim->arena);
    rankwire_v1_CollectiveAbort_set_generation(aborted, wait->generation);
    rankwire_v1_CollectiveAbort_set_name(aborted, rw_view(wait->name));
    rankwire_v1_Failure_set_code(rankwire_v1_CollectiveAbort_mutable_failure(aborted, sim->arena),
                                 RW_UNKNOWN);
  } else if (wait->kind == LEAVE) {
    rankwire_v1_Request_mutable_leave(message, sim->arena);
  } else {
    fill_store(sim, wait, rankwire_v1_Request_mutable_store(message, sim->arena));
  }
}

static void transmit(simulation *sim, const session *of, packet *kept) {
  sim->reached->request_resent += kept->sent;
  kept->sent = true;
  network_send_up(sim, of->stream, kept);
}

void session_send(simulation *sim, request *wait, bool withdraw) {
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(sim->arena);
  rankwire_v1_Request *body = rankwire_v1_FromWorker_mutable_request(message, sim->arena);
  if (withdraw) {
    rankwire_v1_Request_set_withdraw(body, wait->id);
  } else {
    fill(sim, wait, body);
  }
  packet *kept = encode(sim, message);
  kept->request = wait;
  kept->withdraws = withdraw;
  session *of = wait->value.size > BULK_THRESHOLD ? &wait->from->bulk : &wait->from->control;
  sim->reached->bulk_request += of->bulk;
  *of->end = kept;
  of->end = &kept->next;
  want(sim, of);
  if (of->welcomed) {
    transmit(sim, of, kept);
  }
}

static void confirm(simulation *sim, session *of, uint64_t count) {
  for (; of->confirmed < count && of->unconfirmed != NULL; of->confirmed++) {
    of->unconfirmed = of->unconfirmed->next;
  }
  if (of->unconfirmed == NULL) {
    of->end = &of->unconfirmed;
  }
  CHECK(sim, of->confirmed == count, "%s#%d was told that %d messages arrived, which cannot be",
        WHO(of->owner), (int)count);
}

static void take_welcome(simulation *sim, session *of, const rankwire_v1_Welcome *welcome) {
  confirm(sim, of, rankwire_v1_Welcome_received(welcome));
  of->owner->instance = rankwire_v1_Welcome_instance(welcome);
  of->welcomed = true;
  sim->reached->bulk_resumed += of->bulk && of->received + of->confirmed > 0;
  for (packet *kept = of->unconfirmed; kept != NULL; kept = kept->next) {
    transmit(sim, of, kept);
  }
}

static void take_counted(simulation *sim, session *of, const rankwire_v1_ToWorker *message) {
  CHECK(sim, of->welcomed, "%s#%d got a message before its Welcome", WHO(of->owner));
  of->received++;
  if (of->bulk && sim_chance(sim, 50)) {
    send_beat(sim, of);
  }
  if (rankwire_v1_ToWorker_has_open_bulk(message)) {
    want(sim, &of->owner->bulk);
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    worker_take_table(sim, of->owner, rankwire_v1_ToWorker_table(message));
  } else if (rankwire_v1_ToWorker_has_response(message)) {
    worker_take_response(sim, of->owner, rankwire_v1_ToWorker_response(message));
  }
}

void session_receive(simulation *sim, void *subject) {
  const reply *arrived = subject;
  const rankwire_v1_ToWorker *message = arrived->message;
  session *of = arrived->stream->session;
  if (of->stream != arrived->stream) {
    return;
  }
  of->heard_at = sim->now;
  if (rankwire_v1_ToWorker_has_welcome(message)) {
    take_welcome(sim, of, rankwire_v1_ToWorker_welcome(message));
  } else if (rankwire_v1_ToWorker_has_beat(message)) {
    confirm(sim, of, rankwire_v1_Beat_received(rankwire_v1_ToWorker_beat(message)));
  } else if (!rankwire_v1_ToWorker_has_refusal(message)) {
    take_counted(sim, of, message);
  } else if (rankwire_v1_Failure_code(rankwire_v1_ToWorker_refusal(message)) != RW_UNAVAILABLE ||
             (sim_is_calm(sim) && of->owner->state == RW_UNINITED)) {
    worker_end(sim, of->owner, "is refused, and exits");
  }
}
