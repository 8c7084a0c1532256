/* Decides when a queued request may go to the pool. */
#include "server/call_queue.h"

#include "common/base/memory.h"
#include "server/services.h"

/* How many handlers beyond `threads` may be waiting, each on a thread. The queues that have calls
 * in the pool share that number equally. */
enum { MAX_WAITING_HANDLERS = 256 };

/* What a small call is taken to hold while it is open, such as a coroutine and its frames. */
static const uint64_t least_charge = 16 * RW_KIB;

static uint64_t charge(const rw_call *call) { return RW_MAX((uint64_t)call->cost, least_charge); }

void rw_call_queues_init(rw_call_queue *queues, size_t count) {
  for (size_t i = 0; i < count; i++) {
    TAILQ_INIT(&queues[i].waiting);
  }
}

rw_call_queue *rw_call_queue_of(const rw_call *call) {
  const rw_origin *origin = call->origin;
  return origin->queues != NULL ? &origin->queues[call->queue] : &origin->server->unary_queue;
}

void rw_call_queue_push(rw_call *call) {
  RW_ASSERT(call->queue_state == RW_CALL_UNQUEUED);
  rw_call_queue *queue = rw_call_queue_of(call);
  if (TAILQ_EMPTY(&queue->waiting)) {
    LIST_INSERT_HEAD(&call->origin->server->backlogs, queue, backlogs);
  }
  call->queue_state = RW_CALL_WAITING;
  TAILQ_INSERT_TAIL(&queue->waiting, call, order);
}

bool rw_call_queue_withdraw(rw_call *call) {
  if (call->queue_state != RW_CALL_WAITING) {
    return false;
  }
  rw_call_queue *queue = rw_call_queue_of(call);
  call->queue_state = RW_CALL_UNQUEUED;
  TAILQ_REMOVE(&queue->waiting, call, order);
  if (TAILQ_EMPTY(&queue->waiting)) {
    LIST_REMOVE(queue, backlogs);
  }
  return true;
}

static size_t most_in_pool(const rw_server *server) {
  return (size_t)server->runtime->settings.threads + MAX_WAITING_HANDLERS;
}

static bool has_room(const rw_call_queue *queue, const rw_server *server) {
  const rw_settings *settings = &server->runtime->settings;
  size_t threads = (size_t)settings->threads;
  return queue->in_pool * server->queues_in_pool < most_in_pool(server) &&
         (queue->open < threads || queue->open_bytes < RW_BACKLOG_WINDOWS * settings->queue_bytes);
}

rw_call *rw_call_queue_pop(rw_call_queue *queue) {
  rw_call *call = TAILQ_FIRST(&queue->waiting);
  if (call == NULL ||
      (rw_queue_depth(call->queue) < RW_MAX_DEPTH && !has_room(queue, call->origin->server))) {
    return NULL;
  }
  rw_call_queue_withdraw(call);
  call->queue_state = RW_CALL_SUBMITTED;
  call->origin->server->queues_in_pool += queue->in_pool++ == 0;
  queue->open++;
  queue->open_bytes += charge(call);
  return call;
}

bool rw_call_queue_task_ended(const rw_call *call) {
  RW_ASSERT(call->queue_state == RW_CALL_SUBMITTED);
  rw_server *server = call->origin->server;
  if (--rw_call_queue_of(call)->in_pool > 0) {
    return false;
  }
  server->queues_in_pool--;
  /* Among more queues than that, each one's share is a single call either way. */
  return !LIST_EMPTY(&server->backlogs) && server->queues_in_pool < most_in_pool(server);
}

void rw_call_queue_call_ended(const rw_call *call) {
  if (call->queue_state == RW_CALL_SUBMITTED) {
    rw_call_queue *queue = rw_call_queue_of(call);
    queue->open--;
    queue->open_bytes -= charge(call);
  }
}
