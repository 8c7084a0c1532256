/* The transfers of one rw_bulk: which chunk leaves next, where one that arrives goes, and the
 * confirmations. */
#include <string.h>

#include "common/base/buffer.h"
#include "common/transport/bulk/state.h"

bool rw_bulk_has_room(const rw_bulk *bulk) { return bulk->unconfirmed_chunks < bulk->window; }

bool rw_bulk_is_sending(const rw_bulk *bulk) { return bulk->unconfirmed_chunks > 0; }

bool rw_bulk_send(rw_bulk *bulk, uint64_t id, rw_buffer *payload) {
  rw_lock(&bulk->poller->lock);
  rw_bulk_transfer *transfer =
      rw_bulk_transfer_add(&bulk->outgoing, bulk->sent_transfers, id, rw_buffer_size(payload));
  bool begun = rw_bulk_transfer_attach(transfer, payload);
  if (begun) {
    bulk->sent_transfers++;
    bulk->poller->sending += bulk->unconfirmed_chunks == 0;
    bulk->unconfirmed_chunks += transfer->chunks;
    bulk->undispatched = true;
    rw_bulk_activate(bulk);
  } else {
    rw_bulk_transfer_remove(&bulk->outgoing, transfer);
  }
  rw_unlock(&bulk->poller->lock);
  return begun;
}

rw_bulk_transfer *rw_bulk_first_unsent(const rw_bulk *bulk) {
  TAILQ_EACH (transfer, &bulk->outgoing, order) {
    if (transfer->next < transfer->chunks) {
      return transfer;
    }
  }
  return NULL;
}

void rw_bulk_rewind(rw_bulk *bulk) {
  TAILQ_EACH (transfer, &bulk->outgoing, order) {
    transfer->next = transfer->confirmed;
  }
  rw_bulk_wake_senders(bulk);
}

static void advance_confirmed(rw_bulk *bulk, rw_bulk_transfer *transfer, uint32_t count) {
  count = RW_MAX(RW_MIN(count, transfer->chunks), transfer->confirmed);
  bulk->unconfirmed_chunks -= count - transfer->confirmed;
  bulk->poller->sending -= count > transfer->confirmed && bulk->unconfirmed_chunks == 0;
  transfer->confirmed = count;
  transfer->next = RW_MAX(transfer->next, count);
}

/* `id` is NULL for every call. */
static bool is_encrypting(const rw_bulk *bulk, const uint64_t *id) {
  LIST_EACH (connection, &bulk->connections, order) {
    if (connection->encrypting != NULL && (id == NULL || connection->encrypting->id == *id)) {
      return true;
    }
  }
  return false;
}

/* A chunk is encrypted whole, into the connection's buffer, so this never waits for the peer. */
static void abandon(rw_bulk *bulk, const uint64_t *id) {
  rw_lock(&bulk->poller->lock);
  TAILQ_EACH (transfer, &bulk->outgoing, order) {
    if (id == NULL || transfer->id == *id) {
      transfer->abandoned = true;
      advance_confirmed(bulk, transfer, transfer->chunks);
    }
  }
  while (is_encrypting(bulk, id)) {
    rw_cond_wait_until(&bulk->poller->changed, &bulk->poller->lock, RW_NEVER);
  }
  TAILQ_EACH (transfer, &bulk->outgoing, order) {
    if (transfer->abandoned) {
      rw_buffer_unref(transfer->payload);
      transfer->payload = NULL;
    }
  }
  rw_unlock(&bulk->poller->lock);
}

void rw_bulk_abandon(rw_bulk *bulk, uint64_t id) { abandon(bulk, &id); }

void rw_bulk_abandon_all(rw_bulk *bulk) { abandon(bulk, NULL); }

static bool next_abandonment(rw_bulk *bulk, rw_bulk_message *message) {
  TAILQ_EACH (transfer, &bulk->outgoing, order) {
    if (transfer->abandoned) {
      *message = (rw_bulk_message){RW_BULK_ABANDON, transfer->number, NULL};
      rw_bulk_transfer_remove(&bulk->outgoing, transfer);
      return true;
    }
  }
  return false;
}

static bool next_confirmation(rw_bulk *bulk, rw_bulk_message *message) {
  TAILQ_EACH (transfer, &bulk->incoming, order) {
    /* The last chunk is confirmed once the payload has been delivered, since that ends the record.
     */
    bool delivered = transfer->payload == NULL;
    uint32_t count = RW_MIN(transfer->next, transfer->chunks - !delivered);
    if (count > transfer->confirmed) {
      *message = (rw_bulk_message){RW_BULK_CONFIRM, rw_chunk_id(transfer->number, count), NULL};
      transfer->confirmed = count;
      if (delivered) {
        rw_bulk_transfer_remove(&bulk->incoming, transfer);
      }
      return true;
    }
  }
  bulk->confirmation_due = false;
  bulk->unreported_chunks = 0;
  return false;
}

static bool next_chunk(rw_bulk *bulk, rw_bulk_message *message) {
  rw_bulk_transfer *transfer = rw_bulk_uses_connections(bulk) ? NULL : rw_bulk_first_unsent(bulk);
  size_t size = transfer == NULL ? 0 : rw_bulk_transfer_chunk_size(transfer, transfer->next);
  rw_buffer *copy = size == 0 ? NULL : rw_buffer_allocate(&size, 1);
  if (copy == NULL) {
    return false; /* Without memory, the next tick tries again. */
  }
  uint32_t index = transfer->next++;
  *message = (rw_bulk_message){RW_BULK_CHUNK, rw_chunk_id(transfer->number, index), copy};
  transfer->references++;
  rw_unlock(&bulk->poller->lock);
  for (size_t done = 0; done < size;) {
    rw_bytes piece = rw_bulk_transfer_piece(transfer, index, done);
    memcpy(rw_buffer_writable(copy, 0) + done, piece.data, piece.size);
    done += piece.size;
  }
  rw_lock(&bulk->poller->lock);
  rw_bulk_transfer_unref(transfer);
  return true;
}

bool rw_bulk_next(rw_bulk *bulk, bool anyway, rw_bulk_message *message) {
  if (!bulk->active) {
    return false;
  }
  rw_lock(&bulk->poller->lock);
  bool found = next_abandonment(bulk, message) ||
               ((anyway || bulk->confirmation_due) && next_confirmation(bulk, message)) ||
               rw_bulk_make_offer(bulk, message) || next_chunk(bulk, message);
  rw_unlock(&bulk->poller->lock);
  return found;
}

void rw_bulk_receive(rw_bulk *bulk, uint64_t id, rw_status code, uint64_t size,
                     rw_buffer *payload) {
  rw_lock(&bulk->poller->lock);
  rw_bulk_transfer *transfer =
      rw_bulk_transfer_add(&bulk->incoming, bulk->received_transfers++, id, size);
  transfer->code = code;
  bool wanted = payload != NULL;
  bool attached = wanted && rw_bulk_transfer_attach(transfer, payload);
  rw_buffer_unref(payload);
  bulk->confirmation_due |= !attached;
  rw_bulk_activate(bulk);
  LIST_EACH (connection, &bulk->connections, order) {
    if (connection->waits_for_transfer) {
      connection->waits_for_transfer = false;
      connection->has_input = true;
      rw_bulk_connection_arm(connection);
    }
  }
  rw_unlock(&bulk->poller->lock);
  if (wanted && !attached) {
    bulk->events.arrived(bulk->context, id, code, NULL);
  }
}

bool rw_bulk_begin_chunk(rw_bulk *bulk, uint64_t chunk, size_t size, rw_bulk_transfer **transfer) {
  rw_bulk_transfer *found = rw_bulk_transfer_find(&bulk->incoming, rw_chunk_transfer(chunk));
  *transfer = NULL;
  if (found == NULL || found->payload == NULL) {
    return true;
  }
  if (size == 0 || size != rw_bulk_transfer_chunk_size(found, rw_chunk_index(chunk))) {
    return false;
  }
  if (!found->received[rw_chunk_index(chunk)]) {
    found->references++;
    *transfer = found;
  }
  return true;
}

void rw_bulk_end_chunk(rw_bulk *bulk, rw_bulk_transfer *transfer, uint64_t chunk, bool whole) {
  if (whole) {
    rw_bulk_transfer_mark_received(transfer, rw_chunk_index(chunk));
    bulk->unreported_chunks++;
  }
  /* A chunk that was sent twice may still be written to by another thread, which then delivers. */
  rw_buffer *payload = NULL;
  if (transfer->next == transfer->chunks && transfer->references == 2 && !transfer->abandoned) {
    payload = transfer->payload;
    transfer->payload = NULL;
  }
  /* The sender's window, which is usually ours, should not have to wait for the next tick. */
  if (payload != NULL && bulk->unreported_chunks > bulk->window / 4 && !bulk->stopped) {
    rw_timer_start(bulk->poller->timers, &bulk->timer, 0);
  }
  uint64_t id = transfer->id;
  rw_status code = transfer->code;
  rw_bulk_transfer_unref(transfer);
  if (payload != NULL) {
    rw_unlock(&bulk->poller->lock);
    bulk->events.arrived(bulk->context, id, code, payload);
    rw_lock(&bulk->poller->lock);
  }
}

static bool take_chunk(rw_bulk *bulk, uint64_t chunk, rw_bytes body) {
  rw_bulk_transfer *transfer = NULL;
  if (rw_chunk_transfer(chunk) >= bulk->received_transfers ||
      !rw_bulk_begin_chunk(bulk, chunk, body.size, &transfer)) {
    return false;
  }
  if (transfer != NULL) {
    rw_unlock(&bulk->poller->lock);
    for (size_t done = 0; done < body.size;) {
      rw_bytes piece = rw_bulk_transfer_piece(transfer, rw_chunk_index(chunk), done);
      memcpy((void *)piece.data, (const char *)body.data + done, piece.size);
      done += piece.size;
    }
    rw_lock(&bulk->poller->lock);
    rw_bulk_end_chunk(bulk, transfer, chunk, true);
  }
  return true;
}

static bool take_confirmation(rw_bulk *bulk, uint64_t chunk) {
  rw_bulk_transfer *transfer = rw_bulk_transfer_find(&bulk->outgoing, rw_chunk_transfer(chunk));
  if (transfer == TAILQ_FIRST(&bulk->outgoing)) {
    bulk->ticks_unconfirmed = 0; /* Later ones may have taken another connection. */
  }
  if (transfer != NULL) {
    advance_confirmed(bulk, transfer, rw_chunk_index(chunk));
    if (rw_chunk_index(chunk) >= transfer->chunks) {
      rw_bulk_transfer_remove(&bulk->outgoing, transfer);
    }
  }
  return rw_chunk_transfer(chunk) < bulk->sent_transfers;
}

static bool take_abandonment(rw_bulk *bulk, uint64_t number) {
  rw_bulk_transfer *transfer = rw_bulk_transfer_find(&bulk->incoming, number);
  if (transfer != NULL) {
    rw_bulk_transfer_remove(&bulk->incoming, transfer);
  }
  return number < bulk->received_transfers;
}

bool rw_bulk_handle(rw_bulk *bulk, unsigned code, uint64_t id, rw_bytes body) {
  rw_lock(&bulk->poller->lock);
  bool valid = (code == RW_BULK_CHUNK && take_chunk(bulk, id, body)) ||
               (code == RW_BULK_OFFER && rw_bulk_take_offer(bulk, id, body)) ||
               (code == RW_BULK_CONFIRM && body.size == 0 && take_confirmation(bulk, id)) ||
               (code == RW_BULK_ABANDON && body.size == 0 && take_abandonment(bulk, id));
  rw_unlock(&bulk->poller->lock);
  return valid;
}
