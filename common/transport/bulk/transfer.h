/* One large payload on its way out or in, as chunks of a fixed size. No I/O and no lock. */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

#include "common/transport/bulk/bulk.h"

/* A chunk id is the transfer's number, followed by this many bits for the chunk's index. */
enum { RW_CHUNK_INDEX_BITS = 24, RW_MAX_CHUNKS = (1 << RW_CHUNK_INDEX_BITS) - 1 };

static inline uint64_t rw_chunk_id(uint64_t number, uint32_t index) {
  return (number << RW_CHUNK_INDEX_BITS) | index;
}
static inline uint64_t rw_chunk_transfer(uint64_t id) { return id >> RW_CHUNK_INDEX_BITS; }
static inline uint32_t rw_chunk_index(uint64_t id) { return (uint32_t)(id & RW_MAX_CHUNKS); }

typedef struct rw_bulk_transfer {
  TAILQ_ENTRY(rw_bulk_transfer) order;
  int references;  /* its list's, and one for each thread that reads or writes the payload */
  uint64_t number; /* each direction counts its transfers from 0 */
  uint64_t id;     /* the call's */
  rw_status code;
  uint32_t chunks;
  uint32_t next;      /* the first chunk that is not yet sent, or not yet received */
  uint32_t confirmed; /* the receiver has told the sender of all chunks before this one */
  bool abandoned;
  rw_buffer *payload; /* NULL once delivered, and if it is skipped */
  size_t *ends;       /* the offset at which each segment ends */
  bool *received;     /* for each chunk */
} rw_bulk_transfer;

typedef TAILQ_HEAD(rw_bulk_transfers, rw_bulk_transfer) rw_bulk_transfers;

/* Adds one to `list`. It has no payload, and counts as received. */
rw_bulk_transfer *rw_bulk_transfer_add(rw_bulk_transfers *list, uint64_t number, uint64_t id,
                                       uint64_t size);
/* Takes a reference to `payload`, of which no chunk has been sent or received. False if memory ran
 * out. */
RW_MUST_USE bool rw_bulk_transfer_attach(rw_bulk_transfer *transfer, rw_buffer *payload);
void rw_bulk_transfer_unref(rw_bulk_transfer *transfer);
void rw_bulk_transfer_remove(rw_bulk_transfers *list, rw_bulk_transfer *transfer);
/* NULL if it is not on the list. */
rw_bulk_transfer *rw_bulk_transfer_find(const rw_bulk_transfers *list, uint64_t number);

/* The size of a chunk of the payload; 0 if there is no such chunk. */
size_t rw_bulk_transfer_chunk_size(const rw_bulk_transfer *transfer, uint32_t index);
/* The bytes of a chunk from `offset` on, up to the end of the chunk or of a segment. */
rw_bytes rw_bulk_transfer_piece(const rw_bulk_transfer *transfer, uint32_t index, size_t offset);

void rw_bulk_transfer_mark_received(rw_bulk_transfer *transfer, uint32_t index);
