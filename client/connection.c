/* One stream to a worker: requests out, replies and credit in. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "client/state.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/base/random.h"
#include "common/grpc/methods.h"
#include "common/membership/features.h"
#include "common/transport/shm/shm_transport.h"
#include "common/transport/stream/session_transport.h"
#include "common/transport/stream/stream_transport.h"
#include "proto/peer.upb.h"

/* No server gives this much, and sums of it cannot overflow. */
static const int64_t max_credit = INT64_MAX / 4;

enum { MIN_BATCH = 16 };

/* A session loses nothing by a new stream, so it does not wait for TCP's retransmissions. */
static const rw_time session_user_timeout = 3 * RW_SECOND;

static rw_connection *of_link(rw_link *link) { return RW_CONTAINER(link, rw_connection, link); }

static rw_future *find_sent(const rw_connection *connection, uint64_t id) {
  rw_id_entry *found = rw_id_table_find(&connection->peer->client->futures, id);
  rw_future *future = found == NULL ? NULL : RW_CONTAINER(found, rw_future, entry);
  return future != NULL && future->connection == connection ? future : NULL;
}

static void send_request(rw_connection *connection, rw_future *future, rw_time now) {
  RW_ASSERT(connection->credit[future->queue] > 0 && future->connection == NULL);
  rw_envelope envelope = {.kind = RW_FRAME_REQUEST,
                          .id = future->entry.id,
                          .code = (rw_status)rw_queue_depth(future->queue),
                          .function = future->function,
                          .generation = future->generation,
                          .serial_key = future->serial.entry.id};
  if (future->kind == RW_SERIAL) {
    connection->peer->serial_connection = connection;
  }
  if (future->label != future->function && (connection->features & RW_FEATURE_METADATA)) {
    envelope.label = (rw_bytes){future->label, strlen(future->label)};
  }
  if (future->deadline != RW_NEVER) {
    envelope.timeout_us = (uint64_t)(RW_MAX(future->deadline - now, 0) / RW_MICROSECOND) + 1;
  }
  rw_writer_message(&connection->link.writer, &envelope, future->request);
  connection->credit[future->queue] -= future->cost;
  rw_future_move(future, &connection->sent);
  future->connection = connection;
  connection->peer->answer_due = true;
  if (rw_queue_lane(future->queue) == RW_LANE_LARGE && connection->link.transport->bulk != NULL) {
    future->stop_polling = true;
  }
}

/* The older of two calls, either of which may be NULL. */
static rw_future *older(rw_future *one, rw_future *other) {
  return one == NULL || (other != NULL && other->entry.id < one->entry.id) ? other : one;
}

/* The oldest unsent call of that kind in `lane` for which the connection has credit; or NULL. The
 * server takes the order of serial calls from that of their frames, so they use one connection. */
static rw_future *oldest_with_credit(const rw_connection *connection, rw_call_kind kind,
                                     rw_lane lane) {
  const rw_peer *peer = connection->peer;
  if (!connection->ready || (kind == RW_SERIAL && peer->serial_connection != NULL &&
                             peer->serial_connection != connection)) {
    return NULL;
  }
  rw_future *oldest = NULL;
  for (unsigned queue = lane; queue < peer->queues_used; queue += RW_LANES) {
    if (connection->credit[queue] > 0) {
      oldest = older(oldest, TAILQ_FIRST(&peer->unsent[kind][queue]));
    }
  }
  return oldest;
}

bool rw_connection_can_send(const rw_connection *connection, rw_call_kind kind) {
  return oldest_with_credit(connection, kind, RW_LANE_SMALL) != NULL ||
         oldest_with_credit(connection, kind, RW_LANE_LARGE) != NULL;
}

static rw_future *next_to_send(const rw_connection *connection, rw_lane lane) {
  rw_future *serial = oldest_with_credit(connection, RW_SERIAL, lane);
  bool in_order = serial != NULL && rw_writer_keeps_order(&connection->link.writer, lane);
  return older(oldest_with_credit(connection, RW_UNORDERED, lane), in_order ? serial : NULL);
}

static void fill(rw_link *link) {
  rw_connection *connection = of_link(link);
  rw_time now = rw_now();
  for (rw_lane lane = RW_LANE_SMALL; lane < RW_LANES && !connection->detached; lane++) {
    /* With many calls in flight a write takes half of them at most, so that the server works on one
     * half while we work on the other. */
    size_t most = RW_MAX((connection->peer->calls + 1) / 2, (size_t)MIN_BATCH);
    for (; most > 0 && rw_writer_has_room(&link->writer, lane); most--) {
      rw_future *next = next_to_send(connection, lane);
      if (next == NULL) {
        break;
      }
      send_request(connection, next, now);
    }
  }
}

void rw_connection_withdraw(rw_connection *connection, const rw_future *future) {
  RW_ASSERT(future->connection == connection);
  if (rw_queue_lane(future->queue) == RW_LANE_LARGE &&
      rw_writer_abandon(&connection->link.writer, future->entry.id)) {
    connection->credit[future->queue] += future->cost;
  } else {
    rw_writer_signal(&connection->link.writer, RW_FRAME_CANCEL, 0, future->entry.id);
    connection->has_cancelled = true;
  }
}

static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments RW_UNUSED, bool *wanted, rw_error *error) {
  if (envelope->kind != RW_FRAME_REPLY) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: a server sends no request");
  }
  rw_connection *connection = of_link(context);
  uint64_t limit = connection->peer->client->runtime->settings.max_payload;
  bool too_large = size > (envelope->code == RW_OK ? limit : RW_MAX_SMALL_PAYLOAD);
  if (!too_large && rw_lane_of(size) == RW_LANE_SMALL) {
    return RW_OK; /* cheaper to receive than to look up twice */
  }
  rw_lock(connection->link.lock);
  rw_future *future = find_sent(connection, envelope->id);
  *wanted = future != NULL && !too_large;
  if (*wanted && connection->link.reader.in_bulk) {
    future->stop_polling = true;
  }
  if (future != NULL && too_large) {
    char cause[160];
    (void)snprintf(cause, sizeof cause,
                   "the reply has %" PRIu64 " bytes, past the caller's limit of %" PRIu64
                   ": raise its max_payload",
                   size, limit);
    rw_connection_withdraw(connection, future);
    rw_future_fail(future, RW_RESOURCE_EXHAUSTED, cause);
  }
  rw_unlock(connection->link.lock);
  return RW_OK;
}

static void deliver(rw_connection *connection, rw_future *future, rw_status code,
                    rw_buffer *payload) {
  if (rw_queue_lane(future->queue) == RW_LANE_LARGE) {
    /* A refusal can come while the request is still on its way. */
    rw_writer_abandon(&connection->link.writer, future->entry.id);
  }
  if (payload == NULL) {
    rw_connection_withdraw(connection, future);
    rw_future_fail(future, RW_RESOURCE_EXHAUSTED, "the caller has no memory for the reply");
  } else if (code == RW_OK) {
    rw_future_complete(future, rw_buffer_ref(payload), NULL);
  } else {
    rw_bytes text = rw_buffer_segment(payload, 0);
    char cause[RW_ERROR_SIZE];
    rw_view_to_string(cause, sizeof cause, (upb_StringView){text.data, text.size});
    rw_future_fail(future, code, cause);
  }
}

static void on_arrived(void *context, uint64_t id, rw_status code, rw_buffer *payload) {
  rw_connection *connection = of_link(context);
  rw_lock(connection->link.lock);
  rw_future *future = find_sent(connection, id);
  if (future != NULL) {
    deliver(connection, future, code, payload);
  }
  rw_unlock(connection->link.lock);
  rw_buffer_unref(payload);
}

/* A lane's first credit is for its queue at every depth. */
static void add_credit(rw_connection *connection, unsigned queue, int64_t amount) {
  bool first = !connection->granted[rw_queue_lane(queue)];
  connection->granted[rw_queue_lane(queue)] = true;
  do {
    connection->credit[queue] = RW_MIN(connection->credit[queue] + amount, max_credit);
    queue += RW_LANES;
  } while (first && queue < RW_QUEUES);
  if (!connection->ready && !connection->detached && !connection->link.interrupted) {
    rw_peer_connected(connection);
  }
}

static void take_features(rw_connection *connection, uint64_t features) {
  rw_runtime *runtime = connection->peer->client->runtime;
  connection->features = features;
  if (features & RW_FEATURE_BULK) {
    rw_address server = rw_worker_address(&connection->peer->worker.info);
    rw_link_use_bulk(&connection->link, rw_runtime_bulk_options(runtime, &server));
  }
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code, uint64_t id,
                              rw_error *error) {
  if (kind == RW_FRAME_PONG || kind == RW_FRAME_ABANDON) {
    return RW_OK;
  }
  if (kind != RW_FRAME_FEATURES &&
      (kind != RW_FRAME_CREDIT || code >= RW_QUEUES || id > (uint64_t)max_credit)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: a server sends no such kind %d",
                   kind);
  }
  rw_connection *connection = of_link(context);
  rw_lock(connection->link.lock);
  if (kind == RW_FRAME_FEATURES) {
    take_features(connection, id);
  } else {
    add_credit(connection, code, (int64_t)id);
  }
  rw_unlock(connection->link.lock);
  return RW_OK;
}

static void on_heard(rw_link *link) {
  if (!of_link(link)->detached) {
    rw_peer_heard(of_link(link)->peer);
  }
}

static void on_interrupted(rw_link *link, rw_status code, const char *details) {
  if (!of_link(link)->detached) {
    rw_peer_interrupted(of_link(link), code, details);
  }
}

static void on_resumed(rw_link *link) {
  if (!of_link(link)->detached) {
    rw_peer_connected(of_link(link));
    rw_peer_heard(of_link(link)->peer);
  }
}

static void on_closed(rw_link *link, rw_status code, const char *details) {
  rw_connection *connection = of_link(link);
  rw_client *client = connection->peer->client;
  connection->peer->cannot_share |= rw_shm_transport_failed(link->transport);
  if (!connection->detached) {
    rw_peer_disconnected(connection, code, details);
  }
  client->open_connections--;
  pthread_cond_broadcast(&client->changed);
}

static void destroy(rw_link *link) { free(of_link(link)); }

/* `offer` may be NULL. */
static rw_buffer *encode_hello(const rw_connection *connection, const rw_shm_offer *offer) {
  const rw_peer *peer = connection->peer;
  const rw_runtime *runtime = peer->client->runtime;
  rw_worker_self self = rw_worker_table_self(runtime->workers);
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_PeerHello *hello = rankwire_v1_PeerHello_new(arena);
  rankwire_v1_PeerHello_set_job(hello, rw_view(rw_credentials_self(runtime->credentials)->job));
  rankwire_v1_PeerHello_set_instance(hello, self.instance);
  rankwire_v1_PeerHello_set_from_name(hello, rw_view(self.name));
  rankwire_v1_PeerHello_set_from_incarnation(hello, self.incarnation);
  rankwire_v1_PeerHello_set_to_name(hello, rw_view(peer->worker.info.name));
  rankwire_v1_PeerHello_set_to_incarnation(hello, peer->worker.incarnation);
  rankwire_v1_PeerHello_set_version(hello, rw_view(RW_VERSION));
  rankwire_v1_PeerHello_set_features(hello, RW_FEATURES);
  rankwire_v1_PeerHello_set_session(hello, connection->session_id);
  rankwire_v1_PeerHello_set_ended_session(hello, peer->ended_session);
  rankwire_v1_PeerHello_set_joined(hello, self.joined);
  rankwire_v1_PeerHello_set_resume(hello, connection->link.interrupted);
  if (offer != NULL) {
    rw_region_to_wire(&offer->segment, rankwire_v1_PeerHello_mutable_segment(hello, arena));
    rw_region_to_wire(&offer->doorbell, rankwire_v1_PeerHello_mutable_doorbell(hello, arena));
  }
  return rw_message_encode(hello, &rankwire__v1__PeerHello_msg_init, arena);
}

static bool may_share(const rw_peer *peer, const rw_address *address) {
  const rw_runtime *runtime = peer->client->runtime;
  rw_address source;
  return !runtime->settings.grpc_only && !peer->cannot_share &&
         rw_credentials_self(runtime->credentials)->role == RW_ROLE_WORKER &&
         (rw_address_is_loopback(address) ||
          (rw_address_route(address, &source) && strcmp(source.ip, address->ip) == 0));
}

static rw_transport *dial_stream(const rw_connection *connection, const rw_shm_offer *offer) {
  rw_address address = rw_worker_address(&connection->peer->worker.info);
  rw_buffer *hello = encode_hello(connection, offer);
  rw_dial dial = {.address = &address,
                  .expected = RW_EXPECT_WORKER,
                  .method = RW_PATH_EXCHANGE,
                  .header_key = RW_KEY_HELLO,
                  .header = rw_buffer_segment(hello, 0),
                  .user_timeout = connection->session_id == 0 ? 0 : session_user_timeout};
  rw_stream *stream = rw_stream_dial(connection->peer->client->runtime, &dial);
  rw_buffer_unref(hello);
  return rw_stream_transport_create(stream);
}

void rw_connection_resume(rw_connection *connection) {
  RW_ASSERT(connection->link.interrupted);
  if (rw_session_transport_prepare(connection->session)) {
    rw_session_transport_resume(connection->session, dial_stream(connection, NULL));
  }
}

void rw_connection_cancel_stream(const rw_connection *connection) {
  (void)rw_session_transport_prepare(connection->session);
}

rw_connection *rw_connection_dial(rw_peer *peer) {
  static const rw_link_events events = {.frames = {on_announced, on_arrived, on_signalled},
                                        .heard = on_heard,
                                        .fill = fill,
                                        .interrupted = on_interrupted,
                                        .resumed = on_resumed,
                                        .closed = on_closed,
                                        .destroy = destroy};
  rw_client *client = peer->client;
  rw_address address = rw_worker_address(&peer->worker.info);
  rw_shm_offer offer;
  rw_transport *shared = may_share(peer, &address)
                             ? rw_shm_transport_offer(client->runtime->shm_poller, &offer)
                             : NULL;
  rw_connection *connection = RW_NEW(rw_connection);
  connection->peer = peer;
  connection->session_id = client->owns_runtime ? 0 : rw_random_id();
  TAILQ_INIT(&connection->sent);
  client->open_connections++;
  rw_transport *stream = dial_stream(connection, shared == NULL ? NULL : &offer);
  if (connection->session_id != 0) {
    stream = connection->session =
        rw_session_transport_create(stream, client->runtime->timers, false);
  }
  if (shared != NULL) {
    rw_shm_transport_attach(shared, stream);
  }
  rw_link_start(&connection->link, shared != NULL ? shared : stream, &events, &client->lock,
                client->runtime->pool);
  return connection;
}
