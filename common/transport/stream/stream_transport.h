/* The transport over rankwire.v1.Peer/Exchange. */
#pragma once

#include "common/grpc/stream.h"
#include "common/transport/transport.h"

/* Takes over a stream that has not been started. */
rw_transport *rw_stream_transport_create(rw_stream *stream);

/* Gives `received` the bytes inside a rankwire.v1.Frames, without a copy. False, with none given,
 * unless that field is all that `message` holds. */
bool rw_frames_unwrap(const grpc_byte_buffer *message,
                      void (*received)(void *context, const uint8_t *data, size_t size),
                      void *context);
