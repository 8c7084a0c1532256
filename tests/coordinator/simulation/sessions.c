/* Drives the real state machines of a worker's control and bulk streams on the simulated network,
 * as coordinator/client/control_session.c does on gRPC. */
#include <string.h>

#include "common/base/text.h"
#include "common/membership/features.h"
#include "common/membership/proto_conversions.h"
#include "tests/coordinator/simulation/simulation.h"

/* A probe or a TLS check that is under way. */
typedef struct check {
  session *of;
  uint16_t endpoint;
  uint64_t token;
  const char *details;
} check;

static session *session_of(rw_protocol *protocol) {
  return RW_CONTAINER(protocol, session, protocol);
}

static packet *encode(simulation *sim, const rankwire_v1_FromWorker *message) {
  packet *encoded = SIM_NEW(sim, packet);
  encoded->bytes.data = rankwire_v1_FromWorker_serialize(message, sim->arena, &encoded->bytes.size);
  return encoded;
}

static rw_hello describe(const simulation *sim, const session *of) {
  const worker *self = of->owner;
  rw_hello hello = {.coordinator = {.ip = "192.0.2.2"},
                    .worker = {.info = {.rank = self->launch_rank,
                                        .ip = "192.0.2.1",
                                        .port = (uint16_t)(9000 + self->incarnation)},
                               .incarnation = self->incarnation},
                    .world_size = RW_MAX(sim->config.world_size, self->launch_rank + 1),
                    .instance = self->instance,
                    .join_running = self->join_running};
  rw_text_copy(hello.worker.info.name, sizeof hello.worker.info.name, self->name);
  rw_text_copy(hello.worker.group, sizeof hello.worker.group, group_names[self->group]);
  return hello;
}

packet *session_forge_hello(simulation *sim, const session *of) {
  rw_hello self = describe(sim, of);
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(sim->arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, sim->arena);
  rw_worker_to_wire(&self.worker, rankwire_v1_Hello_mutable_worker(hello, sim->arena), sim->arena);
  rankwire_v1_Hello_set_world_size(hello, self.world_size);
  rankwire_v1_Hello_set_instance(hello, self.instance);
  rankwire_v1_Hello_set_received(hello, of->replies_arrived);
  rankwire_v1_Hello_set_heartbeat_timeout(hello, rw_seconds(HEARTBEAT_TIMEOUT));
  rankwire_v1_Hello_set_outage_timeout(hello, rw_seconds(sim->settings.outage_timeout));
  rankwire_v1_Hello_set_join_timeout(hello, rw_seconds(JOIN_TIMEOUT));
  rankwire_v1_Hello_set_bulk(hello, of->bulk);
  rankwire_v1_Hello_set_join_running(hello, self.join_running);
  rankwire_v1_Hello_set_features(hello, RW_FEATURES);
  packet *forged = encode(sim, message);
  forged->number = of->replies_arrived;
  return forged;
}

static void dial(rw_protocol *protocol) {
  session *of = session_of(protocol);
  CHECK(of->sim, of->stream == NULL, "%s#%d dials with a stream open", WHO(of->owner));
  of->stream = network_dial(of->sim, of, protocol->hello.coordinator.port);
}

static void send_message(rw_protocol *protocol, rw_buffer *message) {
  session *of = session_of(protocol);
  simulation *sim = of->sim;
  rw_bytes bytes = rw_buffer_segment(message, 0);
  packet *sent = of->latest;
  while (sent != NULL && sent->bytes.data != bytes.data) {
    sent = sent->earlier;
  }
  if (sent == NULL) {
    sent = SIM_NEW(sim, packet);
    sent->bytes =
        (upb_StringView){memcpy(sim_allocate(sim, bytes.size), bytes.data, bytes.size), bytes.size};
    sent->number = of->replies_arrived;
    if (!of->bulk) {
      of->owner->beat_running = sim_running_time(sim, &of->owner->process);
    }
  }
  sim->reached->request_resent += sent->sent;
  sent->sent = true;
  if (of->stream == NULL) {
    sim_fail(sim, "%s#%d sends without a stream", WHO(of->owner));
  } else if (!of->stream->cancelled) {
    network_send_up(sim, of->stream, sent);
  }
}

static void finish_cancel(simulation *sim, void *subject) {
  session_closed(sim, subject, RW_CANCELLED, "CANCELLED");
}

static void cancel(rw_protocol *protocol) {
  session *of = session_of(protocol);
  simulation *sim = of->sim;
  if (of->stream != NULL && !of->stream->cancelled) {
    sim->reached->silent_stream_cancelled +=
        !of->bulk && of->stream->open_at_worker && of->stream->broken;
    of->stream->cancelled = true;
    network_cancel(sim, of->stream);
    sim_after(sim, sim_below(sim, 5 * RW_MILLISECOND), &of->owner->process, finish_cancel,
              of->stream);
  }
}

static void tick(simulation *sim, void *subject) {
  session *of = subject;
  if (sim->now >= of->tick_at) { /* or else the timer has been moved */
    of->tick_at = RW_NEVER;
    rw_protocol_tick(&of->protocol, sim->now);
    sessions_review(sim, of);
  }
}

static void set_timer(rw_protocol *protocol, rw_time delay) {
  session *of = session_of(protocol);
  of->tick_at = of->sim->now + delay;
  sim_after(of->sim, delay, &of->owner->process, tick, of);
}

static void finish_probe(simulation *sim, void *subject) {
  const check *probe = subject;
  worker *self = probe->of->owner;
  rw_probe_result result = network_probe_coordinator(sim, self, probe->endpoint);
  if (result == RW_PROBE_ANSWERED) {
    self->coordinator_host_answered = true;
    self->port_answered_charged =
        RW_MIN(self->port_answered_charged, sim_charged_time(sim, &self->process));
  } else if (result == RW_PROBE_REFUSED && self->joined) {
    sim->reached->outlived_refusing_port += sim->config.durable;
    self->coordinator_proven_dead = !sim->config.durable;
  }
  rw_protocol_probed(&probe->of->protocol, probe->token, result);
  sessions_review(sim, probe->of);
}

static void probe(rw_protocol *protocol, const rw_address *address, bool suspect, uint64_t token) {
  session *of = session_of(protocol);
  check *started = SIM_NEW(of->sim, check);
  *started = (check){of, address->port, .token = token};
  sim_after(of->sim, network_probe_time(of->sim, of->owner, suspect), &of->owner->process,
            finish_probe, started);
}

static void finish_tls_check(simulation *sim, void *subject) {
  const check *done = subject;
  sim->reached->tls_checked++;
  rw_protocol_tls_checked(&done->of->protocol, done->details, NULL);
}

static void check_tls(rw_protocol *protocol, const char *details) {
  session *of = session_of(protocol);
  check *started = SIM_NEW(of->sim, check);
  *started = (check){of, .details = details};
  sim_after(of->sim, sim_below(of->sim, RW_SECOND / 4), &of->owner->process, finish_tls_check,
            started);
}

static rw_address next_endpoint(rw_protocol *protocol) {
  rw_address next = protocol->hello.coordinator;
  next.port = (uint16_t)((next.port + 1) % protocol->endpoints);
  return next;
}

RW_PRINTF(2) static void log_nothing(rw_log_level level, const char *format, ...) {
  (void)level;
  (void)format;
}

/* A process that runs reads what arrives at once. */
static bool has_unread(rw_protocol *protocol) {
  (void)protocol;
  return false;
}

static void on_attempted(rw_protocol *protocol, rw_status code) {
  (void)code;
  session *of = session_of(protocol);
  simulation *sim = of->sim;
  worker *self = of->owner;
  if (of->bulk) {
    return;
  }
  if (protocol->state == RW_PROTOCOL_READY) {
    self->instance = protocol->hello.instance;
    rw_protocol_redirect(&self->bulk.protocol, &protocol->hello.coordinator);
  } else if (sim_is_calm(sim) && !self->joined &&
             (sim->coordinator.ended || self->deferred_by_core)) {
    worker_end(sim, self, "cannot join, and exits");
  }
}

static void on_received(rw_protocol *protocol, const rankwire_v1_ToWorker *message,
                        upb_Arena **arena) {
  (void)arena;
  session *of = session_of(protocol);
  of->replies_taken++;
  if (rankwire_v1_ToWorker_has_open_bulk(message)) {
    session_start(of->sim, &of->owner->bulk);
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    worker_take_table(of->sim, of->owner, rankwire_v1_ToWorker_table(message));
  } else if (rankwire_v1_ToWorker_has_response(message)) {
    worker_take_response(of->sim, of->owner, rankwire_v1_ToWorker_response(message));
  }
}

static void on_ended(rw_protocol *protocol, const rw_error *reason) {
  session *of = session_of(protocol);
  sessions_review_end(of->sim, of, reason);
  worker_end(of->sim, of->owner, "has no coordinator, and exits");
}

void session_start(simulation *sim, session *of) {
  static const rw_protocol_events events = {on_attempted, NULL, on_received, on_ended, NULL};
  static rw_protocol_actions actions = {dial,          send_message, cancel,
                                        set_timer,     probe,        check_tls,
                                        next_endpoint, NULL,         .has_unread = has_unread};
  actions.log = sim->tracing ? rw_log : log_nothing;
  if (of->protocol.state == RW_PROTOCOL_IDLE) {
    of->sim = sim;
    of->protocol = (rw_protocol){&actions,
                                 &events,
                                 &sim->settings,
                                 "",
                                 of->bulk ? of->owner->control.protocol.hello : describe(sim, of),
                                 .endpoints = of->bulk ? 0 : sim->endpoints};
    of->protocol.hello.bulk = of->bulk;
    rw_protocol_start(&of->protocol, sim->now);
  }
}

void session_receive(simulation *sim, const reply *arrived) {
  session *of = arrived->stream->session;
  if (of->stream == arrived->stream) {
    sessions_worker_gets(sim, arrived);
    rw_protocol_receive(&of->protocol, arrived->message, arrived->bytes.size, NULL);
    sessions_review(sim, of);
  }
}

void session_closed(simulation *sim, const stream *on, rw_status code, const char *details) {
  session *of = on->session;
  if (of->stream == on) {
    of->stream = NULL;
    rw_protocol_closed(&of->protocol, code, details, NULL);
    sessions_review(sim, of);
  }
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

/* A version's id is that of the request that published it. */
static void fill_snapshot(const request *wait, rankwire_v1_SnapshotRequest *snapshot) {
  static const int32_t operations[] = {[PUBLISH] = rankwire_v1_SnapshotRequest_PUBLISH,
                                       [UNPUBLISH] = rankwire_v1_SnapshotRequest_UNPUBLISH,
                                       [AWAIT] = rankwire_v1_SnapshotRequest_AWAIT,
                                       [FETCH] = rankwire_v1_SnapshotRequest_FETCH,
                                       [FINISH] = rankwire_v1_SnapshotRequest_FINISH};
  rankwire_v1_SnapshotRequest_set_operation(snapshot, operations[wait->kind]);
  rankwire_v1_SnapshotRequest_set_name(snapshot, rw_view("weights"));
  rankwire_v1_SnapshotRequest_set_id(snapshot, wait->id);
  rankwire_v1_SnapshotRequest_set_newer_than(snapshot,
                                             wait->kind == AWAIT ? (uint64_t)wait->amount : 0);
}

static void fill(simulation *sim, const request *wait, rankwire_v1_Request *message) {
  rankwire_v1_Request_set_id(message, wait->id);
  if (wait->kind == ARRIVAL) {
    rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(message, sim->arena);
    rankwire_v1_Arrival_set_round(arrival, wait->round);
    rankwire_v1_Arrival_set_had_calls(arrival, wait->had_calls);
    rankwire_v1_Arrival_set_generation(arrival, wait->generation);
    rankwire_v1_Arrival_set_name(arrival, rw_view(wait->name));
    rankwire_v1_Arrival_set_own_group(arrival, wait->own_group);
    rankwire_v1_Arrival_set_root(arrival, wait->root);
    rankwire_v1_Arrival_set_value(arrival, wait->value);
  } else if (wait->kind == REGROUP) {
    rankwire_v1_Regroup *regroup = rankwire_v1_Request_mutable_regroup(message, sim->arena);
    rankwire_v1_Regroup_set_min_workers(regroup, wait->amount);
    rankwire_v1_Regroup_set_own_group(regroup, wait->own_group);
    rankwire_v1_Regroup_set_join(regroup, wait->join);
    rankwire_v1_Regroup_set_generation(regroup, wait->generation);
  } else if (wait->kind == COLLECTIVE_ABORT) {
    rankwire_v1_CollectiveAbort *aborted =
        rankwire_v1_Request_mutable_collective_abort(message, sim->arena);
    rankwire_v1_CollectiveAbort_set_generation(aborted, wait->generation);
    rankwire_v1_CollectiveAbort_set_own_group(aborted, wait->own_group);
    rankwire_v1_CollectiveAbort_set_name(aborted, rw_view(wait->name));
    rankwire_v1_Failure_set_code(rankwire_v1_CollectiveAbort_mutable_failure(aborted, sim->arena),
                                 RW_UNKNOWN);
  } else if (wait->kind == LEAVE) {
    rankwire_v1_Request_mutable_leave(message, sim->arena);
  } else if (wait->kind >= PUBLISH) {
    fill_snapshot(wait, rankwire_v1_Request_mutable_snapshot(message, sim->arena));
  } else {
    fill_store(sim, wait, rankwire_v1_Request_mutable_store(message, sim->arena));
  }
}

/* They lie in the run's arena. */
static void keep_bytes(void *unused) { (void)unused; }

void session_send(simulation *sim, request *wait, bool withdraw) {
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(sim->arena);
  rankwire_v1_Request *body = rankwire_v1_FromWorker_mutable_request(message, sim->arena);
  if (withdraw) {
    rankwire_v1_Request_set_withdraw(body, wait->id);
  } else {
    fill(sim, wait, body);
  }
  session *of = wait->value.size > BULK_THRESHOLD ? &wait->from->bulk : &wait->from->control;
  sim->reached->bulk_request += of->bulk;
  packet *sent = encode(sim, message);
  *sent = (packet){of->latest, sent->bytes, wait, of->requests++, .withdraws = withdraw};
  of->latest = sent;
  session_start(sim, of);
  rw_buffer *bytes =
      rw_buffer_wrap(&(rw_bytes){sent->bytes.data, sent->bytes.size}, 1, keep_bytes, NULL);
  rw_protocol_send(&of->protocol, bytes);
  rw_buffer_unref(bytes);
}
