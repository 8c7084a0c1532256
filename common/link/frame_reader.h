/* Decodes a peer's bytes into requests, replies and frames without a body. No I/O and no lock. */
#pragma once

#include <stdbool.h>

#include "common/link/frame.h"
#include "common/transport/transport.h"

/* A failure from any of these ends the reading, as a malformed frame does. */
typedef struct rw_reader_events {
  /* A message begins, and none of its payload is buffered yet. Clear `*wanted` to have it skipped.
   */
  rw_status (*announced)(void *context, const rw_envelope *envelope, uint64_t size, size_t segments,
                         bool *wanted, rw_error *error);
  /* A wanted message is whole. `payload` is the callee's; it is NULL if memory ran out. */
  void (*arrived)(void *context, uint64_t id, rw_status code, rw_buffer *payload);
  /* A frame without a body. */
  rw_status (*signalled)(void *context, rw_frame_kind kind, uint8_t code, uint64_t id,
                         rw_error *error);
} rw_reader_events;

/* A payload on its way in. */
typedef struct rw_partial_payload {
  uint64_t id;
  rw_status code;
  rw_buffer *payload; /* NULL while it is skipped */
  uint64_t left;
  size_t segment;
  size_t offset;
} rw_partial_payload;

typedef struct rw_reader {
  const rw_reader_events *events;
  void *context;
  uint8_t *frame; /* the header and body read so far */
  size_t frame_size;
  size_t frame_capacity;
  rw_partial_payload partials[RW_LANES];
  rw_partial_payload *filling; /* takes the next `fill_left` bytes */
  uint64_t fill_left;
  rw_transport *transport; /* may be NULL */
  bool placed;             /* the last frame said where the next one's payload lies */
  uint64_t place;
  bool in_bulk; /* the last frame said that the next one's payload is a bulk transfer */
} rw_reader;

void rw_reader_init(rw_reader *reader, const rw_reader_events *events, void *context);
void rw_reader_clear(rw_reader *reader);

/* After a failure, only clear the reader. */
RW_MUST_USE rw_status rw_reader_feed(rw_reader *reader, const uint8_t *data, size_t size,
                                     rw_error *error);
