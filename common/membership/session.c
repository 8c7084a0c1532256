/* Counts messages, and keeps those that are not confirmed. */
#include "common/membership/session.h"

#include "common/base/assert.h"
#include "common/base/memory.h"

void rw_session_init(rw_session *session) {
  *session = (rw_session){0};
  STAILQ_INIT(&session->kept);
}

static void drop_until(rw_session *session, uint64_t count) {
  RW_ASSERT(count <= session->sent);
  for (; session->confirmed < count; session->confirmed++) {
    rw_kept_message *first = STAILQ_FIRST(&session->kept);
    STAILQ_REMOVE_HEAD(&session->kept, next);
    session->kept_bytes -= rw_buffer_size(first->message);
    rw_buffer_unref(first->message);
    free(first);
  }
}

void rw_session_clear(rw_session *session) { drop_until(session, session->sent); }

const rw_kept_message *rw_session_keep(rw_session *session, rw_buffer *message) {
  rw_kept_message *kept = RW_NEW(rw_kept_message);
  kept->message = rw_buffer_ref(message);
  STAILQ_INSERT_TAIL(&session->kept, kept, next);
  session->kept_bytes += rw_buffer_size(message);
  session->sent++;
  return kept;
}

void rw_session_retract(rw_session *session, const rw_buffer *message) {
  RW_ASSERT(session->confirmed == 0 && session->sent > 0);
  rw_kept_message *kept = STAILQ_FIRST(&session->kept);
  while (kept->message != message) {
    kept = STAILQ_NEXT(kept, next);
  }
  STAILQ_REMOVE(&session->kept, kept, rw_kept_message, next);
  session->kept_bytes -= rw_buffer_size(message);
  rw_buffer_unref(kept->message);
  free(kept);
  session->sent--;
}

bool rw_session_confirm(rw_session *session, uint64_t count) {
  if (count < session->confirmed || count > session->sent) {
    return false;
  }
  drop_until(session, count);
  return true;
}

bool rw_session_receive(rw_session *session, size_t size) {
  session->received++;
  session->unreported_bytes += size;
  /* What a worker has not confirmed counts against its tenant's bytes in flight. */
  return session->unreported_bytes > 64 * RW_KIB;
}

uint64_t rw_session_report(rw_session *session) {
  session->unreported_bytes = 0;
  return session->received;
}
