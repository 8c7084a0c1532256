/* One bulk connection: its socket, its handshake, and chunks out and in. Nothing here waits. */
#include <endian.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/transport/bulk/state.h"

static const rw_time handshake_timeout = 5 * RW_SECOND;

/* A piece below this size shares a TLS record with its neighbours. That bounds the records of one
 * chunk, so that all of them fit into the write buffer. */
enum { SMALL_PIECE = 2048, WRITE_BUFFER_SIZE = RW_BULK_CHUNK_SIZE + (8 * 1024) };

/* AES-GCM is safe for about 380 GB with one key. A new connection has a new one. */
static const uint64_t max_chunks_sent = 128 * RW_GIB / RW_BULK_CHUNK_SIZE;

/* After this many chunks each way, a thread serves the other connections first. */
enum { CHUNKS_AT_ONCE = 16 };

typedef enum outcome { PROGRESSED, BLOCKED, FAILED } outcome;

/* The end of a stream that may be given a connection with this identity; or NULL. */
static rw_bulk *find_bulk(const rw_bulk_connection *connection) {
  const rw_psk *psk = &connection->handshake.psk;
  rw_bulk *bulk =
      rw_map_get(&connection->poller->by_identity, (rw_key){psk->identity, sizeof psk->identity});
  return bulk == NULL || bulk->paused || bulk->stopped ? NULL : bulk;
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

/* From now on a write never waits for the socket: it goes into a buffer, which is then flushed. */
static bool buffer_writes(SSL *tls) {
  BIO *buffer = BIO_new(BIO_f_buffer());
  if (buffer == NULL || BIO_set_write_buffer_size(buffer, WRITE_BUFFER_SIZE) != 1 ||
      !BIO_up_ref(SSL_get_wbio(tls))) {
    BIO_free(buffer);
    return false;
  }
  SSL_set0_wbio(tls, BIO_push(buffer, SSL_get_wbio(tls)));
  return true;
}

/* Gives an accepted connection to the stream whose key it has shown. */
static bool admit(rw_bulk_connection *connection) {
  rw_bulk *bulk = find_bulk(connection);
  /* Twice the limit, since we may not know yet that the caller's last ones have broken. */
  if (bulk == NULL || bulk->open_connections >= 2 * RW_BULK_MAX_STRIPES ||
      rw_bulk_poller_make_room(connection->poller, NULL) != RW_OK) {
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
  bool done = result == 1 && SSL_session_reused(connection->tls) && buffer_writes(connection->tls);
  rw_lock(&connection->poller->lock);
  connection->flushing = state == SSL_ERROR_WANT_WRITE;
  if (state == SSL_ERROR_WANT_READ || state == SSL_ERROR_WANT_WRITE) {
    return NULL;
  }
  if (!done || (connection->bulk == NULL && !admit(connection))) {
    return state == SSL_ERROR_SYSCALL && cause != 0
               ? strerror(cause)
               : "what answers there does not have the worker's key";
  }
  connection->open = true;
  TAILQ_REMOVE(&connection->poller->handshakes, connection, queue);
  rw_bulk_connected(connection->bulk);
  return NULL;
}

static bool put(const rw_bulk_connection *connection, const void *data, size_t size) {
  return size == 0 || (connection->bulk->encrypted ? SSL_write(connection->tls, data, (int)size)
                                                   : BIO_write(SSL_get_wbio(connection->tls), data,
                                                               (int)size)) == (int)size;
}

static bool encrypt_chunk(const rw_bulk_connection *connection, const rw_bulk_transfer *transfer,
                          uint32_t index) {
  size_t size = rw_bulk_transfer_chunk_size(transfer, index);
  uint8_t gathered[4 * SMALL_PIECE];
  uint8_t *end = mempcpy(gathered, &(uint64_t){htole64(rw_chunk_id(transfer->number, index))},
                         sizeof(uint64_t));
  end = mempcpy(end, &(uint32_t){htole32((uint32_t)size)}, sizeof(uint32_t));
  bool ok = true;
  for (size_t done = 0; ok && done < size;) {
    rw_bytes piece = rw_bulk_transfer_piece(transfer, index, done);
    done += piece.size;
    if (piece.size >= SMALL_PIECE || end + SMALL_PIECE > gathered + sizeof gathered) {
      ok = put(connection, gathered, (size_t)(end - gathered));
      end = gathered;
    }
    if (piece.size >= SMALL_PIECE) {
      ok = ok && put(connection, piece.data, piece.size);
    } else {
      end = mempcpy(end, piece.data, piece.size);
    }
  }
  return ok && put(connection, gathered, (size_t)(end - gathered));
}

static rw_bulk_transfer *next_to_send(const rw_bulk_connection *connection) {
  return connection->open && rw_bulk_uses_connections(connection->bulk)
             ? rw_bulk_first_unsent(connection->bulk)
             : NULL;
}

static outcome send_chunk(rw_bulk_connection *connection) {
  rw_bulk_poller *poller = connection->poller;
  bool was_flushing = connection->flushing;
  if (!was_flushing) {
    rw_bulk_transfer *transfer = next_to_send(connection);
    if (transfer == NULL) {
      return BLOCKED;
    }
    uint32_t index = transfer->next++;
    transfer->references++;
    connection->encrypting = transfer;
    rw_unlock(&poller->lock);
    bool ok =
        connection->chunks_sent++ < max_chunks_sent && encrypt_chunk(connection, transfer, index);
    rw_lock(&poller->lock);
    connection->encrypting = NULL;
    rw_bulk_transfer_unref(transfer);
    pthread_cond_broadcast(&poller->changed);
    if (!ok) {
      return FAILED;
    }
  }
  rw_unlock(&poller->lock);
  BIO *out = SSL_get_wbio(connection->tls);
  bool flushed = BIO_flush(out) > 0;
  bool failed = !flushed && !BIO_should_retry(out);
  rw_lock(&poller->lock);
  connection->flushing = !flushed;
  if (!flushed && !was_flushing) {
    rw_bulk_wake_senders(connection->bulk);
  }
  if (failed) {
    return FAILED;
  }
  return flushed ? PROGRESSED : BLOCKED;
}

/* Without the lock. Reads into `place`, and counts that as received. */
static outcome get(rw_bulk_connection *connection, void *place, size_t size) {
  BIO *in = SSL_get_rbio(connection->tls);
  bool encrypted = connection->bulk->encrypted;
  int count =
      encrypted ? SSL_read(connection->tls, place, (int)size) : BIO_read(in, place, (int)size);
  if (count > 0) {
    connection->received += (size_t)count;
    return PROGRESSED;
  }
  bool blocked = encrypted ? SSL_get_error(connection->tls, count) == SSL_ERROR_WANT_READ
                           : BIO_should_retry(in);
  return blocked ? BLOCKED : FAILED;
}

/* Without the lock. `transfer` is NULL to skip the chunk. */
static outcome decrypt_chunk(rw_bulk_connection *connection, const rw_bulk_transfer *transfer,
                             uint32_t index, size_t size) {
  uint8_t skipped[16 * 1024];
  outcome result = PROGRESSED;
  while (result == PROGRESSED && connection->received - RW_CHUNK_HEADER_SIZE < size) {
    size_t done = connection->received - RW_CHUNK_HEADER_SIZE;
    rw_bytes place = transfer != NULL ? rw_bulk_transfer_piece(transfer, index, done)
                                      : (rw_bytes){skipped, RW_MIN(size - done, sizeof skipped)};
    result = get(connection, (void *)place.data, place.size);
  }
  return result;
}

static outcome receive_chunk(rw_bulk_connection *connection) {
  rw_bulk *bulk = connection->bulk;
  outcome result = PROGRESSED;
  if (connection->received < RW_CHUNK_HEADER_SIZE) {
    rw_unlock(&bulk->poller->lock);
    while (result == PROGRESSED && connection->received < RW_CHUNK_HEADER_SIZE) {
      result = get(connection, connection->header + connection->received,
                   RW_CHUNK_HEADER_SIZE - connection->received);
    }
    rw_lock(&bulk->poller->lock);
  }
  if (result != PROGRESSED) {
    return result;
  }
  uint64_t chunk = 0;
  uint32_t size = 0;
  memcpy(&chunk, connection->header, sizeof chunk);
  memcpy(&size, connection->header + sizeof chunk, sizeof size);
  chunk = le64toh(chunk);
  size = le32toh(size);
  rw_bulk_transfer *transfer = NULL;
  if (size > RW_BULK_CHUNK_SIZE || !rw_bulk_begin_chunk(bulk, chunk, size, &transfer)) {
    return FAILED;
  }
  connection->waits_for_transfer = rw_chunk_transfer(chunk) >= bulk->received_transfers;
  if (connection->waits_for_transfer) {
    return BLOCKED;
  }
  rw_unlock(&bulk->poller->lock);
  result = decrypt_chunk(connection, transfer, rw_chunk_index(chunk), size);
  rw_lock(&bulk->poller->lock);
  connection->received = result == PROGRESSED ? 0 : connection->received;
  if (transfer != NULL) {
    rw_bulk_end_chunk(bulk, transfer, chunk, result == PROGRESSED);
  }
  return result;
}

/* Returns whether the connection still works. */
static bool exchange_chunks(rw_bulk_connection *connection) {
  outcome sent = PROGRESSED;
  outcome received = PROGRESSED;
  for (int i = 0; i < CHUNKS_AT_ONCE && (sent == PROGRESSED || received == PROGRESSED) &&
                  sent != FAILED && received != FAILED && !connection->closing;
       i++) {
    sent = send_chunk(connection);
    connection->has_input = false;
    received = receive_chunk(connection);
    connection->has_input |= received == PROGRESSED;
  }
  return sent != FAILED && received != FAILED;
}

void rw_bulk_connection_arm(rw_bulk_connection *connection) {
  if (connection->running) {
    return;
  }
  /* Asking for room to write is also the way to be served at once. */
  bool writes = connection->flushing || connection->has_input || next_to_send(connection) != NULL;
  uint32_t events = (connection->waits_for_transfer ? 0 : EPOLLIN) | (writes ? EPOLLOUT : 0);
  if (events != connection->armed) {
    connection->armed = events;
    struct epoll_event event = {events | EPOLLONESHOT, {.u64 = connection->id}};
    (void)epoll_ctl(connection->poller->epoll, EPOLL_CTL_MOD, connection->socket, &event);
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
  if (connection->open && !exchange_chunks(connection)) {
    failure = "it broke";
  }
  connection->running = false;
  if (failure != NULL || connection->closing) {
    ERR_clear_error();
    rw_bulk_connection_close(connection, failure);
  } else {
    rw_bulk_connection_arm(connection);
  }
}
