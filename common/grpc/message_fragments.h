/* Control messages of any size. gRPC would encrypt, and we would copy, a large one in a single step
 * of the polling thread, during which no heartbeat passes. So it travels in parts. */
#pragma once

#include "common/base/protobuf.h"
#include "common/grpc/stream.h"

/* No gRPC message that these functions send is larger. */
enum { RW_MAX_PART_MESSAGE = (128 * 1024) + 32 };

/* An encoded FromWorker or ToWorker. */
void rw_fragments_send(rw_stream *stream, rw_buffer *message);

/* The message that is arriving on one stream. Start from {0}. */
typedef struct rw_fragments {
  upb_Arena *arena;
  upb_StringView bytes;
  size_t filled;
  bool skipped;
} rw_fragments;

typedef enum rw_fragments_state {
  RW_FRAGMENTS_PARTIAL,
  RW_FRAGMENTS_WHOLE,
  RW_FRAGMENTS_SKIPPED, /* it has passed, and only its size is kept */
  RW_FRAGMENTS_REJECTED
} rw_fragments_state;

typedef struct rw_fragments_options {
  size_t limit;
  /* Whether to keep a message that comes in parts, given its size and its first bytes. May be NULL.
   */
  bool (*wanted)(void *context, size_t size, upb_StringView start);
  void *context;
  /* Told of a wanted message that is skipped for want of memory. If NULL, that one is refused. */
  void (*no_memory)(void *context, upb_StringView start);
} rw_fragments_options;

/* Takes the stream's next message. Once it is whole, `bytes` lies in `arena`: use them, and clear
 * `fragments`. One that is malformed, or past the limit, is refused before it is buffered, and
 * so is one for which there is no memory. */
rw_fragments_state rw_fragments_add(rw_fragments *fragments, const grpc_byte_buffer *slices,
                                    const rw_fragments_options *options);

/* Frees `arena`, unless that has been taken and set to NULL. */
void rw_fragments_clear(rw_fragments *fragments);
