/* The connections of one rw_bulk: the offer, how many to dial and when, and when to stop relying on
 * them. */
#include <openssl/rand.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/transport/bulk/state.h"

/* While there are transfers, a tick confirms what has arrived, and looks after the connections. */
static const rw_time tick_period = 20 * RW_MILLISECOND;
enum { TICKS_A_SECOND = 50 };

/* A path may swallow chunks without breaking. So when nothing of the oldest transfer has been
 * confirmed for this long, the connections are closed, and for twice as long the stream carries
 * what we send. */
enum { STALL_TICKS = 5 * TICKS_A_SECOND };

/* The caller closes connections that it has not needed for this long. */
static const rw_time idle_lifetime = 60 * RW_SECOND;

/* It doubles with each failure, up to about a minute. */
static const rw_time first_backoff = 25 * RW_MILLISECOND;
enum { MAX_DOUBLINGS = 11 };
/* After this long without a failure, it starts again from the first. */
static const rw_time failure_memory = 10 * RW_SECOND;

/* One more connection for each 2 MiB under way. Even with few cores there may be this many, since
 * the kernel lets one connection have only a few MiB in flight. */
enum { CHUNKS_A_STRIPE = 2 * RW_MIB / RW_BULK_CHUNK_SIZE, MIN_STRIPE_LIMIT = 4 };

/* It bounds the lists of transfers, which are searched from the front. */
static const size_t max_window = 128 * RW_MIB;

static int stripes_for(const rw_bulk *bulk, size_t chunks) {
  size_t limit = (size_t)RW_MAX(bulk->poller->cores, MIN_STRIPE_LIMIT);
  return (int)RW_MIN((chunks + CHUNKS_A_STRIPE - 1) / CHUNKS_A_STRIPE, limit);
}

static size_t chunks_left(const rw_bulk_transfers *list) {
  size_t chunks = 0;
  TAILQ_EACH (transfer, list, order) {
    chunks += transfer->chunks - transfer->next;
  }
  return chunks;
}

bool rw_bulk_uses_connections(const rw_bulk *bulk) {
  return bulk->open_connections > 0 && bulk->ticks_on_stream == 0;
}

void rw_bulk_wake_senders(rw_bulk *bulk) {
  int wanted = stripes_for(bulk, chunks_left(&bulk->outgoing));
  LIST_EACH (connection, &bulk->connections, order) {
    if (connection->open && !connection->flushing && wanted-- > 0) {
      rw_bulk_connection_arm(connection);
    }
  }
}

/* Waking a thread, whose core must then fetch the payload, makes a short transfer half as long
 * again. But where several are under way, the threads encrypt them side by side. */
rw_bulk_connection *rw_bulk_dispatch(rw_bulk *bulk, bool can_send) {
  if (!bulk->undispatched) {
    return NULL;
  }
  bulk->undispatched = false;
  rw_lock(&bulk->poller->lock);
  bool alone = can_send && bulk->poller->sending == 1 &&
               bulk->unconfirmed_chunks <= CHUNKS_A_STRIPE &&
               TAILQ_FIRST(&bulk->outgoing) == TAILQ_LAST(&bulk->outgoing, rw_bulk_transfers);
  rw_bulk_connection *idle = alone ? LIST_FIRST(&bulk->connections) : NULL;
  while (idle != NULL && (!idle->open || idle->running || idle->flushing)) {
    idle = LIST_NEXT(idle, order);
  }
  if (idle != NULL) {
    idle->running = true;
  } else {
    rw_bulk_wake_senders(bulk);
  }
  rw_unlock(&bulk->poller->lock);
  return idle;
}

static void close_connections(rw_bulk *bulk) {
  LIST_EACH_SAFE (connection, &bulk->connections, order) {
    rw_bulk_connection_close(connection, NULL);
  }
}

void rw_bulk_connected(rw_bulk *bulk) {
  if (bulk->open_connections++ == 0 && !bulk->serving) {
    rw_log(RW_LOG_DEBUG, "made a bulk connection to %s", rw_address_format(&bulk->server).text);
  }
  bulk->problem[0] = '\0';
}

void rw_bulk_disconnected(rw_bulk *bulk, bool was_open, const char *cause) {
  if (was_open) {
    bulk->open_connections--;
    rw_bulk_rewind(bulk);
  }
  if (cause == NULL || bulk->serving) {
    return;
  }
  rw_time now = rw_now();
  if (now >= bulk->retry_at) {
    bulk->failures = now - bulk->retry_at > failure_memory && was_open
                         ? 0
                         : RW_MIN(bulk->failures + 1, MAX_DOUBLINGS);
    bulk->retry_at = now + (first_backoff << bulk->failures);
  }
  if (!was_open && bulk->open_connections == 0) {
    rw_log_level level = bulk->problem[0] == '\0' ? RW_LOG_INFO : RW_LOG_DEBUG;
    (void)snprintf(bulk->problem, sizeof bulk->problem, "cannot connect to %.64s: %.72s",
                   rw_address_format(&bulk->server).text, cause);
    rw_log(level, "large payloads go on the stream, which is slower: %s", bulk->problem);
  }
}

/* Until one connection has been made, there is one attempt at a time. */
static void dial_if_due(rw_bulk *bulk) {
  if (bulk->serving || !bulk->has_key || bulk->paused || bulk->stopped) {
    return;
  }
  int missing = stripes_for(bulk, RW_MAX(bulk->unconfirmed_chunks, chunks_left(&bulk->incoming)));
  missing = bulk->problem[0] != '\0' ? RW_MIN(missing, 1) : missing;
  LIST_EACH (connection, &bulk->connections, order) {
    missing--;
  }
  for (rw_error error; missing > 0 && rw_now() >= bulk->retry_at; missing--) {
    if (rw_bulk_connection_dial(bulk, &error) != RW_OK) {
      rw_bulk_disconnected(bulk, false, error.message);
    }
  }
}

bool rw_bulk_make_offer(rw_bulk *bulk, rw_bulk_message *message) {
  if (!bulk->serving || bulk->has_key || rw_now() < bulk->retry_at) {
    return false;
  }
  bulk->retry_at = rw_after(RW_SECOND);
  if (!rw_bulk_poller_listen(bulk->poller) ||
      RAND_priv_bytes((unsigned char *)&bulk->psk, sizeof bulk->psk) != 1) {
    return false;
  }
  *message = (rw_bulk_message){RW_BULK_OFFER, bulk->poller->claim.address.port,
                               rw_buffer_copy(&bulk->psk, sizeof bulk->psk)};
  bulk->has_key = message->body != NULL;
  if (bulk->has_key) {
    rw_map_put(&bulk->poller->by_identity, (rw_key){bulk->psk.identity, sizeof bulk->psk.identity},
               bulk);
  }
  return bulk->has_key;
}

bool rw_bulk_take_offer(rw_bulk *bulk, uint64_t port, rw_bytes body) {
  if (bulk->serving || bulk->has_key || port == 0 || port > UINT16_MAX ||
      body.size != sizeof bulk->psk) {
    return false;
  }
  memcpy(&bulk->psk, body.data, body.size);
  bulk->has_key = true;
  bulk->server.port = (uint16_t)port;
  dial_if_due(bulk);
  return true;
}

static void check_progress(rw_bulk *bulk) {
  /* It adds up over transfers, since each may be abandoned before the limit. */
  bulk->ticks_unconfirmed =
      rw_bulk_uses_connections(bulk) ? bulk->ticks_unconfirmed + rw_bulk_is_sending(bulk) : 0;
  if (bulk->ticks_unconfirmed > STALL_TICKS) {
    rw_log(RW_LOG_INFO, "bulk connections have stalled: large payloads go on the stream for now");
    bulk->ticks_on_stream = 2 * STALL_TICKS;
    close_connections(bulk);
  } else if (bulk->ticks_on_stream > 0) {
    if (--bulk->ticks_on_stream == 0) {
      rw_bulk_wake_senders(bulk);
    }
  }
}

static void tick(rw_timer *timer) {
  rw_bulk *bulk = RW_CONTAINER(timer, rw_bulk, timer);
  rw_lock(&bulk->poller->lock);
  bool was_active = bulk->active;
  bulk->active = !TAILQ_EMPTY(&bulk->outgoing) || !TAILQ_EMPTY(&bulk->incoming);
  bool flush = bulk->active && !bulk->stopped;
  if (flush) {
    bulk->confirmation_due = true;
    if (rw_now() >= bulk->next_tick) { /* or else it has come early, to confirm */
      bulk->next_tick = rw_after(tick_period);
      check_progress(bulk);
    }
    dial_if_due(bulk);
    rw_timer_start(bulk->poller->timers, timer, bulk->next_tick);
  } else if (!was_active) {
    close_connections(bulk);
  } else if (!bulk->serving && !bulk->stopped) {
    rw_timer_start(bulk->poller->timers, timer, rw_after(idle_lifetime));
  }
  rw_unlock(&bulk->poller->lock);
  if (flush) {
    bulk->events.flush(bulk->context);
  }
}

void rw_bulk_activate(rw_bulk *bulk) {
  if (!bulk->active && !bulk->stopped) {
    bulk->active = true;
    rw_timer_start(bulk->poller->timers, &bulk->timer, rw_after(tick_period));
  }
  dial_if_due(bulk);
}

rw_bulk *rw_bulk_create(rw_bulk_options options, rw_bulk_events events, void *context) {
  rw_bulk_poller *poller = options.poller;
  rw_bulk *bulk = RW_NEW(rw_bulk);
  *bulk = (rw_bulk){.poller = poller,
                    .events = events,
                    .context = context,
                    .timer.fire = tick,
                    .encrypted = options.encrypted,
                    .serving = options.server == NULL,
                    .window = RW_MAX(RW_MIN(options.window, max_window) / RW_BULK_CHUNK_SIZE, 1)};
  if (options.server != NULL) {
    bulk->server = *options.server;
  }
  TAILQ_INIT(&bulk->outgoing);
  TAILQ_INIT(&bulk->incoming);
  rw_lock(&poller->lock);
  LIST_INSERT_HEAD(&poller->bulks, bulk, order);
  rw_unlock(&poller->lock);
  return bulk;
}

void rw_bulk_pause(rw_bulk *bulk, bool paused) {
  rw_lock(&bulk->poller->lock);
  bulk->paused = paused;
  if (paused) {
    close_connections(bulk);
  } else {
    bulk->failures = 0;
    bulk->retry_at = 0;
    bulk->ticks_on_stream = 0;
  }
  rw_unlock(&bulk->poller->lock);
}

void rw_bulk_stop(rw_bulk *bulk) {
  rw_bulk_poller *poller = bulk->poller;
  rw_lock(&poller->lock);
  bulk->stopped = true;
  close_connections(bulk);
  while (!LIST_EMPTY(&bulk->connections)) {
    rw_cond_wait_until(&poller->changed, &poller->lock, RW_NEVER);
  }
  rw_unlock(&poller->lock);
  rw_timer_finish(poller->timers, &bulk->timer);
}

static void remove_all(rw_bulk_transfers *list) {
  TAILQ_EACH_SAFE (transfer, list, order) {
    rw_bulk_transfer_remove(list, transfer);
  }
}

void rw_bulk_destroy(rw_bulk *bulk) {
  RW_ASSERT(bulk->stopped);
  rw_lock(&bulk->poller->lock);
  LIST_REMOVE(bulk, order);
  bulk->poller->sending -= rw_bulk_is_sending(bulk);
  if (bulk->serving && bulk->has_key) {
    rw_map_remove(&bulk->poller->by_identity,
                  (rw_key){bulk->psk.identity, sizeof bulk->psk.identity});
  }
  rw_unlock(&bulk->poller->lock);
  remove_all(&bulk->outgoing);
  remove_all(&bulk->incoming);
  OPENSSL_cleanse(&bulk->psk, sizeof bulk->psk);
  free(bulk);
}
