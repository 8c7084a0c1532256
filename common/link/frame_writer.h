/* Encodes requests and replies as batches of frames. No I/O and no lock. */
#pragma once

#include <sys/queue.h>

#include "common/link/frame.h"
#include "common/transport/transport.h"

typedef struct rw_writer {
  TAILQ_HEAD(rw_page_list, rw_page) pages; /* encoded frames; a page is one write */
  TAILQ_HEAD(rw_transfer_list, rw_transfer)
  transfers;               /* large payloads, sent one after the other */
  size_t bytes;            /* of the payloads in both, that have not been taken */
  rw_transport *transport; /* may be NULL */
  bool broken;             /* frames were lost, so nothing more may be written */
} rw_writer;

void rw_writer_init(rw_writer *writer);
/* Drops all that has not been taken. */
void rw_writer_clear(rw_writer *writer);

/* A frame without a body. */
void rw_writer_signal(rw_writer *writer, rw_frame_kind kind, uint8_t code, uint64_t id);

/* Copies a small payload, hands a staged one over, and keeps a reference to any other. */
void rw_writer_message(rw_writer *writer, const rw_envelope *envelope, rw_buffer *payload);

/* Stops sending the large message `id`. Returns whether the other end will never hear of it. Its
 * memory is read no more, unless it lasts until it is released. */
bool rw_writer_abandon(rw_writer *writer, uint64_t id);

/* Whether a message added to `lane` now would leave in the next write. */
bool rw_writer_has_room(const rw_writer *writer, rw_lane lane);
/* Whether a message that is added now in `lane` is announced after all that were added before. */
bool rw_writer_keeps_order(const rw_writer *writer, rw_lane lane);

/* The bytes of the payloads that wait, not counting the large one that is being sent. */
size_t rw_writer_backlog(const rw_writer *writer);

/* Whether no bulk transfer waits for the other end to confirm it. */
bool rw_writer_is_confirmed(const rw_writer *writer);

/* The next write, unless the writer is empty: a page of frames, and one chunk. The caller releases
 * both of its buffers. If memory runs out, it aborts the transport and gives no more. */
bool rw_writer_take(rw_writer *writer, rw_batch *batch);
