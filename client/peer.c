/* The client's view of one worker: dialling it, retrying, and giving up when it cannot be reached.
 */
#include <stdio.h>
#include <string.h>

#include "client/state.h"
#include "common/base/load.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/grpc/stream.h"
#include "common/membership/features.h"
#include "common/transport/shm/shm_transport.h"

static const rw_time first_backoff = 25 * RW_MILLISECOND;

/* An attempt to connect can go unanswered while the next would succeed: behind a proxy, and in gRPC
 * after a reset at the end of its handshake. So one is given up after this long, and twice as long
 * each time. A worker that has never been reached may be one of many that start at once. */
static const rw_time redial_timeout = 2 * RW_SECOND;
enum { FIRST_DIAL_DOUBLINGS = 2 };

/* gRPC starts a thread for each handshake that has to wait, and hundreds of them starve the
 * heartbeats. So on an overloaded host, a client has only this many under way. */
enum { DIALS_WHEN_OVERLOADED = 2 };

static void set_dialling(rw_peer *peer, rw_connection *connection) {
  peer->client->dials += (connection != NULL) - (peer->dialling != NULL);
  peer->dialling = connection;
  if (connection != NULL) {
    peer->dialled_at = peer->client->last_dial = peer->client->detector.awake;
  }
}

static void mark_unready(rw_connection *connection) {
  rw_peer *peer = connection->peer;
  peer->ready_connections -= connection->ready;
  connection->ready = false;
  if (peer->dialling == connection) {
    set_dialling(peer, NULL);
  }
}

static void detach(rw_connection *connection) {
  RW_ASSERT(!connection->detached);
  rw_peer *peer = connection->peer;
  connection->detached = true;
  peer->ended_session = connection->session_id;
  if (peer->serial_connection == connection) {
    peer->serial_connection = NULL;
  }
  TAILQ_REMOVE(&peer->connections, connection, order);
  mark_unready(connection);
  while (!TAILQ_EMPTY(&connection->sent)) {
    rw_future_move(TAILQ_FIRST(&connection->sent), &peer->in_doubt);
  }
}

static void stop_connecting(rw_peer *peer) {
  peer->connecting = false;
  peer->failures = 0;
  peer->retry_at = 0;
}

/* A connection whose stream has broken, and whose calls wait for a new one; or NULL. */
static rw_connection *find_interrupted(const rw_peer *peer) {
  TAILQ_EACH (connection, &peer->connections, order) {
    if (connection->link.interrupted) {
      return connection;
    }
  }
  return NULL;
}

static void close_connection(rw_connection *connection) {
  detach(connection);
  rw_link_abort(&connection->link);
}

static void close_interrupted(const rw_peer *peer) {
  for (rw_connection *connection = NULL; (connection = find_interrupted(peer)) != NULL;) {
    close_connection(connection);
  }
}

static void fail_waiting(rw_peer *peer, const rw_error *error) {
  close_interrupted(peer);
  rw_future_fail_all(&peer->in_doubt, error);
  rw_future_fail_all(&peer->held, error); /* first, or they would move to the lists below */
  for (unsigned queue = 0; queue < peer->queues_used; queue++) {
    rw_future_fail_all(&peer->unsent[RW_UNORDERED][queue], error);
    rw_future_fail_all(&peer->unsent[RW_SERIAL][queue], error);
  }
  stop_connecting(peer);
}

void rw_peer_abandon(rw_peer *peer, const rw_error *error) {
  RW_ASSERT_HELD(&peer->client->lock);
  if (peer->calls > 0) {
    rw_log(RW_LOG_DEBUG, "failing the calls to %s (%zu): %s", peer->worker.info.name, peer->calls,
           error->message);
  }
  while (!TAILQ_EMPTY(&peer->connections)) {
    close_connection(TAILQ_FIRST(&peer->connections));
  }
  fail_waiting(peer, error);
  peer->answer_due = false;
  rw_detector_forget(&peer->client->detector, &peer->liveness);
}

static void abandon_as_replaced(rw_peer *peer) {
  rw_worker_row former = peer->worker;
  former.info.state = RW_LOST;
  rw_text_copy(
      former.cause, sizeof former.cause,
      former.group[0] == '\0' ? "the job has regrouped without it" : "it has been replaced");
  rw_error error;
  rw_worker_fail_gone(&former, &error);
  rw_peer_abandon(peer, &error);
  peer->reached = false;
  peer->cannot_share = false;
}

static void update_row(rw_peer *peer, const rw_worker_row *row) {
  if (peer->worker.incarnation != 0 && peer->worker.incarnation != row->incarnation) {
    abandon_as_replaced(peer);
  }
  peer->worker = *row;
}

rw_peer *rw_peer_get(rw_client *client, const rw_worker_row *row) {
  RW_ASSERT_HELD(&client->lock);
  rw_peer *peer = rw_map_get(&client->peers_by_name, RW_TEXT_KEY(row->info.name));
  if (peer != NULL) {
    update_row(peer, row);
    return peer;
  }
  peer = upb_Arena_Malloc(client->arena, sizeof *peer);
  *peer = (rw_peer){.client = client, .worker = *row};
  for (unsigned queue = 0; queue < RW_QUEUES; queue++) {
    TAILQ_INIT(&peer->unsent[RW_UNORDERED][queue]);
    TAILQ_INIT(&peer->unsent[RW_SERIAL][queue]);
  }
  TAILQ_INIT(&peer->held);
  TAILQ_INIT(&peer->in_doubt);
  TAILQ_INIT(&peer->connections);
  SLIST_INSERT_HEAD(&client->peers, peer, peers);
  rw_map_put(&client->peers_by_name, RW_TEXT_KEY(row->info.name), peer);
  return peer;
}

void rw_peer_review(rw_peer *peer) {
  RW_ASSERT_HELD(&peer->client->lock);
  rw_worker_row row;
  if (rw_worker_table_find(peer->client->runtime->workers, peer->worker.info.name, RW_NO_RANK, &row,
                           NULL) != RW_OK) {
    abandon_as_replaced(peer);
    return;
  }
  update_row(peer, &row);
  if (rw_worker_is_gone(row.info.state)) {
    rw_error error;
    rw_worker_fail_gone(&row, &error);
    /* One that left in good order still answers what it was sent. */
    (row.info.state == RW_LOST ? rw_peer_abandon : fail_waiting)(peer, &error);
  }
}

static bool has_started(const rw_peer *peer) {
  return peer->reached || peer->worker.info.state != RW_UNINITED;
}

static bool is_supervised(const rw_peer *peer) {
  return rw_worker_is_live(peer->worker.info.state) &&
         rw_worker_table_self(peer->client->runtime->workers).supervised;
}

/* Even with no call left, a session is resumed if a handler may have to learn of a cancellation. */
static bool needs_connection(const rw_peer *peer) {
  bool needed = peer->calls > 0;
  TAILQ_EACH (connection, &peer->connections, order) {
    needed = needed ||
             (connection->link.interrupted && connection->has_cancelled && is_supervised(peer));
  }
  return needed;
}

/* Whether failures to connect are taken for an outage, which the job is to outlast. Were the worker
 * gone, the coordinator would say so. */
static bool waits_out_outage(const rw_peer *peer) {
  return is_supervised(peer) &&
         (!peer->client->runtime->settings.connect_timeout_given || find_interrupted(peer) != NULL);
}

/* Fails the peer's calls. Where there is no coordinator, this is also where a worker that has
 * started and cannot be reached is declared lost. */
static void give_up(rw_peer *peer, const char *cause) {
  rw_worker_table *workers = peer->client->runtime->workers;
  rw_worker_row row = peer->worker;
  rw_address address = rw_worker_address(&row.info);
  rw_error error;
  if (has_started(peer) && !is_supervised(peer)) {
    row.info.state = RW_LOST;
    rw_text_copy(row.cause, sizeof row.cause, cause);
    rw_worker_fail_gone(&row, &error);
    if (!peer->client->owns_runtime) {
      rw_worker_table_update(workers, &row);
    }
  } else {
    rw_fail(&error, RW_UNAVAILABLE, "cannot reach %s at %s: %s; %s",
            rw_worker_describe(&row.info).text, rw_address_format(&address).text, cause,
            has_started(peer) ? "check the firewall, RANKWIRE_IFNAME and RANKWIRE_ADVERTISE"
                              : "check that it has started, or raise connect_timeout");
    rw_error_blame(&error, row.info.rank);
  }
  rw_peer_abandon(peer, &error);
}

/* Dials that take long, as to a frozen worker, do not hold the others up for good. */
static bool must_wait_to_dial(const rw_peer *peer) {
  const rw_client *client = peer->client;
  return client->dials >= DIALS_WHEN_OVERLOADED &&
         client->detector.awake - client->last_dial < redial_timeout && waits_out_outage(peer) &&
         rw_host_is_overloaded();
}

static void cancel_dial_if_overdue(rw_peer *peer) {
  const rw_client *client = peer->client;
  int doublings = RW_MIN(peer->unanswered_dials + (peer->reached ? 0 : FIRST_DIAL_DOUBLINGS), 8);
  rw_time timeout = RW_MIN(redial_timeout, (rw_time)client->runtime->job_timeout) << doublings;
  if (peer->dialling != NULL && client->detector.awake - peer->dialled_at > timeout &&
      is_supervised(peer) && !rw_host_is_overloaded()) {
    peer->unanswered_dials++;
    rw_connection_cancel_stream(peer->dialling);
  }
}

static void connect_if_due(rw_peer *peer) {
  RW_ASSERT_HELD(&peer->client->lock);
  rw_client *client = peer->client;
  int wanted = peer->shares ? 1 : client->runtime->settings.connections;
  if ((peer->ready_connections >= wanted && find_interrupted(peer) == NULL) ||
      !needs_connection(peer)) {
    return;
  }
  if (peer->ready_connections == 0 && !peer->connecting) {
    peer->connecting = true;
    peer->connecting_since = client->detector.awake;
    rw_text_copy(peer->last_failure, sizeof peer->last_failure, "it has not answered");
  }
  if (peer->dialling == NULL && client->detector.awake >= peer->retry_at) {
    if (peer->failures == 0 && must_wait_to_dial(peer)) {
      /* That is no delay of the worker's. */
      peer->connecting_since = peer->liveness.heard = client->detector.awake;
      return;
    }
    rw_log(RW_LOG_DEBUG, "dialling %s at %s port %d", peer->worker.info.name, peer->worker.info.ip,
           peer->worker.info.port);
    peer->answer_due = true;
    set_dialling(peer, find_interrupted(peer));
    if (peer->dialling != NULL) {
      rw_connection_resume(peer->dialling);
    } else {
      set_dialling(peer, rw_connection_dial(peer));
      TAILQ_INSERT_TAIL(&peer->connections, peer->dialling, order);
    }
  }
}

void rw_peer_heard(rw_peer *peer) {
  RW_ASSERT_HELD(&peer->client->lock);
  peer->answer_due = false;
  peer->pinged = false;
  peer->replaced_streams = false;
  if (peer->liveness.watched) {
    rw_detector_heard(&peer->client->detector, &peer->liveness);
  }
}

static void start_watching(rw_peer *peer) {
  rw_client *client = peer->client;
  if (!client->ticking) {
    client->ticking = true;
    client->detector.last_tick = rw_now();
    rw_timer_start(client->runtime->heartbeats, &client->ticker, rw_after(client->detector.period));
  }
  if (!peer->liveness.watched) {
    rw_detector_heard(&client->detector, &peer->liveness);
    peer->pinged = false;
  }
}

void rw_peer_pump_and_unlock(rw_peer *peer, rw_call_kind kind) {
  RW_ASSERT_HELD(&peer->client->lock);
  rw_client *client = peer->client;
  start_watching(peer);
  connect_if_due(peer);
  /* A connection that is writing, or has no credit, takes from the queue when that changes. */
  TAILQ_EACH (connection, &peer->connections, order) {
    if (!connection->link.writing && rw_connection_can_send(connection, kind)) {
      TAILQ_REMOVE(&peer->connections, connection, order);
      TAILQ_INSERT_TAIL(&peer->connections, connection, order);
      rw_link_flush_soon_and_unlock(&connection->link, !TAILQ_EMPTY(&connection->sent));
      return;
    }
  }
  rw_unlock(&client->lock);
}

static void fail_in_doubt(rw_peer *peer, rw_status code, const char *cause) {
  TAILQ_EACH_SAFE (future, &peer->in_doubt, order) {
    rw_future_fail(future, code, cause);
  }
}

static const char broke[] = "the connection broke; the call may have run, and was not sent again";

void rw_peer_connected(rw_connection *connection) {
  RW_ASSERT(!connection->detached);
  rw_peer *peer = connection->peer;
  /* A later release checks a member's features itself. The first announces none. */
  if (connection->features == 0 && !peer->client->owns_runtime) {
    rw_error error =
        rw_error_of(RW_FAILED_PRECONDITION,
                    "worker \"%s\" runs Rankwire " RW_FIRST_VERSION " and this one " RW_VERSION
                    ": run one release on all the workers of a job",
                    peer->worker.info.name);
    rw_peer_abandon(peer, &error);
    return;
  }
  connection->ready = true;
  peer->ready_connections++;
  set_dialling(peer, NULL);
  peer->unanswered_dials = 0;
  peer->reached = true;
  peer->shares = connection->link.transport->shared;
  rw_log(RW_LOG_DEBUG, "connected to %s, over %s", peer->worker.info.name,
         peer->shares ? "shared memory" : "gRPC");
  stop_connecting(peer);
  fail_in_doubt(peer, RW_UNAVAILABLE, broke);
  connect_if_due(peer);
}

static void plan_retry(rw_peer *peer, rw_status code, const char *details) {
  rw_client *client = peer->client;
  rw_text_copy(peer->last_failure, sizeof peer->last_failure,
               code == RW_CANCELLED ? "it has not answered" : rw_stream_failure_cause(details));
  /* One that has not started, or whose table is behind ours, is waited for, up to the connect
   * timeout, at no cost in retries. */
  peer->failures += has_started(peer) && strstr(details, RW_TABLE_BEHIND) != details;
  peer->retry_at = client->detector.awake + (first_backoff << RW_MIN(peer->failures, 6));
  bool in_outage = waits_out_outage(peer) && (peer->reached || !rw_stream_reached_host(details));
  if (peer->ready_connections > 0) {
    fail_in_doubt(peer, RW_UNAVAILABLE, broke);
  } else if (peer->failures > client->runtime->settings.connect_retries && !in_outage) {
    char cause[sizeof peer->last_failure + 32];
    (void)snprintf(cause, sizeof cause, "connecting failed (%s)", peer->last_failure);
    give_up(peer, cause);
  }
}

/* Finds out why a TLS handshake failed. A probe blocks the polling thread, so only a client that is
 * connected to nobody makes one. */
static bool explain(const rw_client *client, const char *where, const char *details,
                    rw_error *error) {
  const rw_credentials *credentials = client->runtime->credentials;
  bool isolated = !rw_worker_table_self(client->runtime->workers).supervised;
  SLIST_EACH (each, &client->peers, peers) {
    isolated &= !each->reached;
  }
  return rw_credentials_explain(credentials, where, details, error) ||
         (isolated && rw_credentials_probe(credentials, where, details, error));
}

/* Decides what follows a stream that has ended, or could not be made. */
static void dial_again(rw_connection *connection, bool was_ready, rw_status code,
                       const char *details) {
  rw_peer *peer = connection->peer;
  const rw_worker_info *worker = &peer->worker.info;
  rw_address address = rw_worker_address(worker);
  rw_address_text where = rw_address_format(&address);
  rw_log(RW_LOG_DEBUG, "the connection to %s has closed: %s", worker->name,
         details[0] == '\0' ? rw_status_name(code) : details);
  rw_peer_review(peer);
  rw_error error;
  if (rw_stream_was_rejected(code)) {
    rw_fail(&error, code, "%s at %s refused us: %s", rw_worker_describe(worker).text, where.text,
            details);
    rw_peer_abandon(peer, &error);
  } else if (was_ready || rw_shm_transport_failed(connection->link.transport)) {
    connect_if_due(peer);
  } else if (explain(peer->client, where.text, details, &error)) {
    rw_peer_abandon(peer, &error);
  } else if (needs_connection(peer)) {
    plan_retry(peer, code, details);
  }
}

void rw_peer_disconnected(rw_connection *connection, rw_status code, const char *details) {
  bool was_ready = connection->ready;
  detach(connection);
  dial_again(connection, was_ready, code, details);
}

void rw_peer_interrupted(rw_connection *connection, rw_status code, const char *details) {
  bool was_ready = connection->ready;
  if (TAILQ_EMPTY(&connection->sent) && !connection->has_cancelled) {
    close_connection(connection);
  } else {
    mark_unready(connection);
    start_watching(connection->peer);
  }
  dial_again(connection, was_ready, code, details);
}

static void ping(rw_peer *peer) {
  TAILQ_EACH (connection, &peer->connections, order) {
    if (connection->ready) {
      rw_writer_signal(&connection->link.writer, RW_FRAME_PING, 0, 0);
      rw_link_flush(&connection->link);
    }
  }
  peer->pinged = true;
}

/* The coordinator would have declared a frozen worker lost by now. So the fault may lie with these
 * connections, as when a proxy acknowledges what it does not pass on. */
static void replace_silent_streams(rw_peer *peer) {
  peer->replaced_streams = true;
  TAILQ_EACH (connection, &peer->connections, order) {
    if (connection->ready) {
      rw_connection_cancel_stream(connection);
    }
  }
}

static void tick(rw_peer *peer) {
  rw_client *client = peer->client;
  const rw_settings *settings = &client->runtime->settings;
  if (!has_started(peer)) {
    peer->liveness.heard = client->detector.awake;
  }
  rw_time silence = rw_detector_silence(&client->detector, &peer->liveness);
  rw_time timeout = client->runtime->job_timeout;
  if (silence > timeout && is_supervised(peer)) {
    timeout = rw_runtime_peer_timeout(client->runtime);
  }
  rw_time connect_timeout = settings->connect_timeout;
  if (peer->connecting && waits_out_outage(peer)) {
    connect_timeout = RW_MAX(connect_timeout, rw_runtime_peer_timeout(client->runtime));
  }
  bool idle = !needs_connection(peer);
  if (idle) {
    close_interrupted(peer);
  }
  char cause[sizeof peer->last_failure + 64];
  if (idle && (!peer->answer_due || TAILQ_EMPTY(&peer->connections))) {
    peer->connecting = false;
    peer->failures = 0;
    rw_detector_forget(&client->detector, &peer->liveness);
  } else if (peer->connecting &&
             client->detector.awake - peer->connecting_since > connect_timeout) {
    (void)snprintf(cause, sizeof cause, "connecting timed out after %g s (%s)",
                   rw_seconds(connect_timeout), peer->last_failure);
    give_up(peer, cause);
  } else if (silence > timeout) {
    (void)snprintf(cause, sizeof cause, "it was silent for %g s", rw_seconds(timeout));
    give_up(peer, cause);
  } else {
    if (silence > 2 * client->runtime->job_timeout && !peer->replaced_streams &&
        is_supervised(peer) && !rw_host_is_overloaded()) {
      replace_silent_streams(peer);
    }
    cancel_dial_if_overdue(peer);
    connect_if_due(peer);
    if (silence > rw_heartbeat_interval(settings->heartbeat_timeout) && !peer->pinged) {
      ping(peer);
    }
  }
}

void rw_peers_tick(rw_timer *ticker) {
  rw_client *client = RW_CONTAINER(ticker, rw_client, ticker);
  rw_lock(&client->lock);
  rw_detector_tick(&client->detector, rw_now());
  TAILQ_EACH_SAFE (liveness, &client->detector.entries, order) {
    tick(RW_CONTAINER(liveness, rw_peer, liveness));
  }
  client->ticking = !TAILQ_EMPTY(&client->detector.entries);
  if (client->ticking) {
    rw_timer_start(client->runtime->heartbeats, ticker, rw_after(client->detector.period));
  }
  rw_unlock(&client->lock);
}
