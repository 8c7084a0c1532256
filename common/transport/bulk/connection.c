/* One bulk connection: its socket and its handshake. Nothing here waits for the peer. */
#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/transport/bulk/state.h"

static const rw_time handshake_timeout = 5 * RW_SECOND;

/* The end of a stream that may be given a connection with this identity; or NULL. */
static rw_bulk *find_bulk(const rw_bulk_connection *connection) {
  const rw_psk *psk = &connection->handshake.psk;
  rw_bulk *bulk =
      rw_map_get(&connection->poller->by_identity, (rw_key){psk->identity, sizeof psk->identity});
  /* Twice the limit, since we may not know yet that the caller's last ones have broken. */
  bool takes = bulk != NULL && !bulk->paused && !bulk->stopped &&
               bulk->open_connections < 2 * RW_BULK_MAX_STRIPES &&
               rw_bulk_poller_make_room(connection->poller, NULL) == RW_OK;
  return takes ? bulk : NULL;
}

static bool find_key(rw_psk_handshake *handshake) {
  rw_bulk_connection *connection = RW_CONTAINER(handshake, rw_bulk_connection, handshake);
  rw_lock(&connection->poller->lock);
  const rw_bulk *bulk = find_bulk(connection);
  if (bulk != NULL) {
    handshake->psk = bulk->psk;
    handshake->read_ahead = bulk->encrypted;
  }
  rw_unlock(&connection->poller->lock);
  return bulk != NULL;
}

static void release(rw_bulk_connection *connection) {
  SSL_free(connection->tls);
  BIO_free(connection->unsent);
  if (connection->socket >= 0) {
    close(connection->socket);
  }
  if (connection->claim.address.port != 0) {
    rw_sockets_drop(&connection->claim);
  }
  OPENSSL_cleanse(&connection->handshake, sizeof connection->handshake);
  free(connection);
}

void rw_bulk_connection_close(rw_bulk_connection *connection, const char *cause) {
  rw_bulk_poller *poller = connection->poller;
  RW_ASSERT_HELD(&poller->lock);
  connection->closing = true;
  if (connection->running) {
    return;
  }
  /* Closing would not do this while a forked child has the socket. */
  (void)epoll_ctl(poller->epoll, EPOLL_CTL_DEL, connection->socket, NULL);
  rw_map_remove(&poller->by_id, RW_ID_KEY(connection->id));
  poller->connections--;
  if (!connection->open) {
    TAILQ_REMOVE(&poller->handshakes, connection, queue);
  }
  if (connection->bulk != NULL) {
    LIST_REMOVE(connection, order);
    rw_bulk_disconnected(connection->bulk, connection->open, cause);
    pthread_cond_broadcast(&poller->changed);
  } else {
    poller->strangers--;
  }
  release(connection);
}

/* Begins the handshake on a connection that has its socket. If it cannot, it frees both. */
static rw_status start(rw_bulk_connection *connection, uint32_t events, rw_error *error) {
  rw_bulk_poller *poller = connection->poller;
  connection->id = ++poller->last_id;
  connection->armed = events;
  connection->deadline = rw_after(handshake_timeout);
  connection->tls =
      rw_psk_connection_create(poller->tls, connection->socket, &connection->handshake);
  struct epoll_event event = {events | EPOLLONESHOT, {.u64 = connection->id}};
  if (connection->tls == NULL ||
      setsockopt(connection->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0 ||
      epoll_ctl(poller->epoll, EPOLL_CTL_ADD, connection->socket, &event) != 0) {
    rw_fail(error, RW_RESOURCE_EXHAUSTED, "%s", strerror(errno));
    release(connection);
    return RW_RESOURCE_EXHAUSTED;
  }
  rw_map_put(&poller->by_id, RW_ID_KEY(connection->id), connection);
  poller->connections++;
  TAILQ_INSERT_TAIL(&poller->handshakes, connection, queue);
  rw_bulk_poller_watch_handshakes(poller);
  return RW_OK;
}

rw_status rw_bulk_connection_dial(rw_bulk *bulk, rw_error *error) {
  RW_TRY(rw_bulk_poller_make_room(bulk->poller, error));
  rw_bulk_connection *connection = RW_NEW(rw_bulk_connection);
  connection->poller = bulk->poller;
  connection->bulk = bulk;
  connection->handshake = (rw_psk_handshake){.psk = bulk->psk, .read_ahead = bulk->encrypted};
  connection->claim.address = bulk->server;
  rw_sockets_claim(&connection->claim);
  struct sockaddr_storage raw;
  socklen_t size = rw_address_to_socket(&bulk->server, &raw);
  connection->socket = socket(raw.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (connection->socket < 0 ||
      (connect(connection->socket, (struct sockaddr *)&raw, size) != 0 && errno != EINPROGRESS)) {
    rw_fail(error, RW_UNAVAILABLE, "%s", strerror(errno));
    release(connection);
    return RW_UNAVAILABLE;
  }
  RW_TRY(start(connection, EPOLLOUT, error));
  LIST_INSERT_HEAD(&bulk->connections, connection, order);
  return RW_OK;
}

void rw_bulk_connection_accept(rw_bulk_poller *poller, int socket) {
  rw_bulk_connection *connection = RW_NEW(rw_bulk_connection);
  connection->poller = poller;
  connection->socket = socket;
  connection->handshake.find = find_key;
  poller->strangers += start(connection, EPOLLIN, NULL) == RW_OK;
}

/* Gives an accepted connection to the stream whose key it has shown. */
static bool admit(rw_bulk_connection *connection) {
  rw_bulk *bulk = find_bulk(connection);
  if (bulk == NULL) {
    return false;
  }
  connection->poller->strangers--;
  connection->bulk = bulk;
  LIST_INSERT_HEAD(&bulk->connections, connection, order);
  return true;
}

/* Returns why it has failed, or NULL. */
static const char *shake_hands(rw_bulk_connection *connection) {
  rw_unlock(&connection->poller->lock);
  errno = 0;
  int result = SSL_do_handshake(connection->tls);
  int cause = errno;
  int state = SSL_get_error(connection->tls, result);
  bool done = result == 1 && SSL_session_reused(connection->tls) &&
              rw_bulk_connection_buffer_writes(connection);
  rw_lock(&connection->poller->lock);
  connection->flushing = state == SSL_ERROR_WANT_WRITE;
  if (state == SSL_ERROR_WANT_READ || state == SSL_ERROR_WANT_WRITE) {
    return NULL;
  }
  if (!done || (connection->bulk == NULL && !admit(connection))) {
    return state == SSL_ERROR_SYSCALL && cause != 0
               ? strerror(cause)
               : "the handshake failed: it is another program, or at its limit";
  }
  connection->open = true;
  TAILQ_REMOVE(&connection->poller->handshakes, connection, queue);
  rw_bulk_connected(connection->bulk);
  return NULL;
}

static void stop_running(rw_bulk_connection *connection, const char *failure) {
  connection->running = false;
  if (failure != NULL || connection->closing) {
    ERR_clear_error();
    rw_bulk_connection_close(connection, failure);
  } else {
    rw_bulk_connection_arm(connection);
  }
}

void rw_bulk_connection_serve(rw_bulk_connection *connection) {
  RW_ASSERT_HELD(&connection->poller->lock);
  connection->armed = 0;
  if (connection->running) {
    return;
  }
  connection->running = true;
  const char *failure = connection->open ? NULL : shake_hands(connection);
  if (connection->open && !rw_bulk_connection_exchange(connection)) {
    failure = "it broke";
  }
  stop_running(connection, failure);
}

void rw_bulk_send_on(rw_bulk_connection *connection) {
  rw_bulk_poller *poller = connection->poller;
  rw_lock(&poller->lock);
  stop_running(connection, rw_bulk_connection_send(connection) ? NULL : "it broke");
  rw_unlock(&poller->lock);
}
