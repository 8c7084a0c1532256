/* A client's life, and the start of a call: checking it, and waiting for room in its peer's queue.
 */

#include <inttypes.h>
#include <string.h>

#include "client/state.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"

rw_client *rw_client_create_on(rw_runtime *runtime) {
  rw_client *client = RW_NEW(rw_client);
  client->runtime = runtime;
  client->activity = rw_activity_ref(runtime->activity);
  client->trace = rw_activity_trace(client->activity);
  client->references = 1;
  client->arena = rw_arena_create();
  rw_mutex_init(&client->lock, RW_LOCK_CLIENT);
  rw_cond_init(&client->changed);
  /* Twice as often as heartbeats need, since the ticks also pace the retries. */
  rw_detector_init(&client->detector, rw_heartbeat_tick(runtime->settings.heartbeat_timeout) / 2);
  client->ticker.fire = rw_peers_tick;
  return client;
}

rw_status rw_client_create(const rw_options *options, rw_client **client, rw_error *error) {
  rw_runtime *runtime = NULL;
  RW_TRY(rw_runtime_create(options, RW_ROLE_CLIENT, &runtime, error));
  if (rw_worker_table_size(runtime->workers) == 0) {
    rw_runtime_destroy(runtime);
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a client on its own needs to know whom to call: set options.workers");
  }
  *client = rw_client_create_on(runtime);
  (*client)->owns_runtime = true;
  return RW_OK;
}

void rw_client_unref(rw_client *client) {
  if (--client->references == 0) {
    SLIST_EACH (peer, &client->peers, peers) {
      rw_id_table_free(&peer->serial_chains);
    }
    rw_id_table_free(&client->futures);
    rw_map_clear(&client->peers_by_name);
    upb_Arena_Free(client->arena);
    rw_activity_unref(client->activity);
    free(client);
  }
}

static void abandon_all(rw_client *client, const rw_error *reason) {
  SLIST_EACH (peer, &client->peers, peers) {
    rw_peer_abandon(peer, reason);
  }
  pthread_cond_broadcast(&client->changed);
}

void rw_client_fail_all(rw_client *client, const rw_error *reason) {
  rw_lock(&client->lock);
  client->refusal = *reason;
  abandon_all(client, reason);
  rw_unlock(&client->lock);
}

void rw_client_stop(rw_client *client) {
  rw_error error =
      rw_error_of(RW_CANCELLED, "the call was cancelled, because its caller has stopped");
  rw_lock(&client->lock);
  client->stopped = true;
  abandon_all(client, &error);
  while (client->open_connections > 0 || client->waiting_for_room > 0) {
    rw_pool_wait(client->runtime->pool, &client->changed, &client->lock, RW_NEVER);
  }
  rw_unlock(&client->lock);
  rw_timer_finish(client->runtime->heartbeats, &client->ticker);
}

void rw_client_destroy(rw_client *client) {
  if (client == NULL || rw_is_forked_child()) {
    return;
  }
  rw_client_stop(client);
  if (client->owns_runtime) {
    rw_runtime_destroy(client->runtime);
  }
  rw_client_unref(client);
}

void rw_client_drop_gone_workers(rw_client *client) {
  rw_lock(&client->lock);
  SLIST_EACH (peer, &client->peers, peers) {
    rw_peer_review(peer);
  }
  rw_unlock(&client->lock);
}

size_t rw_client_activity(rw_client *client, uint64_t *total) {
  rw_lock(&client->lock);
  size_t busy = client->busy;
  *total += client->last_id;
  rw_unlock(&client->lock);
  return busy;
}

rw_future *rw_client_sent_call(rw_client *client) {
  rw_future *oldest = NULL;
  rw_lock(&client->lock);
  SLIST_EACH (peer, &client->peers, peers) {
    TAILQ_EACH (connection, &peer->connections, order) {
      rw_future *first = TAILQ_FIRST(&connection->sent);
      if (first != NULL && (oldest == NULL || first->entry.id < oldest->entry.id)) {
        oldest = first;
      }
    }
  }
  if (oldest != NULL) {
    oldest->references++;
  }
  rw_unlock(&client->lock);
  return oldest;
}

static rw_status check_call(const rw_settings *settings, const char *function,
                            const rw_buffer *request, rw_error *error) {
  if (function != NULL) {
    RW_TRY(rw_name_check_string("function", function, error));
  }
  if (rw_buffer_size(request) > settings->max_payload) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "the request has %zu bytes, past the limit of %" PRIu64
                   ": send less, or raise max_payload",
                   rw_buffer_size(request), settings->max_payload);
  }
  if (rw_buffer_count(request) > RW_MAX_SEGMENTS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "the request has %zu segments, past the limit of %d: join some of them",
                   rw_buffer_count(request), RW_MAX_SEGMENTS);
  }
  return RW_OK;
}

static rw_status find_peer(rw_client *client, rw_target to, rw_peer **peer, rw_error *error) {
  if (client->stopped) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "cannot make a call after the shutdown");
  }
  if (client->refusal.code != RW_OK) {
    return rw_fail_with(error, &client->refusal);
  }
  rw_worker_row row;
  RW_TRY(rw_worker_table_find(client->runtime->workers, to.name, to.rank, &row, error));
  if (rw_worker_is_gone(row.info.state)) {
    return rw_worker_fail_gone(&row, error);
  }
  *peer = rw_peer_get(client, &row);
  return RW_OK;
}

/* How often a thread that serves many calls checks that it may go on waiting for room. */
static const rw_time serving_check = 10 * RW_MILLISECOND;

static void stop_waiting(rw_client *client) {
  if (--client->waiting_for_room == 0 && client->stopped) {
    pthread_cond_broadcast(&client->changed);
  }
}

/* The backlog of one key does not keep out a serial call that would be the next to leave. */
static bool has_room(const rw_future *future) {
  const rw_peer *peer = future->peer;
  return peer->unsent_bytes[future->kind][future->queue] <
             (int64_t)future->client->runtime->settings.queue_bytes ||
         (future->kind == RW_SERIAL && TAILQ_EMPTY(&peer->unsent[RW_SERIAL][future->queue]) &&
          rw_id_table_find(&peer->serial_chains, future->serial.entry.id) == NULL);
}

/* Finds the future's peer, and waits until that has room for it. */
static rw_status find_room(rw_client *client, rw_target to, rw_future *future, rw_error *error) {
  bool serves_many = rw_this_nesting.serves_many;
  for (bool in_time = true;;) {
    future->generation = (uint32_t)rw_worker_table_generation(client->runtime->workers);
    RW_TRY(find_peer(client, to, &future->peer, error));
    if (has_room(future) ||
        (serves_many && rw_nesting_open_levels() > rw_queue_depth(future->queue))) {
      return RW_OK;
    }
    if (!in_time) {
      return rw_fail(error, RW_DEADLINE_EXCEEDED,
                     "calling \"%s\" on %s: timed out after %g s before it could be sent; the "
                     "worker's queue is full",
                     future->label, rw_worker_describe(&future->peer->worker.info).text,
                     rw_seconds(future->timeout));
    }
    client->waiting_for_room++;
    rw_time until = RW_MIN(future->deadline, serves_many ? rw_after(serving_check) : RW_NEVER);
    in_time = rw_pool_wait(client->runtime->pool, &client->changed, &client->lock, until) ||
              !rw_overdue(future->deadline);
    stop_waiting(client);
  }
}

/* Gives the future its request, once there is room. That is a copy if it can be made in memory that
 * we share with the worker, or if the original does not last. The lock is released to copy. */
static rw_status take_request(rw_target to, rw_future *future, rw_buffer *request,
                              rw_error *error) {
  rw_client *client = future->client;
  const rw_peer *peer = future->peer;
  bool shares =
      rw_queue_lane(future->queue) == RW_LANE_LARGE && peer->shares && peer->ready_connections > 0;
  if (!shares && rw_buffer_lifetime(request) != RW_UNTIL_RETURN) {
    future->request = rw_buffer_ref(request);
    return RW_OK;
  }
  rw_link *link = shares ? &TAILQ_FIRST(&peer->connections)->link : NULL;
  if (shares) {
    rw_link_ref(link);
  }
  client->waiting_for_room++;
  rw_unlock(&client->lock);
  future->request = shares ? rw_link_stage(link, request) : rw_buffer_keep(request);
  if (shares) {
    rw_link_unref(link);
  }
  rw_lock(&client->lock);
  stop_waiting(client);
  if (future->request == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "there is no memory for a copy of the request's %zu bytes: send less at once",
                   rw_buffer_size(request));
  }
  return find_room(client, to, future, error);
}

rw_status rw_client_start_call(rw_client *client, const rw_call_options *options,
                               rw_buffer *request, rw_future **future, rw_error *error) {
  RW_ASSERT(options->depth <= RW_MAX_DEPTH);
  RW_TRY(rw_check_not_forked(error));
  const rw_settings *settings = &client->runtime->settings;
  rw_time span = settings->call_timeout;
  RW_TRY(rw_timeout_resolve(options->timeout, &span, error));
  RW_TRY(check_call(settings, options->function, request, error));
  size_t name_size = options->function == NULL ? 1 : strlen(options->function) + 1;
  size_t label_size = options->label == NULL ? 0 : strnlen(options->label, RW_MAX_LABEL) + 1;
  rw_future *call = gpr_zalloc(sizeof *call + name_size + label_size);
  rw_text_copy(call->function, name_size, options->function);
  call->label = call->function;
  if (label_size > 0) {
    rw_text_copy(call->function + name_size, label_size, options->label);
    call->label += name_size;
  }
  call->references = 1;
  call->client = client;
  call->queue = rw_queue_of(options->depth, rw_lane_of(rw_buffer_size(request)));
  call->cost = rw_request_cost(rw_buffer_size(request), rw_buffer_count(request));
  call->timeout = span;
  call->deadline = rw_after(span);
  call->kind = options->serial_key == 0 ? RW_UNORDERED : RW_SERIAL;
  call->serial.entry.id = options->serial_key;
  call->done = options->done;
  call->context = options->context;
  rw_cond_init(&call->completion);

  rw_lock(&client->lock);
  rw_status status = find_room(client, options->to, call, error);
  if (status == RW_OK) {
    status = take_request(options->to, call, request, error);
  }
  if (status != RW_OK) {
    rw_unlock(&client->lock);
    rw_future_name_error(call, status == RW_WORKER_LOST ? error : NULL);
    rw_buffer_unref(call->request);
    free(call);
    return status;
  }
  client->references++;
  if (future != NULL) {
    *future = call;
    call->references++;
  }
  rw_future_enqueue(call);
  rw_peer_pump_and_unlock(call->peer, call->kind);
  rw_future_release(call);
  return RW_OK;
}

rw_status rw_client_start(rw_client *client, rw_target to, const char *function, rw_buffer *request,
                          double timeout, rw_reply_fn done, void *context, rw_future **future,
                          rw_error *error) {
  rw_call_options options = {to,   function,          NULL, rw_nesting_call_depth(false), timeout,
                             done, .context = context};
  return rw_client_start_call(client, &options, request, future, error);
}

rw_status rw_client_start_serial(rw_client *client, rw_target to, uint64_t key,
                                 const char *function, rw_buffer *request, double timeout,
                                 rw_reply_fn done, void *context, rw_future **future,
                                 rw_error *error) {
  if (key == 0 || client->owns_runtime) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a serial call needs a key other than 0, and the client of an agent");
  }
  rw_call_options options = {to,      function, NULL,    rw_nesting_call_depth(false),
                             timeout, done,     context, key};
  return rw_client_start_call(client, &options, request, future, error);
}

rw_status rw_client_call(rw_client *client, rw_target to, const char *function, rw_buffer *request,
                         double timeout, rw_buffer **reply, rw_error *error) {
  rw_call_options options = {to, function, .depth = rw_nesting_call_depth(true),
                             .timeout = timeout};
  rw_future *future = NULL;
  RW_TRY(rw_pool_check_waiters(error));
  RW_TRY(rw_client_start_call(client, &options, request, &future, error));
  rw_status status = rw_future_result(future, reply, error);
  rw_future_release(future);
  return status;
}
