/* One end of a conversation that outlives the streams that carry it: between a worker and its
 * coordinator, two workers, or two launchers. Each end counts the messages that it receives, and
 * keeps those that it sent until the other's count covers them. After a reconnect it sends the rest
 * again, so every message arrives once and in order. No I/O and no lock. */
#pragma once

#include <rankwire/buffer.h>
#include <stdbool.h>
#include <sys/queue.h>

typedef struct rw_kept_message {
  STAILQ_ENTRY(rw_kept_message) next;
  rw_buffer *message;
} rw_kept_message;

typedef struct rw_session {
  STAILQ_HEAD(, rw_kept_message) kept;
  uint64_t sent;
  uint64_t confirmed;
  uint64_t received;
  size_t kept_bytes;
  size_t unreported_bytes;
} rw_session;

void rw_session_init(rw_session *session);
/* Frees the kept messages. */
void rw_session_clear(rw_session *session);

/* Counts a message as sent, and keeps a reference. */
const rw_kept_message *rw_session_keep(rw_session *session, rw_buffer *message);

/* Forgets a kept message, of which none can have been sent yet. */
void rw_session_retract(rw_session *session, const rw_buffer *message);

/* Takes the other end's count. False if that cannot be true. */
RW_MUST_USE bool rw_session_confirm(rw_session *session, uint64_t count);

/* Counts a message as received. True if the other end now keeps so much for us that it should be
 * told without waiting for the next heartbeat. */
bool rw_session_receive(rw_session *session, size_t size);

/* The count to tell the other end. */
uint64_t rw_session_report(rw_session *session);
