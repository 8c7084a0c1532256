/* The dispatcher. Requests from both services come here: each is matched to its function, queued,
 * run on the pool, and answered. */
#pragma once

#include <stdatomic.h>

#include "common/base/id_chain.h"
#include "common/base/map.h"
#include "common/base/mutex.h"
#include "common/link/frame.h"
#include "server/call_queue.h"
#include "server/server.h"

typedef struct rw_function {
  const char *name;      /* empty for the default handler */
  rw_handler_fn handler; /* NULL once it is unregistered */
  void *context;
  bool workers_only;
  bool internal; /* see rw_server_register_internal */
  size_t running;
} rw_function;

typedef struct rw_origin rw_origin;

/* All but `stage`, `ref` and `unref` are called with the server's lock. */
typedef struct rw_origin_methods {
  /* The call no longer waits in the queue. May be NULL. */
  void (*dequeued)(rw_origin *origin, const rw_call *call);
  /* Nobody waits for the call any more. May be NULL. */
  void (*forget)(rw_origin *origin, const rw_call *call);
  /* Whether so many replies wait to be sent that no further handler should run. May be NULL. */
  bool (*congested)(const rw_origin *origin);
  /* Queues the reply; or, unless `code` is RW_OK, the error whose message is `payload`. */
  void (*answer)(rw_origin *origin, const rw_call *call, rw_status code, rw_buffer *payload);
  /* Sends what has been queued, and releases the lock. */
  void (*flush_and_unlock)(rw_origin *origin);
  /* Sends what has been queued, and closes. */
  void (*close)(rw_origin *origin, const rw_error *reason);
  /* Without the lock: as rw_buffer_keep for a large reply, or a copy that is cheaper to send. May
   * be NULL. */
  rw_buffer *(*stage)(rw_origin *origin, rw_buffer *reply);
  void (*ref)(rw_origin *origin);
  void (*unref)(rw_origin *origin);
} rw_origin_methods;

/* A stream that requests arrive on: a peer's, or one unary call. */
struct rw_origin {
  const rw_origin_methods *methods;
  rw_server *server;
  rw_identity identity;
  rw_certificate_id certificate;
  char worker[RW_MAX_NAME + 1]; /* empty for a caller that is no member of the job */
  uint64_t incarnation;
  uint64_t max_request;
  uint64_t max_reply;
  LIST_ENTRY(rw_origin) origins;
  LIST_HEAD(, rw_call) calls;    /* those that the caller waits for */
  STAILQ_HEAD(, rw_task) parked; /* calls that found it congested */
  rw_id_table serial_chains;     /* see serial_queue.c */
  rw_call_queue *queues;         /* its own RW_QUEUES; NULL for a unary call */
};

struct rw_call {
  rw_origin *origin;
  rw_function *function;
  rw_buffer *request;
  rw_time deadline;
  rw_time arrival;     /* only with telemetry */
  uint32_t generation; /* a member's, when it made the call */
  rw_id_entry entry;   /* the origin's own */
  int64_t cost;        /* likewise */
  unsigned queue;      /* see rw_queue_of */
  enum {
    RW_CALL_UNQUEUED,
    RW_CALL_WAITING,
    RW_CALL_SUBMITTED
  } queue_state;              /* in its rw_call_queue */
  TAILQ_ENTRY(rw_call) order; /* likewise */
  struct {
    rw_id_chain_entry chain; /* its id is the key */
    bool chained;
    struct rw_serial_queue *queue; /* from the chain until its turn is over; or NULL */
    TAILQ_ENTRY(rw_call) order;
  } serial;
  rw_task task;
  LIST_ENTRY(rw_call) calls;
  /* Three holds keep a call alive. It is freed when all are false. */
  bool awaited;    /* the caller waits for its answer */
  bool in_pool;    /* queued, or its handler is running */
  bool in_handler; /* its handler has it, and has not ended it */
  bool dequeued;
  atomic_bool cancelled;
  char label[]; /* for the metrics and traces; empty if the caller gave none */
};

typedef enum rw_server_phase { RW_SERVING, RW_DRAINING, RW_STOPPED } rw_server_phase;

/* Its origins keep it alive, so that a call can be ended after rw_server_destroy. */
struct rw_server {
  rw_runtime *runtime; /* gone once the server is destroyed */
  bool owns_runtime;
  rw_trace *trace;       /* the runtime's */
  rw_listener *listener; /* NULL once stopped */
  rw_address_text address;
  atomic_size_t references;

  rw_mutex lock; /* guards the rest, and every origin and call */
  pthread_cond_t calls_changed;
  upb_Arena *arena; /* holds the functions */
  rw_map functions;
  rw_function send; /* RpcBaseService's echo */
  rw_server_phase phase;
  rw_error refusal; /* unless its code is RW_OK, why calls are refused */
  LIST_HEAD(, rw_origin) origins;
  size_t awaited;
  rw_id_table serial_queues;           /* by key */
  size_t queues_in_pool;               /* the rw_call_queues that have a call there */
  LIST_HEAD(, rw_call_queue) backlogs; /* the queues in which calls wait */
  rw_call_queue unary_queue;           /* for all stock clients together */
  int64_t unary_backlog;               /* bytes of stock clients' requests that wait for a slot */
  /* Of the job's own workers' calls: how many are awaited or in the pool, and how many came. */
  size_t busy;
  uint64_t received;
};

/* These need the server's lock. */

/* Lists the origin. `origin` holds a reference to the server, which its owner drops at last. */
void rw_origin_open(rw_origin *origin, const rw_origin_methods *methods, rw_server *server,
                    const rw_incoming *incoming);
/* The origin may be congested no longer. Each call that this lets run does the same for the next.
 */
void rw_origin_resume(rw_origin *origin);
/* Cancels its calls, and takes it off the list. */
void rw_origin_closed(rw_origin *origin);

/* Finds the reason to refuse a request of `size` bytes, or else, unless `*function` is set already,
 * the function of that name. */
RW_MUST_USE rw_status rw_dispatch_admit(const rw_origin *origin, upb_StringView name,
                                        const char *label, uint64_t size, rw_function **function,
                                        rw_error *error);

/* A call whose request is yet to arrive. */
rw_call *rw_dispatch_begin(rw_origin *origin, rw_function *function, const char *label,
                           rw_time deadline);
/* Takes over `request`; NULL means that there was no memory for it. */
void rw_dispatch_submit(rw_call *call, rw_buffer *request);

/* Ends the wait for an awaited call, which may free it: with `reason` as its answer, or with none
 * if that is NULL. */
void rw_dispatch_cancel(rw_call *call, const rw_error *reason);

/* An error's message as the payload of an answer. */
rw_buffer *rw_error_payload(const rw_error *error);
