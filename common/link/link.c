/* Feeds a transport's bytes to the frame reader, and the frame writer's batches to the transport.
 */
#include "common/link/link.h"

#include "common/transport/shm/segment.h"

void rw_link_ref(rw_link *link) { link->references++; }

void rw_link_unref(rw_link *link) {
  if (--link->references == 0) {
    link->transport->methods->destroy(link->transport);
    free(link->ending);
    link->events->destroy(link);
  }
}

/* A transport reads a chunk whenever its peer lets it, which may be long after the call has timed
 * out. So it gets a copy of memory that does not last that long. */
static bool copy_chunk(rw_batch *batch) {
  rw_buffer *copy = rw_buffer_concatenate(batch->pieces, batch->piece_count);
  if (copy == NULL) {
    return false;
  }
  rw_buffer_unref(batch->payload);
  batch->payload = copy;
  batch->pieces[0] = rw_buffer_segment(copy, 0);
  batch->piece_count = 1;
  return true;
}

static void release_batch(const rw_batch *batch) {
  rw_buffer_unref(batch->frames);
  rw_buffer_unref(batch->payload);
}

static bool prepare_write(rw_link *link, rw_batch *batch) {
  RW_ASSERT_HELD(link->lock);
  if (link->writing || link->closed) {
    return false;
  }
  if (link->ending == NULL) {
    link->events->fill(link);
  }
  link->writing = rw_writer_take(&link->writer, batch);
  if (link->writing && rw_buffer_lifetime(batch->payload) == RW_UNTIL_COMPLETED &&
      !copy_chunk(batch)) {
    release_batch(batch);
    rw_link_abort(link);
    return false; /* It counts as writing until it has closed, so nothing follows the gap. */
  }
  if (!link->writing && link->ending != NULL && rw_writer_is_confirmed(&link->writer)) {
    link->transport->methods->finish(link->transport, link->ending);
  }
  return link->writing;
}

static bool write_batch(rw_link *link, const rw_batch *batch) {
  bool done = link->transport->methods->write(link->transport, batch);
  release_batch(batch);
  return done;
}

static rw_bulk_connection *dispatch_bulk(const rw_link *link, bool can_send) {
  return link->transport->bulk == NULL ? NULL : rw_bulk_dispatch(link->transport->bulk, can_send);
}

void rw_link_flush(rw_link *link) {
  rw_batch batch;
  while (prepare_write(link, &batch) && write_batch(link, &batch)) {
    link->writing = false;
  }
  dispatch_bulk(link, false);
}

void rw_link_flush_and_unlock(rw_link *link) {
  rw_batch batch;
  bool shared = link->transport->shared;
  if (shared) {
    rw_link_flush(link); /* a copy costs less than taking the lock again */
  }
  if (shared || !prepare_write(link, &batch)) {
    rw_unlock(link->lock);
    return;
  }
  rw_bulk_connection *connection = dispatch_bulk(link, true);
  rw_link_ref(link);
  rw_unlock(link->lock);
  write_batch(link, &batch);
  if (connection != NULL) {
    rw_bulk_send_on(connection);
  }
  rw_link_unref(link);
}

static void flush_deferred(rw_task *task) {
  rw_link *link = RW_CONTAINER(task, rw_link, deferred_flush);
  rw_lock(link->lock);
  link->deferred = false;
  rw_link_flush_and_unlock(link);
  rw_link_unref(link);
}

void rw_link_flush_soon_and_unlock(rw_link *link, bool burst) {
  RW_ASSERT_HELD(link->lock);
  if (!link->deferred && !link->writing && !link->closed && !link->transport->shared &&
      rw_pool_defer(link->pool, &link->deferred_flush, burst)) {
    link->deferred = true;
    rw_link_ref(link);
  }
  if (link->deferred) {
    rw_unlock(link->lock);
  } else {
    rw_link_flush_and_unlock(link);
  }
}

void rw_link_finish(rw_link *link, const rw_error *reason) {
  RW_ASSERT_HELD(link->lock);
  if (link->ending == NULL) {
    link->ending = RW_NEW(rw_error);
    *link->ending = *reason;
    (link->interrupted ? rw_link_abort : rw_link_flush)(link);
  }
}

rw_buffer *rw_link_stage(rw_link *link, rw_buffer *payload) {
  rw_shm_segment *segment = rw_transport_shm(link->transport);
  rw_buffer *staged = segment == NULL ? NULL : rw_shm_stage(segment, payload);
  return staged != NULL ? staged : rw_buffer_keep(payload);
}

void rw_link_abort(rw_link *link) {
  RW_ASSERT_HELD(link->lock);
  rw_writer_clear(&link->writer);
  link->transport->methods->abort(link->transport);
}

static void on_received(void *context, const uint8_t *data, size_t size) {
  rw_link *link = context;
  rw_error error;
  if (!link->read_failed && rw_reader_feed(&link->reader, data, size, &error) != RW_OK) {
    link->read_failed = true;
    rw_lock(link->lock);
    rw_writer_clear(&link->writer);
    rw_link_finish(link, &error);
    rw_unlock(link->lock);
  }
}

static void on_caught_up(void *context) {
  rw_link *link = context;
  rw_lock(link->lock);
  if (link->events->heard != NULL && !link->read_failed) {
    link->events->heard(link);
  }
  rw_link_flush_and_unlock(link);
}

static void on_written(void *context) {
  rw_link *link = context;
  rw_lock(link->lock);
  link->writing = false;
  rw_link_flush_and_unlock(link);
}

static void set_interrupted(rw_link *link, bool interrupted) {
  link->interrupted = interrupted;
  if (link->transport->bulk != NULL) {
    rw_bulk_pause(link->transport->bulk, interrupted);
  }
}

static void on_interrupted(void *context, rw_status code, const char *details) {
  rw_link *link = context;
  rw_lock(link->lock);
  set_interrupted(link, true);
  if (link->ending != NULL) {
    rw_link_abort(link);
  } else {
    link->events->interrupted(link, code, details);
  }
  rw_unlock(link->lock);
}

static void on_resumed(void *context) {
  rw_link *link = context;
  rw_lock(link->lock);
  set_interrupted(link, false);
  if (link->events->resumed != NULL) {
    link->events->resumed(link);
  }
  rw_link_flush_and_unlock(link);
}

static void flush_for_bulk(void *context) {
  rw_link *link = context;
  rw_lock(link->lock);
  rw_link_flush_and_unlock(link);
}

void rw_link_use_bulk(rw_link *link, rw_bulk_options options) {
  RW_ASSERT_HELD(link->lock);
  if (!link->transport->shared && link->transport->bulk == NULL) {
    rw_bulk_events events = {link->events->frames.arrived, flush_for_bulk};
    link->transport->bulk = rw_bulk_create(options, events, link);
  }
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_link *link = context;
  rw_bulk *bulk = link->transport->bulk;
  rw_reader_clear(&link->reader);
  if (bulk != NULL) {
    rw_bulk_stop(bulk);
  }
  rw_lock(link->lock);
  link->closed = true;
  rw_writer_clear(&link->writer);
  if (bulk != NULL) {
    link->transport->bulk = NULL;
    rw_bulk_destroy(bulk);
  }
  if (link->ending != NULL) {
    link->events->closed(link, link->ending->code, link->ending->message);
  } else {
    link->events->closed(link, code, details);
  }
  rw_unlock(link->lock);
  rw_link_unref(link);
}

void rw_link_start(rw_link *link, rw_transport *transport, const rw_link_events *events,
                   rw_mutex *lock, rw_pool *pool) {
  static const rw_transport_events transport_events = {on_received, on_caught_up,   on_written,
                                                       on_closed,   on_interrupted, on_resumed};
  *link = (rw_link){.events = events,
                    .transport = transport,
                    .lock = lock,
                    .pool = pool,
                    .deferred_flush.run = flush_deferred,
                    .references = 1};
  rw_reader_init(&link->reader, &events->frames, link);
  rw_writer_init(&link->writer);
  link->reader.transport = transport;
  link->writer.transport = transport;
  transport->methods->start(transport, &transport_events, link);
}
