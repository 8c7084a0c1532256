/* Maps a transfer's chunks to the segments of its payload, and records which have arrived. */
#include "common/transport/bulk/transfer.h"

#include "common/base/assert.h"
#include "common/base/memory.h"

rw_bulk_transfer *rw_bulk_transfer_add(rw_bulk_transfers *list, uint64_t number, uint64_t id,
                                       uint64_t size) {
  uint64_t chunks = RW_MIN((size + RW_BULK_CHUNK_SIZE - 1) / RW_BULK_CHUNK_SIZE, RW_MAX_CHUNKS);
  rw_bulk_transfer *transfer = RW_NEW(rw_bulk_transfer);
  *transfer = (rw_bulk_transfer){
      .references = 1, .number = number, .id = id, .chunks = chunks, .next = chunks};
  TAILQ_INSERT_TAIL(list, transfer, order);
  return transfer;
}

bool rw_bulk_transfer_attach(rw_bulk_transfer *transfer, rw_buffer *payload) {
  RW_ASSERT(transfer->chunks > 0 && transfer->chunks < RW_MAX_CHUNKS);
  size_t count = rw_buffer_count(payload);
  transfer->ends = calloc(1, (count * sizeof(size_t)) + (transfer->chunks * sizeof(bool)));
  if (transfer->ends == NULL) {
    return false;
  }
  for (size_t i = 0, end = 0; i < count; i++) {
    end += rw_buffer_segment(payload, i).size;
    transfer->ends[i] = end;
  }
  transfer->received = (bool *)(transfer->ends + count);
  transfer->payload = rw_buffer_ref(payload);
  transfer->next = 0;
  return true;
}

void rw_bulk_transfer_unref(rw_bulk_transfer *transfer) {
  if (--transfer->references == 0) {
    rw_buffer_unref(transfer->payload);
    free(transfer->ends);
    free(transfer);
  }
}

void rw_bulk_transfer_remove(rw_bulk_transfers *list, rw_bulk_transfer *transfer) {
  TAILQ_REMOVE(list, transfer, order);
  transfer->abandoned = true;
  rw_bulk_transfer_unref(transfer);
}

rw_bulk_transfer *rw_bulk_transfer_find(const rw_bulk_transfers *list, uint64_t number) {
  TAILQ_EACH (transfer, list, order) {
    if (transfer->number == number) {
      return transfer;
    }
  }
  return NULL;
}

size_t rw_bulk_transfer_chunk_size(const rw_bulk_transfer *transfer, uint32_t index) {
  size_t size = rw_buffer_size(transfer->payload);
  size_t start = RW_MIN((size_t)index * RW_BULK_CHUNK_SIZE, size);
  return RW_MIN(size - start, (size_t)RW_BULK_CHUNK_SIZE);
}

rw_bytes rw_bulk_transfer_piece(const rw_bulk_transfer *transfer, uint32_t index, size_t offset) {
  size_t chunk_size = rw_bulk_transfer_chunk_size(transfer, index);
  RW_ASSERT(offset < chunk_size);
  size_t at = ((size_t)index * RW_BULK_CHUNK_SIZE) + offset;
  size_t first = 0; /* becomes the first segment that ends after `at` */
  for (size_t last = rw_buffer_count(transfer->payload) - 1; first < last;) {
    size_t middle = (first + last) / 2;
    if (transfer->ends[middle] > at) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  rw_bytes segment = rw_buffer_segment(transfer->payload, first);
  size_t rest = transfer->ends[first] - at;
  return (rw_bytes){(const char *)segment.data + segment.size - rest,
                    RW_MIN(rest, chunk_size - offset)};
}

void rw_bulk_transfer_mark_received(rw_bulk_transfer *transfer, uint32_t index) {
  transfer->received[index] = true;
  while (transfer->next < transfer->chunks && transfer->received[transfer->next]) {
    transfer->next++;
  }
}
