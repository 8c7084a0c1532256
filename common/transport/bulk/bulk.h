/* One end of the large payloads between two workers.
 *
 * A payload is announced on the stream, and cut into numbered chunks. These go on bulk connections:
 * TLS sockets of our own, which the caller dials with a key that the server has sent it on the
 * stream. While there is none, they go on the stream. The sender keeps a payload until the receiver
 * has confirmed it, and after a broken connection sends the unconfirmed chunks again. */
#pragma once

#include <rankwire/buffer.h>

#include "common/transport/bulk/poller.h"

typedef struct rw_bulk rw_bulk;
typedef struct rw_bulk_connection rw_bulk_connection;

enum { RW_BULK_CHUNK_SIZE = 128 * 1024 };

/* What the two ends tell each other on the stream; see docs/wire.md. */
typedef enum rw_bulk_code {
  RW_BULK_BEGIN,   /* the payload of the next request or reply is the next transfer */
  RW_BULK_CHUNK,   /* `id` is a chunk id, and the body that chunk */
  RW_BULK_CONFIRM, /* the transfer's chunks before chunk id `id` have arrived, or are not wanted */
  RW_BULK_ABANDON, /* the rest of transfer `id` will not come */
  RW_BULK_OFFER,   /* `id` is the server's port, and the body an identity and a key */
} rw_bulk_code;

typedef struct rw_bulk_message {
  rw_bulk_code code;
  uint64_t id;
  rw_buffer *body; /* NULL, or one segment */
} rw_bulk_message;

/* These run with no lock held, on any thread, and possibly at the same time. */
typedef struct rw_bulk_events {
  /* As in rw_reader_events. */
  void (*arrived)(void *context, uint64_t id, rw_status code, rw_buffer *payload);
  /* rw_bulk_next may have a message. */
  void (*flush)(void *context);
} rw_bulk_events;

typedef struct rw_bulk_options {
  rw_bulk_poller *poller;
  const rw_address *server; /* the stream's; NULL at that end */
  bool encrypted;           /* or else only a connection's handshake is TLS */
  size_t window;            /* no transfer begins while this many bytes are unconfirmed */
} rw_bulk_options;

rw_bulk *rw_bulk_create(rw_bulk_options options, rw_bulk_events events, void *context);
/* Closes the connections, and waits until no event runs or will. Hold no lock that those take. */
void rw_bulk_stop(rw_bulk *bulk);
void rw_bulk_destroy(rw_bulk *bulk);

/* While the stream is broken there are no connections: it is what proves who the peer is. */
void rw_bulk_pause(rw_bulk *bulk, bool paused);

/* The stream's writer calls these, one at a time. */

/* Whether little enough is unconfirmed to begin another transfer. */
bool rw_bulk_has_room(const rw_bulk *bulk);
bool rw_bulk_is_sending(const rw_bulk *bulk);
/* Begins a transfer for call `id`, and takes a reference. False if memory ran out. */
RW_MUST_USE bool rw_bulk_send(rw_bulk *bulk, uint64_t id, rw_buffer *payload);
/* Follows rw_bulk_send, and sets threads to work. If the caller `can_send`, it may get a connection
 * instead. It must then call rw_bulk_send_on with no lock held, which takes up to 2 MiB of
 * encryption. */
rw_bulk_connection *rw_bulk_dispatch(rw_bulk *bulk, bool can_send);
void rw_bulk_send_on(rw_bulk_connection *connection);
/* Once these return, the payload of call `id`, or every payload, is read no more. */
void rw_bulk_abandon(rw_bulk *bulk, uint64_t id);
void rw_bulk_abandon_all(rw_bulk *bulk);
/* The next message for the stream, if there is one. Confirmations wait a moment for a write that
 * happens `anyway`. The caller releases the body. */
bool rw_bulk_next(rw_bulk *bulk, bool anyway, rw_bulk_message *message);

/* The stream's reader calls these, one at a time, with no lock held. */

/* The other end has begun a transfer of `size` bytes. Takes over `payload`, into which it is
 * received; NULL has it skipped. */
void rw_bulk_receive(rw_bulk *bulk, uint64_t id, rw_status code, uint64_t size, rw_buffer *payload);
/* Any message but RW_BULK_BEGIN. False if it is malformed. */
RW_MUST_USE bool rw_bulk_handle(rw_bulk *bulk, unsigned code, uint64_t id, rw_bytes body);
