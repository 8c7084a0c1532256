/* One gRPC call, at either end, unary or streaming, as messages in and messages out. */
#pragma once

#include <rankwire/buffer.h>

#include "common/base/protobuf.h"
#include "common/runtime/runtime.h"

typedef struct rw_stream rw_stream;

/* These run on the polling thread, one at a time, with no lock held, and never inside a function
 * of this header. `received` and `written` may be NULL. */
typedef struct rw_stream_events {
  /* `message` is borrowed, and NULL when the other end has sent its last. Return whether to read
   * on. A client must, until NULL. */
  bool (*received)(void *context, const grpc_byte_buffer *message);
  /* One message has left. */
  void (*written)(void *context);
  /* The last event; it always comes. A client gets the call's status. A server gets RW_OK if it
   * finished the call, the code of its own rw_stream_cancel_with, or else RW_CANCELLED. */
  void (*closed)(void *context, rw_status code, const char *details);
} rw_stream_events;

typedef struct rw_dial {
  const rw_address *address;
  rw_expected_server expected;
  const char *method;     /* static */
  const char *header_key; /* static; NULL for no metadata */
  rw_bytes header;
  bool brief; /* it ends within seconds, so no certificate is renewed for it */
  /* Unless it is 0, the connection fails once the other host has left a segment unacknowledged for
   * this long. TCP's retransmissions back off, so after an outage a new connection is quicker. */
  rw_time user_timeout;
  const rw_credentials *credentials; /* for a brief call; NULL for the runtime's */
} rw_dial;

/* Each of these gives a stream to be started once and, after `closed`, released. The first makes a
 * connection of its own; the second takes over a call that a server has accepted. */
rw_stream *rw_stream_dial(const rw_runtime *runtime, const rw_dial *dial);
rw_stream *rw_stream_adopt(grpc_call *call);
void rw_stream_start(rw_stream *stream, const rw_stream_events *events, void *context);
/* The same, but nothing is read before rw_stream_read_on. */
void rw_stream_start_paused(rw_stream *stream, const rw_stream_events *events, void *context);
void rw_stream_release(rw_stream *stream);

/* gRPC takes one write at a time, and the polling thread learns of its end. With this, the writer
 * itself ends a small write that gRPC sends at once, so heartbeats leave however far that thread is
 * behind. It comes before the start. The stream must have no `written`, and must not be released
 * during a write. */
void rw_stream_write_without_polling(rw_stream *stream, const rw_runtime *runtime);

/* Callbacks for a second party, such as certificate renewal, beside the stream's owner. They run on
 * the polling thread. Each function may be NULL. */
typedef struct rw_stream_observer {
  /* A client has the server's initial metadata, which is empty if the call failed. */
  void (*opened)(struct rw_stream_observer *observer, grpc_call *call,
                 const grpc_metadata_array *metadata);
  /* The call is over, and the stream will close once nothing holds it open. */
  void (*ending)(struct rw_stream_observer *observer);
  /* Just before `closed`. */
  void (*gone)(struct rw_stream_observer *observer);
} rw_stream_observer;

/* These two come before the start. `key` is static, and a stream takes at most two headers. */
void rw_stream_observe(rw_stream *stream, rw_stream_observer *observer);
void rw_stream_add_header(rw_stream *stream, const char *key, rw_bytes value);

/* Takes over a server's stream that has not started, and ends it without reading from it: with
 * `reason`, or if that is NULL, with one empty message and OK. */
void rw_stream_dismiss(rw_stream *stream, const rw_error *reason);

/* Empty if there is no such key. */
upb_StringView rw_metadata_find(const grpc_metadata_array *metadata, const char *key);

/* The rest are safe from any thread and under any lock, and do nothing once the stream is closed.
 */

/* Queues `message`, and takes it over. */
void rw_stream_write(rw_stream *stream, grpc_byte_buffer *message);
/* Queues the bytes of `message`. NULL is one that could not be made, and cancels the stream. */
void rw_stream_send(rw_stream *stream, rw_buffer *message);

/* After the queued messages, a client ends its side, and a server ends the call with `failure`, or
 * with OK if that is NULL. */
void rw_stream_finish(rw_stream *stream, const rw_error *failure);
void rw_stream_cancel(rw_stream *stream);
/* Both ends see `reason`, and what is queued is dropped. */
void rw_stream_cancel_with(rw_stream *stream, const rw_error *reason);

/* Reads, after a paused start or after `received` has said not to. */
void rw_stream_read_on(rw_stream *stream);

/* Puts `closed` off until rw_stream_let_close, on the polling thread. False if it has come. */
bool rw_stream_hold_open(rw_stream *stream);
void rw_stream_let_close(rw_stream *stream);

/* Whether a client's stream that closed with `code` was rejected by the server, so that trying
 * again is pointless. */
bool rw_stream_was_rejected(rw_status code);

/* Whether gRPC's `details` of a failed connection show that the other host was reached. */
bool rw_stream_reached_host(const char *details);

/* The part of gRPC's `details` of a failed connection that a person can use. */
const char *rw_stream_failure_cause(const char *details);
