/* A call stays in its caller's chain until its request and all before it have come. Only then does
 * it join its key's queue. So a large request that is under way holds back no other caller. */
#include "server/serial_queue.h"

#include "common/base/memory.h"

/* It exists while it has a call. The first has the turn. */
typedef struct rw_serial_queue {
  rw_id_entry entry;
  TAILQ_HEAD(, rw_call) calls;
} rw_serial_queue;

void rw_serial_join(rw_call *call, uint64_t key) {
  call->serial.chain.entry.id = key;
  call->serial.chained = true;
  rw_id_chain_append(&call->origin->serial_chains, &call->serial.chain);
}

/* Returns the call that this makes the first of the chain; or NULL. */
static rw_call *unchain(rw_call *call) {
  call->serial.chained = false;
  rw_id_chain_entry *first = rw_id_chain_remove(&call->origin->serial_chains, &call->serial.chain);
  return first == NULL ? NULL : RW_CONTAINER(first, rw_call, serial.chain);
}

static rw_serial_queue *open_queue(rw_server *server, uint64_t key) {
  rw_id_entry *found = rw_id_table_find(&server->serial_queues, key);
  if (found != NULL) {
    return RW_CONTAINER(found, rw_serial_queue, entry);
  }
  rw_serial_queue *queue = RW_NEW(rw_serial_queue);
  queue->entry.id = key;
  TAILQ_INIT(&queue->calls);
  rw_id_table_insert(&server->serial_queues, &queue->entry);
  return queue;
}

/* Queues the calls of a chain, from its `first` on, as far as their requests have come. Returns
 * `first` if that has the turn. */
static rw_call *queue_arrived(rw_call *first) {
  if (first == NULL || first->request == NULL) {
    return NULL;
  }
  rw_serial_queue *queue = open_queue(first->origin->server, first->serial.chain.entry.id);
  for (rw_call *call = first; call != NULL && call->request != NULL; call = unchain(call)) {
    call->serial.queue = queue;
    TAILQ_INSERT_TAIL(&queue->calls, call, serial.order);
  }
  return TAILQ_FIRST(&queue->calls) == first ? first : NULL;
}

rw_call *rw_serial_arrive(rw_call *call) {
  if (!call->serial.chained) {
    return call;
  }
  return call->serial.chain.earlier == NULL ? queue_arrived(call) : NULL;
}

bool rw_serial_is_waiting(const rw_call *call) {
  return call->serial.chained ||
         (call->serial.queue != NULL && TAILQ_FIRST(&call->serial.queue->calls) != call);
}

rw_call *rw_serial_leave(rw_call *call) {
  rw_serial_queue *queue = call->serial.queue;
  if (queue == NULL) {
    return call->serial.chained ? queue_arrived(unchain(call)) : NULL;
  }
  bool had_turn = TAILQ_FIRST(&queue->calls) == call;
  call->serial.queue = NULL;
  TAILQ_REMOVE(&queue->calls, call, serial.order);
  if (!TAILQ_EMPTY(&queue->calls)) {
    return had_turn ? TAILQ_FIRST(&queue->calls) : NULL;
  }
  rw_id_table_remove(&call->origin->server->serial_queues, &queue->entry);
  free(queue);
  return NULL;
}
