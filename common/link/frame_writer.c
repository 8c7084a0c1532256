/* Encodes outgoing frames, and cuts large payloads into chunks. */
#include "common/link/frame_writer.h"

#include <endian.h>
#include <string.h>

#include "common/base/assert.h"
#include "common/transport/bulk/bulk.h"
#include "common/transport/shm/segment.h"

/* A page takes no further frame once it holds this much. */
static const size_t page_limit = 128 * RW_KIB;
/* Small enough that the receiver decrypts one chunk while the sender encrypts the next, and that a
 * small frame is not held up for long. */
static const size_t chunk_limit = 128 * RW_KIB;

typedef struct rw_page {
  TAILQ_ENTRY(rw_page) order;
  uint8_t *bytes;
  size_t size;
  size_t capacity;
  size_t payload_bytes;
} rw_page;

typedef struct rw_transfer {
  TAILQ_ENTRY(rw_transfer) order;
  uint64_t id;
  rw_page envelope;   /* encoded; empty once it has been written */
  rw_buffer *payload; /* NULL once abandoned */
  size_t segment;
  size_t offset;
  size_t size;
  size_t left;
} rw_transfer;

static uint8_t *extend(rw_page *page, size_t size) {
  if (page->size + size > page->capacity) {
    page->capacity = RW_MAX(RW_MAX(2 * page->capacity, page->size + size), (size_t)512);
    page->bytes = gpr_realloc(page->bytes, page->capacity);
  }
  page->size += size;
  return page->bytes + page->size - size;
}

static uint8_t *put32(uint8_t *out, size_t value) {
  return mempcpy(out, &(uint32_t){htole32((uint32_t)value)}, sizeof(uint32_t));
}

static uint8_t *put64(uint8_t *out, uint64_t value) {
  return mempcpy(out, &(uint64_t){htole64(value)}, sizeof(uint64_t));
}

static void put_header(rw_page *page, rw_frame_header header) {
  uint8_t *out = extend(page, RW_FRAME_HEADER_SIZE);
  out[0] = header.kind;
  out[1] = header.code;
  out[2] = header.name_size;
  out[3] = header.metadata_size;
  put64(put32(out + 4, header.body_size), header.id);
}

static void put_envelope(rw_page *page, const rw_envelope *envelope, const rw_buffer *payload) {
  size_t name_size = strlen(envelope->function);
  size_t count = rw_buffer_count(payload);
  rw_bytes label = envelope->label;
  size_t metadata_size = (label.size == 0 ? 0 : 2 + label.size) +
                         (envelope->serial_key == 0 ? 0 : 2 + sizeof(uint64_t));
  RW_ASSERT(name_size <= RW_MAX_NAME && metadata_size <= RW_MAX_METADATA);
  size_t body_size = rw_envelope_size(name_size, metadata_size, count);
  put_header(page, (rw_frame_header){envelope->kind, envelope->code, name_size, metadata_size,
                                     body_size, envelope->id});
  uint8_t *out = put32(put64(extend(page, body_size), envelope->timeout_us), count);
  out = put32(out, envelope->generation);
  out = mempcpy(out, envelope->function, name_size);
  if (label.size > 0) {
    *out++ = RW_METADATA_LABEL;
    *out++ = (uint8_t)label.size;
    out = mempcpy(out, label.data, label.size);
  }
  if (envelope->serial_key != 0) {
    *out++ = RW_METADATA_SERIAL_KEY;
    *out++ = sizeof(uint64_t);
    out = put64(out, envelope->serial_key);
  }
  for (size_t i = 0; i < count; i++) {
    out = put64(out, rw_buffer_segment(payload, i).size);
  }
}

static rw_page *open_page(rw_writer *writer) {
  rw_page *page = TAILQ_LAST(&writer->pages, rw_page_list);
  if (page == NULL || page->size >= page_limit) {
    page = RW_NEW(rw_page);
    TAILQ_INSERT_TAIL(&writer->pages, page, order);
  }
  return page;
}

static void drop_transfer(rw_writer *writer, rw_transfer *transfer) {
  TAILQ_REMOVE(&writer->transfers, transfer, order);
  writer->bytes -= transfer->size;
  rw_buffer_unref(transfer->payload);
  free(transfer->envelope.bytes);
  free(transfer);
}

void rw_writer_init(rw_writer *writer) {
  *writer = (rw_writer){0};
  TAILQ_INIT(&writer->pages);
  TAILQ_INIT(&writer->transfers);
}

void rw_writer_clear(rw_writer *writer) {
  TAILQ_EACH_SAFE (page, &writer->pages, order) {
    free(page->bytes);
    free(page);
  }
  TAILQ_EACH_SAFE (transfer, &writer->transfers, order) {
    drop_transfer(writer, transfer);
  }
  if (rw_transport_bulk(writer->transport) != NULL) {
    rw_bulk_abandon_all(writer->transport->bulk);
  }
  writer->bytes = 0;
  TAILQ_INIT(&writer->pages);
}

void rw_writer_signal(rw_writer *writer, rw_frame_kind kind, uint8_t code, uint64_t id) {
  put_header(open_page(writer), (rw_frame_header){.kind = kind, .code = code, .id = id});
}

void rw_writer_message(rw_writer *writer, const rw_envelope *envelope, rw_buffer *payload) {
  size_t size = rw_buffer_size(payload);
  rw_shm_segment *segment =
      rw_lane_of(size) == RW_LANE_LARGE ? rw_transport_shm(writer->transport) : NULL;
  uint64_t token = 0;
  if (segment != NULL && rw_shm_lend(segment, payload, &token)) {
    rw_page *page = open_page(writer);
    put_header(page, (rw_frame_header){.kind = RW_FRAME_PLACE, .id = token});
    put_envelope(page, envelope, payload);
    return;
  }
  writer->bytes += size;
  if (rw_lane_of(size) == RW_LANE_SMALL) {
    rw_page *page = open_page(writer);
    put_envelope(page, envelope, payload);
    page->payload_bytes += size;
    rw_buffer_flatten(payload, extend(page, size));
    return;
  }
  rw_transfer *transfer = RW_NEW(rw_transfer);
  transfer->id = envelope->id;
  put_envelope(&transfer->envelope, envelope, payload);
  transfer->payload = rw_buffer_ref(payload);
  transfer->size = size;
  transfer->left = size;
  TAILQ_INSERT_TAIL(&writer->transfers, transfer, order);
}

bool rw_writer_abandon(rw_writer *writer, uint64_t id) {
  TAILQ_EACH (transfer, &writer->transfers, order) {
    if (transfer->id == id && transfer->envelope.size > 0) {
      drop_transfer(writer, transfer);
      return true;
    }
    if (transfer->id == id) {
      rw_buffer_unref(transfer->payload);
      transfer->payload = NULL;
      break;
    }
  }
  if (rw_transport_bulk(writer->transport) != NULL) {
    rw_bulk_abandon(writer->transport->bulk, id);
  }
  return false;
}

static bool bulk_has_room(const rw_writer *writer) {
  return rw_transport_bulk(writer->transport) == NULL || rw_bulk_has_room(writer->transport->bulk);
}

bool rw_writer_has_room(const rw_writer *writer, rw_lane lane) {
  if (lane == RW_LANE_LARGE) {
    return TAILQ_EMPTY(&writer->transfers) && bulk_has_room(writer);
  }
  return TAILQ_EMPTY(&writer->pages) || TAILQ_FIRST(&writer->pages)->size < page_limit;
}

bool rw_writer_keeps_order(const rw_writer *writer, rw_lane lane) {
  const rw_transfer *last = TAILQ_LAST(&writer->transfers, rw_transfer_list);
  if (last != NULL && last->envelope.size > 0) {
    return false;
  }
  /* A transfer is announced at the end of the next page to be written. */
  return lane == RW_LANE_SMALL ||
         TAILQ_FIRST(&writer->pages) == TAILQ_LAST(&writer->pages, rw_page_list);
}

size_t rw_writer_backlog(const rw_writer *writer) {
  const rw_transfer *first = TAILQ_FIRST(&writer->transfers);
  return writer->bytes - (first == NULL || !bulk_has_room(writer) ? 0 : first->size);
}

/* Points the batch at the transfer's next bytes, and returns how many those are. */
static size_t cut_chunk(rw_transfer *transfer, rw_batch *batch) {
  size_t size = 0;
  while (size < chunk_limit && size < transfer->left && batch->piece_count < RW_BATCH_PIECES) {
    rw_bytes segment = rw_buffer_segment(transfer->payload, transfer->segment);
    size_t step = RW_MIN(segment.size - transfer->offset, chunk_limit - size);
    if (step > 0) {
      batch->pieces[batch->piece_count++] =
          (rw_bytes){(const char *)segment.data + transfer->offset, step};
    }
    size += step;
    transfer->offset += step;
    if (transfer->offset == segment.size) {
      transfer->segment++;
      transfer->offset = 0;
    }
  }
  transfer->left -= size;
  batch->payload = rw_buffer_ref(transfer->payload);
  return size;
}

static void announce(rw_transfer *transfer, rw_page *page) {
  memcpy(extend(page, transfer->envelope.size), transfer->envelope.bytes, transfer->envelope.size);
  transfer->envelope.size = 0;
}

static void advance_transfer(rw_writer *writer, rw_page *page, rw_batch *batch) {
  rw_transfer *transfer = TAILQ_FIRST(&writer->transfers);
  uint64_t id = transfer->id;
  if (transfer->payload == NULL) {
    put_header(page, (rw_frame_header){.kind = RW_FRAME_ABANDON, .id = id});
    drop_transfer(writer, transfer);
    return;
  }
  if (transfer->envelope.size > 0) {
    announce(transfer, page);
  }
  size_t size = cut_chunk(transfer, batch);
  put_header(page, (rw_frame_header){.kind = RW_FRAME_CHUNK, .body_size = size, .id = id});
  if (transfer->left == 0) {
    drop_transfer(writer, transfer);
  }
}

/* Begins the next transfer as a bulk one, unless it is only one chunk, which the stream carries
 * sooner. */
static bool begin_in_bulk(rw_writer *writer, rw_bulk *bulk, rw_page *page) {
  rw_transfer *transfer = TAILQ_FIRST(&writer->transfers);
  if (transfer->size <= chunk_limit || transfer->envelope.size == 0 ||
      !rw_bulk_send(bulk, transfer->id, transfer->payload)) {
    return false;
  }
  put_header(page, (rw_frame_header){.kind = RW_FRAME_BULK, .code = RW_BULK_BEGIN});
  announce(transfer, page);
  drop_transfer(writer, transfer);
  return true;
}

/* Only the last frame of a write can have a body. */
static void add_bulk_frames(rw_bulk *bulk, rw_page *page, rw_batch *batch) {
  rw_bulk_message message;
  while (batch->payload == NULL && rw_bulk_next(bulk, page->size > 0, &message)) {
    put_header(page, (rw_frame_header){RW_FRAME_BULK, message.code,
                                       .body_size = rw_buffer_size(message.body), message.id});
    batch->payload = message.body;
    batch->pieces[0] = rw_buffer_segment(message.body, 0);
    batch->piece_count = message.body != NULL;
  }
}

static void add_large_payloads(rw_writer *writer, rw_page *page, rw_batch *batch) {
  rw_bulk *bulk = rw_transport_bulk(writer->transport);
  bool in_chunks = !TAILQ_EMPTY(&writer->transfers) && bulk_has_room(writer);
  if (bulk != NULL) {
    in_chunks = in_chunks && !begin_in_bulk(writer, bulk, page);
    add_bulk_frames(bulk, page, batch);
  }
  if (in_chunks && batch->payload == NULL) {
    advance_transfer(writer, page, batch);
  }
}

bool rw_writer_is_confirmed(const rw_writer *writer) {
  const rw_bulk *bulk = rw_transport_bulk(writer->transport);
  return bulk == NULL || !rw_bulk_is_sending(bulk);
}

bool rw_writer_take(rw_writer *writer, rw_batch *batch) {
  if (writer->broken) {
    return false;
  }
  rw_page taken = {0};
  rw_page *page = TAILQ_FIRST(&writer->pages);
  if (page != NULL) {
    TAILQ_REMOVE(&writer->pages, page, order);
    writer->bytes -= page->payload_bytes;
    taken = *page;
    free(page);
  }
  page = &taken;
  batch->payload = NULL;
  batch->piece_count = 0;
  add_large_payloads(writer, page, batch);
  if (page->size == 0) {
    return false;
  }
  batch->frames = rw_buffer_wrap(&(rw_bytes){page->bytes, page->size}, 1, free, page->bytes);
  if (batch->frames == NULL) {
    /* The other end would take whatever follows for the missing frames. */
    free(page->bytes);
    rw_buffer_unref(batch->payload);
    writer->broken = true;
    if (writer->transport != NULL) {
      writer->transport->methods->abort(writer->transport);
    }
  }
  return !writer->broken;
}
