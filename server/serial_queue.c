/* The queue of each serial key that has a call. */
#include "server/serial_queue.h"

#include "common/base/memory.h"

typedef struct rw_serial_queue {
  rw_id_entry entry;
  rw_call *current; /* it has the turn, and is not in `waiting` */
  TAILQ_HEAD(, rw_call) waiting;
} rw_serial_queue;

void rw_serial_join(rw_call *call, uint64_t key) {
  rw_id_table *queues = &call->origin->server->serial_queues;
  rw_id_entry *found = rw_id_table_find(queues, key);
  call->serial =
      found == NULL ? RW_NEW(rw_serial_queue) : RW_CONTAINER(found, rw_serial_queue, entry);
  if (found == NULL) {
    call->serial->entry.id = key;
    TAILQ_INIT(&call->serial->waiting);
    rw_id_table_insert(queues, &call->serial->entry);
  }
  TAILQ_INSERT_TAIL(&call->serial->waiting, call, serial_order);
}

/* A large request that is still arriving holds back its own caller's calls, and no other's. */
rw_call *rw_serial_next(rw_serial_queue *queue) {
  rw_call *call = queue->current == NULL ? TAILQ_FIRST(&queue->waiting) : NULL;
  uint64_t search = call == NULL ? 0 : ++call->origin->server->serial_searches;
  for (; call != NULL; call = TAILQ_NEXT(call, serial_order)) {
    if (call->request == NULL) {
      call->origin->held_in_search = search;
    } else if (call->origin->held_in_search != search) {
      TAILQ_REMOVE(&queue->waiting, call, serial_order);
      queue->current = call;
      break;
    }
  }
  return call;
}

bool rw_serial_is_waiting(const rw_call *call) {
  return call->serial != NULL && call->serial->current != call;
}

rw_call *rw_serial_leave(rw_call *call) {
  rw_serial_queue *queue = call->serial;
  if (queue == NULL) {
    return NULL;
  }
  call->serial = NULL;
  if (queue->current == call) {
    queue->current = NULL;
  } else {
    TAILQ_REMOVE(&queue->waiting, call, serial_order);
  }
  if (queue->current != NULL || !TAILQ_EMPTY(&queue->waiting)) {
    return rw_serial_next(queue);
  }
  rw_id_table_remove(&call->origin->server->serial_queues, &queue->entry);
  free(queue);
  return NULL;
}
