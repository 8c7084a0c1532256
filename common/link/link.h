/* One end of the fast path: a writer and a reader on a transport. One write is under way at a time,
 * and whatever was queued meanwhile leaves in the next. So a lone call waits for no timer, and a
 * burst costs one write. */
#pragma once

#include <stdatomic.h>

#include "common/base/mutex.h"
#include "common/link/frame_reader.h"
#include "common/link/frame_writer.h"
#include "common/threads/pool.h"
#include "common/transport/bulk/bulk.h"

typedef struct rw_link rw_link;

typedef struct rw_link_events {
  /* Without the lock. Their context is the link. */
  rw_reader_events frames;
  /* With the lock: something has arrived. May be NULL. */
  void (*heard)(rw_link *link);
  /* With the lock: a write is about to start, so add what should leave in it. */
  void (*fill)(rw_link *link);
  /* With the lock: as in rw_transport_events. `resumed` may be NULL. */
  void (*interrupted)(rw_link *link, rw_status code, const char *details);
  void (*resumed)(rw_link *link);
  /* With the lock. The last event but `destroy`; it always comes. */
  void (*closed)(rw_link *link, rw_status code, const char *details);
  /* With or without the lock: free the structure that the link is part of. */
  void (*destroy)(rw_link *link);
} rw_link_events;

/* Embedded in its owner, and guarded by the owner's lock. */
struct rw_link {
  const rw_link_events *events;
  rw_transport *transport;
  rw_mutex *lock;
  rw_pool *pool;
  atomic_size_t references;
  rw_reader reader; /* only the transport's events touch it */
  rw_writer writer;
  rw_task deferred_flush;
  bool deferred;
  bool writing;
  bool interrupted;
  bool closed;
  bool read_failed; /* a frame was refused, so the rest cannot be read */
  rw_error *ending; /* why we end it; or NULL */
};

/* With the lock. Takes over `transport`. The link holds a reference to itself until `closed`. */
void rw_link_start(rw_link *link, rw_transport *transport, const rw_link_events *events,
                   rw_mutex *lock, rw_pool *pool);
void rw_link_ref(rw_link *link);
void rw_link_unref(rw_link *link);

/* With the lock, before any large payload: they go on bulk connections from now on, unless memory
 * is shared. */
void rw_link_use_bulk(rw_link *link, rw_bulk_options options);

/* With the lock. Starts a write unless one is under way. */
void rw_link_flush(rw_link *link);
/* The same, but it releases the lock before it writes, which can take long. */
void rw_link_flush_and_unlock(rw_link *link);
/* The same, unless rw_pool_defer knows that more frames will follow. */
void rw_link_flush_soon_and_unlock(rw_link *link, bool burst);

/* Without the lock. A copy of a large `payload` that this link can hand over in place, and that any
 * other sends as it would the original; or else what rw_buffer_keep gives. */
rw_buffer *rw_link_stage(rw_link *link, rw_buffer *payload);

/* With the lock. Closes after the frames that are queued, telling the other end `reason`. */
void rw_link_finish(rw_link *link, const rw_error *reason);
/* With the lock. Closes at once, and reads no queued payload any more. */
void rw_link_abort(rw_link *link);
