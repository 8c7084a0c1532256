/* A leader says nothing that a takeover could make untrue, or that it has no right to say any more.
 * So all but its heartbeats wait for the commit of the next batch. */
#include "common/base/memory.h"
#include "coordinator/service/state.h"

typedef struct rw_held {
  STAILQ_ENTRY(rw_held) next;
  uint64_t batch;
  rw_buffer *message; /* NULL for the end of the call */
  rw_error *failure;
} rw_held;

bool rw_commit_queue_hold(rw_worker_stream *to, rw_buffer *message, const rw_error *failure) {
  rw_change_log *change_log = to->coordinator->change_log;
  if (change_log == NULL || !change_log->leading) {
    return false;
  }
  rw_held *held = RW_NEW(rw_held);
  held->batch = change_log->batches + 1;
  held->message = message == NULL ? NULL : rw_buffer_ref(message);
  if (failure != NULL) {
    held->failure = RW_NEW(rw_error);
    *held->failure = *failure;
  }
  if (STAILQ_EMPTY(&to->held)) {
    TAILQ_INSERT_TAIL(&change_log->gated, to, gated);
  }
  STAILQ_INSERT_TAIL(&to->held, held, next);
  if (!change_log->awaited) {
    change_log->awaited = true;
    pthread_cond_signal(&change_log->work);
  }
  return true;
}

static void take_held(rw_worker_stream *to, uint64_t batch, bool deliver) {
  rw_held *held = NULL;
  while ((held = STAILQ_FIRST(&to->held)) != NULL && held->batch <= batch) {
    STAILQ_REMOVE_HEAD(&to->held, next);
    if (deliver && held->message != NULL) {
      rw_worker_stream_send_now(to, held->message);
    } else if (deliver) {
      rw_stream_finish(to->stream, held->failure);
    }
    rw_buffer_unref(held->message);
    free(held->failure);
    free(held);
    if (STAILQ_EMPTY(&to->held)) {
      TAILQ_REMOVE(&to->coordinator->change_log->gated, to, gated);
    }
  }
}

void rw_commit_queue_release(rw_change_log *change_log) {
  for (rw_worker_stream *each = TAILQ_FIRST(&change_log->gated); each != NULL;) {
    rw_worker_stream *following = TAILQ_NEXT(each, gated);
    take_held(each, change_log->batches, true);
    each = following;
  }
}

void rw_commit_queue_forget(rw_worker_stream *to) { take_held(to, UINT64_MAX, false); }
