/* A call from its queueing to its completion: timeouts, cancellation, callbacks and waiting. */
#include <stdio.h>

#include "client/state.h"
#include "common/base/error.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"

void rw_future_release(rw_future *future) {
  if (future == NULL || --future->references > 0) {
    return;
  }
  rw_buffer_unref(future->reply);
  free(future->error);
  rw_client_unref(future->client);
  free(future);
}

static bool is_unsent(const rw_future *future) {
  return future->list == &future->peer->unsent[future->kind][future->queue] ||
         future->list == &future->peer->held;
}

/* The call before it has gone. It passes the calls of other keys if it is older than their first.
 */
static void stop_holding(rw_future *future) {
  TAILQ_REMOVE(future->list, future, order);
  future->list = &future->peer->unsent[RW_SERIAL][future->queue];
  if (!TAILQ_EMPTY(future->list) && future->entry.id < TAILQ_FIRST(future->list)->entry.id) {
    TAILQ_INSERT_HEAD(future->list, future, order);
  } else {
    TAILQ_INSERT_TAIL(future->list, future, order);
  }
}

void rw_future_move(rw_future *future, rw_future_list *list) {
  RW_ASSERT_HELD(&future->client->lock);
  rw_client *client = future->client;
  if (is_unsent(future)) {
    future->peer->unsent_bytes[future->kind][future->queue] -= future->cost;
    rw_buffer_unref(future->request);
    future->request = NULL;
    rw_id_chain_entry *next =
        future->kind == RW_SERIAL
            ? rw_id_chain_remove(&future->peer->serial_chains, &future->serial)
            : NULL;
    if (next != NULL) {
      stop_holding(RW_CONTAINER(next, rw_future, serial));
    }
    if (client->waiting_for_room > 0) {
      pthread_cond_broadcast(&client->changed);
    }
  }
  TAILQ_REMOVE(future->list, future, order);
  future->connection = NULL;
  future->list = list;
  if (list != NULL) {
    TAILQ_INSERT_TAIL(list, future, order);
  }
}

static void run_callback(rw_task *task) {
  rw_future *future = RW_CONTAINER(task, rw_future, task);
  rw_client *client = future->client;
  /* Calls that the callback makes have the depth of this one. */
  rw_this_nesting.depth = rw_queue_depth(future->queue);
  future->done(future->reply, future->error, future->context);
  rw_this_nesting.depth = 0;
  rw_lock(&client->lock);
  client->busy--;
  rw_unlock(&client->lock);
  rw_future_release(future);
}

void rw_future_complete(rw_future *future, rw_buffer *reply, const rw_error *error) {
  RW_ASSERT(!future->completed && (reply == NULL) == (error != NULL));
  rw_client *client = future->client;
  rw_future_move(future, NULL);
  rw_id_table_remove(&client->futures, &future->entry);
  future->peer->calls--;
  if (future->deadline != RW_NEVER && rw_timer_stop(client->runtime->timers, &future->timer)) {
    future->references--;
  }
  if (rw_trace_is_recording(client->trace)) {
    rw_trace_add(client->trace,
                 &(rw_trace_span){RW_SPAN_CALL, future->traced_at, rw_now(), future->label,
                                  error == NULL ? NULL : rw_status_name(error->code),
                                  .worker = future->peer->worker.info.name});
  }
  future->reply = reply;
  if (error != NULL) {
    future->error = RW_NEW(rw_error);
    *future->error = *error;
  }
  future->completed = true;
  future->stop_polling = true;
  if (future->slept_on) {
    rw_pool_waking_waiter(client->runtime->pool);
    pthread_cond_broadcast(&future->completion);
  }
  if (future->done != NULL) {
    future->task.run = run_callback;
    rw_pool_submit(client->runtime->pool, RW_TASK_CALLBACK, &future->task);
  } else {
    client->busy--;
    rw_future_release(future);
  }
}

void rw_future_name_error(const rw_future *future, rw_error *error) {
  if (future->label[0] != '\0') {
    rw_error_prefix(error, "calling \"%s\"", future->label);
  }
}

void rw_future_fail_all(rw_future_list *list, const rw_error *error) {
  TAILQ_EACH_SAFE (future, list, order) {
    rw_error named = *error;
    rw_future_name_error(future, &named);
    rw_future_complete(future, NULL, &named);
  }
}

void rw_future_fail(rw_future *future, rw_status code, const char *cause) {
  const rw_worker_info *worker = &future->peer->worker.info;
  rw_error error = rw_error_of(code, "calling \"%s\" on %s: %s", future->label,
                               rw_worker_describe(worker).text, cause);
  if (code == RW_DEADLINE_EXCEEDED) {
    rw_error_blame(&error, worker->rank);
  }
  rw_future_complete(future, NULL, &error);
}

static void describe_timeout(const rw_future *future, char *out, size_t capacity) {
  double seconds = rw_seconds(future->timeout);
  if (is_unsent(future)) {
    (void)snprintf(
        out, capacity, "timed out after %g s before it could be sent; %s", seconds,
        future->peer->connecting ? future->peer->last_failure : "the worker's queue is full");
  } else {
    (void)snprintf(out, capacity, "timed out after %g s; it may still run", seconds);
  }
}

/* Ends a call from our side. The caller holds a reference, and not the lock. */
static bool give_up(rw_future *future, rw_status code) {
  rw_client *client = future->client;
  rw_lock(&client->lock);
  if (future->completed) {
    rw_unlock(&client->lock);
    return false;
  }
  char cause[RW_ERROR_SIZE] = "cancelled";
  if (code == RW_DEADLINE_EXCEEDED) {
    describe_timeout(future, cause, sizeof cause);
  }
  rw_connection *connection = future->connection;
  if (connection != NULL) {
    rw_connection_withdraw(connection, future);
  }
  bool may_hold_others = is_unsent(future) && future->kind == RW_SERIAL;
  rw_future_fail(future, code, cause);
  if (connection != NULL) {
    rw_link_flush_and_unlock(&connection->link);
  } else if (may_hold_others) {
    rw_peer_pump_and_unlock(future->peer, RW_SERIAL);
  } else {
    rw_unlock(&client->lock);
  }
  return true;
}

/* The timeout starts again if a worker was stopped in a debugger meanwhile. */
static bool extend(rw_future *future) {
  rw_client *client = future->client;
  rw_lock(&client->lock);
  bool extended = !future->completed && rw_activity_was_paused(client->activity, future->timeout);
  if (extended) {
    future->deadline = rw_after(future->timeout);
    rw_timer_start(client->runtime->timers, &future->timer, future->deadline);
  }
  rw_unlock(&client->lock);
  return extended;
}

static void expire(rw_timer *timer) {
  rw_future *future = RW_CONTAINER(timer, rw_future, timer);
  if (extend(future)) {
    return;
  }
  give_up(future, RW_DEADLINE_EXCEEDED);
  rw_future_release(future);  // NOLINT(clang-analyzer-unix.Malloc): the timer's own reference
}

void rw_future_enqueue(rw_future *future) {
  RW_ASSERT_HELD(&future->client->lock);
  rw_client *client = future->client;
  rw_peer *peer = future->peer;
  future->references++; /* until it has completed, and its callback has returned */
  future->traced_at = rw_trace_now(client->trace);
  future->entry.id = ++client->last_id;
  rw_id_table_insert(&client->futures, &future->entry);
  if (future->kind == RW_SERIAL) {
    rw_id_chain_append(&peer->serial_chains, &future->serial);
  }
  future->list =
      future->serial.earlier != NULL ? &peer->held : &peer->unsent[future->kind][future->queue];
  TAILQ_INSERT_TAIL(future->list, future, order);
  peer->unsent_bytes[future->kind][future->queue] += future->cost;
  peer->queues_used = RW_MAX(peer->queues_used, future->queue + 1);
  peer->calls++;
  client->busy++;
  if (future->deadline != RW_NEVER) {
    future->references++;
    future->timer.fire = expire;
    rw_timer_start(client->runtime->timers, &future->timer, future->deadline);
  }
}

bool rw_future_cancel(rw_future *future) {
  return !rw_is_forked_child() && give_up(future, RW_CANCELLED);
}

bool rw_future_notify(rw_future *future, rw_reply_fn done, void *context) {
  if (rw_is_forked_child()) {
    return false;
  }
  rw_lock(&future->client->lock);
  bool pending = !future->completed;
  if (pending) {
    future->done = done;
    future->context = context;
  }
  rw_unlock(&future->client->lock);
  return pending;
}

static rw_wait wait_for(rw_future *future, char worker[RW_MAX_NAME + 1]) {
  RW_ASSERT_HELD(&future->client->lock);
  rw_text_copy(worker, RW_MAX_NAME + 1, future->peer->worker.info.name);
  future->first_wait = future->first_wait != 0 ? future->first_wait : rw_now();
  bool restarts = rw_activity_was_paused(future->client->activity, future->timeout);
  return (rw_wait){rankwire_v1_Wait_CALL,       .operation = "call",
                   .subject = future->label,    .worker = worker,
                   .since = future->first_wait, .deadline = restarts ? RW_NEVER : future->deadline};
}

rw_activity *rw_future_describe_wait(rw_future *future, char worker[RW_MAX_NAME + 1],
                                     rw_wait *wait) {
  rw_lock(&future->client->lock);
  *wait = wait_for(future, worker);
  rw_unlock(&future->client->lock);
  return future->client->activity;
}

bool rw_future_wait(rw_future *future, double seconds) {
  if (future->completed || rw_is_forked_child()) {
    return true;
  }
  if (seconds > 0) {
    rw_time deadline = rw_after(rw_span(seconds));
    rw_client *client = future->client;
    char worker[RW_MAX_NAME + 1];
    rw_lock(&client->lock);
    rw_wait wait = wait_for(future, worker);
    rw_wait_begin(client->activity, &wait);
    /* The runtime lives at least until the call completes. */
    if (!future->stop_polling) {
      rw_pool_poll_for(client->runtime->pool,
                       future->peer->shares ? RW_SOURCE_MEMORY : RW_SOURCE_GRPC,
                       &future->stop_polling, &client->lock, deadline);
    }
    for (bool in_time = true; in_time && !future->completed;) {
      future->slept_on = true;
      in_time = rw_pool_wait(client->runtime->pool, &future->completion, &client->lock, deadline);
    }
    rw_unlock(&client->lock);
    rw_wait_end(client->activity, &wait);
  }
  return future->completed;
}

rw_status rw_future_result(rw_future *future, rw_buffer **reply, rw_error *error) {
  if (!rw_future_wait(future, RW_NO_TIMEOUT)) {
    rw_future_cancel(future); /* the thread was interrupted */
  }
  if (!future->completed) {
    return rw_check_not_forked(error);
  }
  if (future->error != NULL) {
    return rw_fail_with(error, future->error);
  }
  if (reply != NULL) {
    *reply = rw_buffer_ref(future->reply);
  }
  return RW_OK;
}
