/* The frames of the fast path, which docs/wire.md describes. */
#pragma once

#include <rankwire/buffer.h>
#include <rankwire/identity.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/threads/nesting.h"

typedef enum rw_frame_kind {
  RW_FRAME_REQUEST = 1,
  RW_FRAME_REPLY = 2,
  RW_FRAME_CHUNK = 3,   /* the next bytes of the large payload that is under way */
  RW_FRAME_ABANDON = 4, /* the rest of that payload will not come */
  RW_FRAME_CANCEL = 5,  /* nobody waits for the reply to this request */
  RW_FRAME_CREDIT = 6,  /* `id` more bytes of requests may be sent from queue `code` */
  RW_FRAME_PING = 7,
  RW_FRAME_PONG = 8,
  RW_FRAME_PLACE = 9,     /* the next frame's payload lies in shared memory, at `id` */
  RW_FRAME_FEATURES = 10, /* `id` holds the server's feature bits */
  RW_FRAME_BULK = 11,     /* an rw_bulk_message */
} rw_frame_kind;

/* A small payload follows its frame at once. A large one comes in chunks, between which other
 * frames pass. */
typedef enum rw_lane { RW_LANE_SMALL, RW_LANE_LARGE, RW_LANES } rw_lane;

/* Requests have a queue for each lane at each depth. Each queue has its own credit, so none waits
 * for another. */
enum { RW_QUEUES = RW_DEPTHS * RW_LANES };

static inline unsigned rw_queue_of(unsigned depth, rw_lane lane) {
  return (depth * RW_LANES) + lane;
}
static inline unsigned rw_queue_depth(unsigned queue) { return queue / RW_LANES; }
static inline rw_lane rw_queue_lane(unsigned queue) { return (rw_lane)(queue % RW_LANES); }

enum {
  RW_FRAME_HEADER_SIZE = 16,
  RW_FRAME_FIXED_BODY_SIZE = 16,
  RW_MAX_SMALL_PAYLOAD = 64 * 1024,
  RW_MAX_METADATA = UINT8_MAX,
  RW_MAX_LABEL = 160,
};

/* A request's metadata is a list of entries: one of these bytes, the value's size, and the value.
 * A reader skips the keys that it does not know. */
enum { RW_METADATA_LABEL = 1, RW_METADATA_SERIAL_KEY = 2 };

typedef struct rw_frame_header {
  uint8_t kind;
  uint8_t code;
  uint8_t name_size;
  uint8_t metadata_size;
  size_t body_size;
  uint64_t id;
} rw_frame_header;

static inline size_t rw_envelope_size(size_t name_size, size_t metadata_size, size_t segments) {
  return RW_FRAME_FIXED_BODY_SIZE + name_size + metadata_size + (segments * sizeof(uint64_t));
}

/* What precedes the payload of a request or a reply. */
typedef struct rw_envelope {
  rw_frame_kind kind;
  uint64_t id;
  /* A request's depth, or a reply's status. A failed reply's payload is the error's message. */
  rw_status code;
  uint64_t timeout_us;  /* of a request; 0 for none */
  const char *function; /* of a request; never NULL; empty for the default handler */
  uint32_t generation;  /* of a request: the caller's, when it made the call */
  rw_bytes label;       /* of a request, or empty: see rw_call_options */
  uint64_t serial_key;  /* likewise, or 0 */
} rw_envelope;

static inline rw_lane rw_lane_of(uint64_t payload_size) {
  return payload_size > RW_MAX_SMALL_PAYLOAD ? RW_LANE_LARGE : RW_LANE_SMALL;
}

/* The credit that a request uses: about the memory that it takes while it waits. */
static inline int64_t rw_request_cost(uint64_t payload_size, size_t segments) {
  return (int64_t)(payload_size + (segments * RW_SEGMENT_ALIGNMENT) + 512);
}
