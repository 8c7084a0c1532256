/* Holds a leader's output, but for heartbeats, until the next batch is committed in etcd. So no
 * worker hears of a change that a takeover could undo, or from a leader that has been deposed. */
#include "coordinator/service/coordinator_internal.h"

typedef struct rw_held {
  STAILQ_ENTRY(rw_held) next;
  uint64_t batch;
  rw_buffer *message; /* NULL for the end of the call */
  rw_error *failure;
} rw_held;

bool rw_commit_queue_hold(rw_worker_stream *to, rw_buffer *message, const rw_error *failure) {
  RW_ASSERT_HELD(&to->coordinator->lock);
  rw_failover *failover = to->coordinator->failover;
  if (failover == NULL || !failover->is_leader) {
    return false;
  }
  rw_held *held = RW_NEW(rw_held);
  held->batch = failover->batches + 1;
  held->message = message == NULL ? NULL : rw_buffer_ref(message);
  if (failure != NULL) {
    held->failure = RW_NEW(rw_error);
    *held->failure = *failure;
  }
  if (STAILQ_EMPTY(&to->held)) {
    TAILQ_INSERT_TAIL(&failover->awaiting_commit, to, awaiting_commit);
  }
  STAILQ_INSERT_TAIL(&to->held, held, next);
  if (!failover->awaited) {
    failover->awaited = true;
    pthread_cond_signal(&failover->work);
  }
  return true;
}

static void take_held(rw_worker_stream *to, uint64_t batch, bool deliver) {
  RW_ASSERT_HELD(&to->coordinator->lock);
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
      TAILQ_REMOVE(&to->coordinator->failover->awaiting_commit, to, awaiting_commit);
    }
  }
}

void rw_commit_queue_release(rw_failover *failover) {
  TAILQ_EACH_SAFE (each, &failover->awaiting_commit, awaiting_commit) {
    take_held(each, failover->batches, true);
  }
}

void rw_commit_queue_forget(rw_worker_stream *to) { take_held(to, UINT64_MAX, false); }
