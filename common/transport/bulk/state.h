/* The structures that the files of this folder share. The poller's lock guards them all, and every
 * function here needs it. Threads release it while they encrypt, decrypt or copy. */
#pragma once

#include <stdatomic.h>

#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/net/fork_sockets.h"
#include "common/transport/bulk/psk.h"
#include "common/transport/bulk/transfer.h"

/* The most connections of one stream, and the most threads of one runtime. */
enum { RW_BULK_MAX_STRIPES = 8 };

/* On a bulk connection, a chunk follows its id and its size. */
enum { RW_CHUNK_HEADER_SIZE = sizeof(uint64_t) + sizeof(uint32_t) };

struct rw_bulk_connection {
  rw_bulk_poller *poller;
  rw_bulk *bulk;                         /* NULL while an accepted one has not shown its key */
  LIST_ENTRY(rw_bulk_connection) order;  /* on `bulk` */
  TAILQ_ENTRY(rw_bulk_connection) queue; /* on the poller's `handshakes`, until it is open */
  uint64_t id;
  int socket;
  rw_socket_claim claim; /* of one that we have dialled */
  rw_time deadline;      /* for the handshake */
  uint32_t armed;        /* the events that epoll watches for */
  bool open;
  bool running; /* a thread serves it, and only that one touches the fields from `handshake` on */
  bool closing;
  bool waits_for_transfer; /* a chunk has overtaken its announcement on the stream */
  bool has_input;          /* which OpenSSL may hold, where epoll cannot see it */
  bool flushing;           /* the socket has not taken all of the last chunk */
  const rw_bulk_transfer *encrypting;

  rw_psk_handshake handshake;
  SSL *tls;
  BIO *unsent; /* once it is open: what has been written, and the socket has not taken */
  uint64_t chunks_sent;
  uint8_t header[RW_CHUNK_HEADER_SIZE];
  size_t received; /* of the header and its chunk */
};

struct rw_bulk {
  rw_bulk_poller *poller;
  rw_bulk_events events;
  void *context;
  LIST_ENTRY(rw_bulk) order;
  rw_timer timer;
  rw_time next_tick;
  bool encrypted;
  bool serving;
  bool paused;
  bool stopped;

  rw_bulk_transfers outgoing; /* until they are confirmed */
  rw_bulk_transfers incoming; /* until we have confirmed them */
  bool undispatched;          /* a transfer has begun; only the stream's writer touches this */
  uint64_t sent_transfers;
  uint64_t received_transfers;
  atomic_bool active;               /* either list has a transfer, or had one at the last tick */
  atomic_size_t unconfirmed_chunks; /* of `outgoing` */
  size_t window; /* in chunks; a transfer that has begun is held back only by TCP */
  size_t unreported_chunks;
  bool confirmation_due;
  /* Counted in ticks, which stand still while the process is suspended. */
  int ticks_unconfirmed;
  int ticks_on_stream; /* for this many more, we send nothing on the connections */

  rw_psk psk;
  bool has_key;
  LIST_HEAD(, rw_bulk_connection) connections;
  int open_connections;
  /* The caller's. */
  rw_address server;
  int failures;
  rw_time retry_at;
  char problem[RW_BULK_PROBLEM_SIZE]; /* why there is no connection; or empty */
};

struct rw_bulk_poller {
  rw_timers *timers;
  rw_timer timer; /* runs while there are handshakes, or the port waits for a descriptor */
  int cores;      /* that this process may use, up to RW_BULK_MAX_STRIPES */

  rw_mutex lock;
  pthread_cond_t changed; /* a chunk has been encrypted, or a connection has closed */
  LIST_HEAD(, rw_bulk) bulks;
  rw_map by_identity; /* the serving ones that have made an offer */
  rw_map by_id;       /* the connections */
  TAILQ_HEAD(, rw_bulk_connection) handshakes;
  int connections;
  int sending;   /* the bulks that have unconfirmed chunks */
  int strangers; /* accepted, and in their handshake */
  uint64_t last_id;

  /* These are made on first use. */
  SSL_CTX *tls;
  int epoll;
  int stopping; /* an eventfd */
  pthread_t threads[RW_BULK_MAX_STRIPES];
  int thread_count;
  int listener;
  rw_address address;                 /* to listen at; its ip is empty if there is none */
  rw_socket_claim claim;              /* has the port in use */
  char problem[RW_BULK_PROBLEM_SIZE]; /* why it cannot listen; or empty */
};

/* poller.c */

/* Starts a thread for one more connection, within the limits. */
RW_MUST_USE rw_status rw_bulk_poller_make_room(rw_bulk_poller *poller, rw_error *error);
/* Opens the port, unless it is open. */
bool rw_bulk_poller_listen(rw_bulk_poller *poller);
void rw_bulk_poller_watch_handshakes(rw_bulk_poller *poller);

/* connection.c */

RW_MUST_USE rw_status rw_bulk_connection_dial(rw_bulk *bulk, rw_error *error);
/* Takes over `socket`. */
void rw_bulk_connection_accept(rw_bulk_poller *poller, int socket);
/* Does what can be done without waiting. It may free the connection. */
void rw_bulk_connection_serve(rw_bulk_connection *connection);
/* Frees it, or has the thread that serves it do so. `cause` is NULL if nothing has gone wrong. */
void rw_bulk_connection_close(rw_bulk_connection *connection, const char *cause);

/* chunk_io.c */

/* Without the lock, after the handshake: a write then goes into a buffer, and never waits. */
RW_MUST_USE bool rw_bulk_connection_buffer_writes(rw_bulk_connection *connection);
/* For the thread that runs the connection: chunks out, or out and in. False if it has broken. */
bool rw_bulk_connection_send(rw_bulk_connection *connection);
bool rw_bulk_connection_exchange(rw_bulk_connection *connection);
/* Has a thread serve it when it next has something to do. */
void rw_bulk_connection_arm(rw_bulk_connection *connection);

/* chunks.c */

/* The transfer whose next chunk is the first that has not been sent; or NULL. */
rw_bulk_transfer *rw_bulk_first_unsent(const rw_bulk *bulk);
/* Has all that is unconfirmed sent again. */
void rw_bulk_rewind(rw_bulk *bulk);
/* Finds the transfer that lacks this chunk, and takes a reference; `*transfer` is NULL if the chunk
 * is to be skipped. False if it cannot be one of that transfer. */
RW_MUST_USE bool rw_bulk_begin_chunk(rw_bulk *bulk, uint64_t chunk, size_t size,
                                     rw_bulk_transfer **transfer);
/* Drops that reference. It releases the lock to deliver a payload that is whole. */
void rw_bulk_end_chunk(rw_bulk *bulk, rw_bulk_transfer *transfer, uint64_t chunk, bool whole);

/* bulk.c */

/* A transfer has begun. */
void rw_bulk_activate(rw_bulk *bulk);
bool rw_bulk_uses_connections(const rw_bulk *bulk);
/* Arms as many connections as the unsent chunks are worth. */
void rw_bulk_wake_senders(rw_bulk *bulk);
/* A server's offer, if one is due; and the caller's taking of it, false if it is malformed. */
bool rw_bulk_make_offer(rw_bulk *bulk, rw_bulk_message *message);
RW_MUST_USE bool rw_bulk_take_offer(rw_bulk *bulk, uint64_t port, rw_bytes body);
/* These two follow the change to `connections`. */
void rw_bulk_connected(rw_bulk *bulk);
void rw_bulk_disconnected(rw_bulk *bulk, bool was_open, const char *cause);
