/* Chunks out of and into an open bulk connection. Nothing here waits for the peer. */
#include <endian.h>
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/epoll.h>

#include "common/transport/bulk/state.h"

/* A piece below this size shares a TLS record with its neighbours. That bounds the records of one
 * chunk, so that all of them fit into the write buffer. */
enum { SMALL_PIECE = 2048, WRITE_BUFFER_SIZE = RW_BULK_CHUNK_SIZE + (8 * 1024) };

/* AES-GCM is safe for about 380 GB with one key. A new connection has a new one. */
static const uint64_t max_chunks_sent = 128 * RW_GIB / RW_BULK_CHUNK_SIZE;

/* After this many chunks each way, a thread serves the other connections first. */
enum { CHUNKS_AT_ONCE = 16 };

enum { LONG_TRANSFER_CHUNKS = 8 * RW_MIB / RW_BULK_CHUNK_SIZE };

typedef enum outcome { PROGRESSED, BLOCKED, FAILED } outcome;

bool rw_bulk_connection_buffer_writes(rw_bulk_connection *connection) {
  BIO *in = NULL;
  if (BIO_new_bio_pair(&in, WRITE_BUFFER_SIZE, &connection->unsent, 1) != 1) {
    return false;
  }
  SSL_set0_wbio(connection->tls, in);
  return true;
}

/* Without the lock. A thread of the program may do this, so it must not raise SIGPIPE. */
static outcome flush(const rw_bulk_connection *connection) {
  char *data = NULL;
  for (int size = 0; (size = BIO_nread0(connection->unsent, &data)) > 0;) {
    ssize_t sent = send(connection->socket, data, (size_t)size, MSG_NOSIGNAL);
    if (sent < 0) {
      return errno == EAGAIN ? BLOCKED : FAILED;
    }
    (void)BIO_nread(connection->unsent, &data, (int)sent);
  }
  return PROGRESSED;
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
  outcome result = flush(connection);
  rw_lock(&poller->lock);
  connection->flushing = result == BLOCKED;
  if (connection->flushing && !was_flushing) {
    rw_bulk_wake_senders(connection->bulk);
  }
  return result;
}

bool rw_bulk_connection_send(rw_bulk_connection *connection) {
  outcome sent = PROGRESSED;
  for (int i = 0; i < CHUNKS_AT_ONCE && sent == PROGRESSED && !connection->closing; i++) {
    sent = send_chunk(connection);
  }
  return sent != FAILED;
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

static bool starts_with_long_transfer(const rw_bulk_transfers *list) {
  return !TAILQ_EMPTY(list) && TAILQ_FIRST(list)->chunks > LONG_TRANSFER_CHUNKS;
}

/* Linux may keep a thread that has woken for a small call waiting for milliseconds, so a long
 * transfer lets such threads go first. It then works for as long as it has waited, which keeps its
 * share beside a thread that is always busy. */
static void yield_now_and_then(const rw_bulk *bulk) {
  static _Thread_local rw_time next;
  rw_time start = rw_now();
  if (start >= next &&
      (starts_with_long_transfer(&bulk->outgoing) || starts_with_long_transfer(&bulk->incoming))) {
    rw_unlock(&bulk->poller->lock);
    sched_yield();
    next = (2 * rw_now()) - start;
    rw_lock(&bulk->poller->lock);
  }
}

bool rw_bulk_connection_exchange(rw_bulk_connection *connection) {
  outcome sent = PROGRESSED;
  outcome received = PROGRESSED;
  for (int i = 0; i < CHUNKS_AT_ONCE && (sent == PROGRESSED || received == PROGRESSED) &&
                  sent != FAILED && received != FAILED && !connection->closing;
       i++) {
    if (i > 0) {
      yield_now_and_then(connection->bulk);
    }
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
