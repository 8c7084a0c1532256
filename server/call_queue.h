/* Back-pressure for handlers that hold no slot: those that wait inside Rankwire, and those that
 * have returned and kept their call. A caller's requests wait here, in order, until they may go to
 * the pool. Its credit does not return meanwhile, so it soon stops sending.
 *
 * There is a queue for each caller, depth and lane, and one that has no call open always lets the
 * next in. So neither a nested call nor another caller's waits for a full one.
 * Every function needs the server's lock. */
#pragma once

#include <rankwire/server.h>
#include <sys/queue.h>

typedef struct rw_call_queue {
  TAILQ_HEAD(, rw_call) waiting;
  LIST_ENTRY(rw_call_queue) backlogs; /* while any is waiting */
  size_t in_pool; /* submitted to the pool, and their handlers have not returned */
  size_t open;    /* submitted, and not yet freed */
  uint64_t open_bytes;
} rw_call_queue;

void rw_call_queues_init(rw_call_queue *queues, size_t count);

/* The queue of a call's origin, depth and lane. It lives as long as that origin. */
rw_call_queue *rw_call_queue_of(const rw_call *call);

void rw_call_queue_push(rw_call *call);
/* Takes a call off its queue, and returns whether it was waiting there. */
bool rw_call_queue_withdraw(rw_call *call);
/* The next call that may go to the pool now; or NULL. */
rw_call *rw_call_queue_pop(rw_call_queue *queue);

/* The task of a call that was popped has ended. Returns whether other queues may have room now. */
bool rw_call_queue_task_ended(const rw_call *call);
/* A call is about to be freed. */
void rw_call_queue_call_ended(const rw_call *call);
