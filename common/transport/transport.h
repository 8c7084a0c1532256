/* What carries frames between two workers: a reliable, ordered pipe of bytes in each direction. */
#pragma once

#include <rankwire/buffer.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { RW_BATCH_PIECES = 64 };

/* The bytes of one write: `frames`, then `pieces`, which lie in `payload`. */
typedef struct rw_batch {
  rw_buffer *frames;
  rw_buffer *payload;
  size_t piece_count;
  rw_bytes pieces[RW_BATCH_PIECES];
} rw_batch;

/* These run one at a time, with no lock held, and never inside a function of rw_transport. */
typedef struct rw_transport_events {
  /* Borrowed bytes, cut anywhere. */
  void (*received)(void *context, const uint8_t *data, size_t size);
  /* All that has arrived so far has been given to `received`. */
  void (*caught_up)(void *context);
  void (*written)(void *context);
  /* The last event; it always comes. */
  void (*closed)(void *context, rw_status code, const char *details);
  /* Only in a session: its stream has broken, or an attempt at a new one has failed; and a new one
   * carries it on. These two may run beside the events of shared memory, but a caller has received
   * all that was written before its `interrupted`. */
  void (*interrupted)(void *context, rw_status code, const char *details);
  void (*resumed)(void *context);
} rw_transport_events;

/* Safe from any thread. Between `closed` and `destroy` the others do nothing. */
typedef struct rw_transport rw_transport;
typedef struct rw_transport_methods {
  void (*start)(rw_transport *transport, const rw_transport_events *events, void *context);
  /* Takes references of its own. Returns true if it is done at once; otherwise no other write
   * starts before `written`. */
  bool (*write)(rw_transport *transport, const rw_batch *batch);
  /* Closes after what has been written, telling the other end `reason`. */
  void (*finish)(rw_transport *transport, const rw_error *reason);
  /* Closes at once. */
  void (*abort)(rw_transport *transport);
  void (*destroy)(rw_transport *transport);
  /* While it is `shared`: where large payloads can be handed over in place. */
  struct rw_shm_segment *(*segment)(rw_transport *transport);
} rw_transport_methods;

struct rw_transport {
  const rw_transport_methods *methods;
  atomic_bool shared; /* it is shared memory, from before its first bytes arrive */
  struct rw_bulk
      *bulk; /* carries the large payloads, once both ends have agreed on that; or NULL */
};

static inline struct rw_bulk *rw_transport_bulk(const rw_transport *transport) {
  return transport == NULL ? NULL : transport->bulk;
}

static inline struct rw_shm_segment *rw_transport_shm(rw_transport *transport) {
  return transport != NULL && transport->shared ? transport->methods->segment(transport) : NULL;
}
