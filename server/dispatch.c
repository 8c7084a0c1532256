/* A request's life in the server, and the rw_call functions that handlers use. */
#include "server/dispatch.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/membership/worker_table.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/serial_queue.h"

static rw_task_kind kind_of(const rw_call *call) {
  return call->function->internal ? RW_TASK_CALLBACK : RW_TASK_HANDLER;
}

static void unpark(rw_origin *origin) {
  rw_task *task = STAILQ_FIRST(&origin->parked);
  STAILQ_REMOVE_HEAD(&origin->parked, next);
  rw_pool_submit(origin->server->runtime->pool, kind_of(RW_CONTAINER(task, rw_call, task)), task);
}

static bool is_congested(const rw_origin *origin) {
  return origin->methods->congested != NULL && origin->methods->congested(origin);
}

void rw_origin_resume(rw_origin *origin) {
  RW_ASSERT_HELD(&origin->server->lock);
  if (!STAILQ_EMPTY(&origin->parked) && !is_congested(origin)) {
    unpark(origin);
  }
}

void rw_origin_open(rw_origin *origin, const rw_origin_methods *methods, rw_server *server,
                    const rw_incoming *incoming) {
  origin->methods = methods;
  origin->server = server;
  origin->identity = incoming->caller;
  origin->certificate = incoming->certificate;
  STAILQ_INIT(&origin->parked);
  server->references++;
  LIST_INSERT_HEAD(&server->origins, origin, origins);
}

void rw_origin_closed(rw_origin *origin) {
  RW_ASSERT_HELD(&origin->server->lock);
  LIST_EACH_SAFE (call, &origin->calls, calls) {
    rw_dispatch_cancel(call, NULL);
  }
  LIST_REMOVE(origin, origins);
  while (!STAILQ_EMPTY(&origin->parked)) {
    unpark(origin);
  }
  if (origin->server->phase != RW_SERVING) {
    pthread_cond_broadcast(&origin->server->calls_changed);
  }
}

rw_buffer *rw_error_payload(const rw_error *error) {
  return rw_buffer_copy(error->message, strlen(error->message));
}

static rw_status check_permitted(const rw_origin *origin, const rw_function *function,
                                 rw_error *error) {
  if (!function->workers_only || origin->identity.role == RW_ROLE_WORKER) {
    return RW_OK;
  }
  rw_fail(error, RW_PERMISSION_DENIED, "only the job's workers may call \"%s\", not %s",
          function->name, rw_identity_describe(&origin->identity).text);
  rw_telemetry_refusal(origin->server->runtime->telemetry, &origin->identity, &origin->certificate,
                       NULL, function->name, error);
  return RW_PERMISSION_DENIED;
}

static rw_status admit(const rw_origin *origin, upb_StringView name, uint64_t size,
                       rw_function **function, rw_error *error) {
  const rw_server *server = origin->server;
  if (server->phase != RW_SERVING) {
    return rw_fail(error, RW_UNAVAILABLE, "the server is stopping, and did not run the call");
  }
  if (server->refusal.code != RW_OK) {
    return rw_fail_with(error, &server->refusal);
  }
  if (size > origin->max_request) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "the request has %" PRIu64 " bytes, past the server's limit of %" PRIu64
                   ": send less, or raise its %s",
                   size, origin->max_request,
                   origin->max_request == server->runtime->settings.max_payload
                       ? "max_payload"
                       : "max_client_payload");
  }
  if (*function != NULL) {
    return RW_OK;
  }
  *function = rw_map_get(&server->functions, (rw_key){name.data, name.size});
  if (*function != NULL) {
    return check_permitted(origin, *function, error);
  }
  if (name.size == 0) {
    return rw_fail(error, RW_NOT_FOUND,
                   "the call names no function, and the server has no default handler: name one "
                   "(from a stock client, in the metadata key rankwire-function)");
  }
  name.size = RW_MIN(name.size, (size_t)RW_MAX_NAME);
  return rw_fail(error, RW_NOT_FOUND,
                 "no function named \"%.*s\" is registered: check the name, and register functions "
                 "before the agent starts",
                 RW_VIEW(name));
}

static void count_call(const rw_origin *origin, const rw_function *function, const char *label,
                       rw_status code, rw_time latency) {
  const char *name = function == NULL ? "(unknown)" : function->name;
  name = label[0] == '\0' ? name : label;
  rw_telemetry_call(origin->server->runtime->telemetry, origin->identity.tenant,
                    name[0] == '\0' ? "(default)" : name, code, latency);
}

static void count_answer(const rw_call *call, rw_status code, const rw_buffer *reply) {
  const rw_origin *origin = call->origin;
  rw_telemetry *telemetry = origin->server->runtime->telemetry;
  if (telemetry != NULL) {
    count_call(origin, call->function, call->label, code, rw_now() - call->arrival);
    rw_telemetry_bytes(telemetry, origin->identity.tenant,
                       call->request == NULL ? 0 : rw_buffer_size(call->request),
                       reply == NULL ? 0 : rw_buffer_size(reply));
  }
}

rw_status rw_dispatch_admit(const rw_origin *origin, upb_StringView name, const char *label,
                            uint64_t size, rw_function **function, rw_error *error) {
  RW_ASSERT_HELD(&origin->server->lock);
  rw_status status = admit(origin, name, size, function, error);
  if (status != RW_OK && origin->server->phase != RW_STOPPED) {
    count_call(origin, *function, label, status, 0);
  }
  return status;
}

static bool from_member(const rw_call *call) { return call->origin->worker[0] != '\0'; }

rw_call *rw_dispatch_begin(rw_origin *origin, rw_function *function, const char *label,
                           rw_time deadline) {
  RW_ASSERT_HELD(&origin->server->lock);
  rw_server *server = origin->server;
  size_t label_size = strlen(label) + 1;
  rw_call *call = gpr_malloc(sizeof *call + label_size);
  *call = (rw_call){.origin = origin, .function = function, .deadline = deadline, .awaited = true};
  memcpy(call->label, label, label_size);
  call->arrival = server->runtime->telemetry == NULL ? 0 : rw_now();
  origin->methods->ref(origin);
  LIST_INSERT_HEAD(&origin->calls, call, calls);
  server->awaited++;
  server->busy += from_member(call);
  server->received += from_member(call);
  return call;
}

static void dequeue(rw_call *call) {
  if (!call->dequeued && call->origin->methods->dequeued != NULL) {
    call->origin->methods->dequeued(call->origin, call);
  }
  call->dequeued = true;
}

/* Ends one of the three holds on a call. The caller has a reference of its own to the origin. */
static void drop_hold(rw_call *call, bool *hold) {
  RW_ASSERT_HELD(&call->origin->server->lock);
  RW_ASSERT(*hold);
  rw_origin *origin = call->origin;
  *hold = false;
  bool busy = call->awaited || call->in_pool;
  if (!busy && hold != &call->in_handler) {
    origin->server->busy -= from_member(call);
  }
  if (!busy && !call->in_handler) {
    dequeue(call);
    rw_call_queue_call_ended(call);
    rw_buffer_unref(call->request);
    free(call);
    origin->methods->unref(origin);
  }
}

static void stop_awaiting(rw_call *call) {
  rw_origin *origin = call->origin;
  rw_server *server = origin->server;
  LIST_REMOVE(call, calls);
  if (origin->methods->forget != NULL) {
    origin->methods->forget(origin, call);
  }
  server->awaited--;
  if (call->cancelled || server->phase != RW_SERVING) {
    pthread_cond_broadcast(&server->calls_changed);
  }
  drop_hold(call, &call->awaited);
}

static void answer_with_error(rw_call *call, const rw_error *error) {
  rw_buffer *message = rw_error_payload(error);
  call->origin->methods->answer(call->origin, call, error->code, message);
  rw_buffer_unref(message);
}

typedef void submit_fn(rw_pool *pool, rw_task_kind kind, rw_task *task);

/* Gives the pool the calls for which their queue has room. */
static void submit_ready(rw_server *server, rw_call_queue *queue, submit_fn *submit) {
  for (rw_call *call = NULL; (call = rw_call_queue_pop(queue)) != NULL;) {
    submit(server->runtime->pool, kind_of(call), &call->task);
  }
}

/* `call` has its request, and its turn if it needs one. It may be NULL. */
static void enqueue(rw_call *call, submit_fn *submit) {
  if (call != NULL) {
    rw_call_queue_push(call);
    submit_ready(call->origin->server, rw_call_queue_of(call), submit);
  }
}

void rw_dispatch_cancel(rw_call *call, const rw_error *reason) {
  RW_ASSERT(call->awaited);
  count_answer(call, reason == NULL ? RW_CANCELLED : reason->code, NULL);
  if (reason != NULL) {
    answer_with_error(call, reason);
  }
  call->cancelled = true;
  if (rw_serial_is_waiting(call) || rw_call_queue_withdraw(call)) {
    call->in_pool = false;
    enqueue(rw_serial_leave(call), rw_pool_submit);
  }
  stop_awaiting(call);
}

static rw_status check_runnable(const rw_call *call, rw_error *error) {
  if (call->function->handler == NULL) {
    return rw_fail(error, RW_NOT_FOUND, "the function is no longer registered");
  }
  if (from_member(call) &&
      call->generation < rw_worker_table_generation(call->origin->server->runtime->workers)) {
    return rw_fail(error, RW_ABORTED, "the job regrouped before the call could run: make it again");
  }
  if (call->deadline <= rw_now()) {
    return rw_fail(error, RW_DEADLINE_EXCEEDED,
                   "timed out in the server's queue: raise the timeout, or the server's threads");
  }
  return rw_pool_check_waiters(error);
}

static void run_handler(rw_call *call, const rw_function *function) {
  const rw_origin *origin = call->origin;
  rw_trace *trace = origin->server->trace;
  rw_time start = rw_trace_now(trace);
  function->handler(call, function->context);
  if (rw_trace_is_recording(trace)) {
    const char *name = call->label[0] != '\0' ? call->label : function->name;
    rw_trace_add(
        trace, &(rw_trace_span){RW_SPAN_HANDLER, start, rw_now(), name, .worker = origin->worker});
  }
}

static void run(rw_task *task) {
  rw_call *call = RW_CONTAINER(task, rw_call, task);
  rw_origin *origin = call->origin;
  rw_server *server = origin->server;
  rw_error error;
  rw_lock(&server->lock);
  if (call->awaited && is_congested(origin)) {
    STAILQ_INSERT_TAIL(&origin->parked, task, next);
    rw_unlock(&server->lock);
    return;
  }
  origin->methods->ref(origin);
  rw_origin_resume(origin);
  dequeue(call);
  if (call->awaited && check_runnable(call, &error) != RW_OK) {
    rw_dispatch_cancel(call, &error);
  }
  bool wanted = call->awaited;  // NOLINT(clang-analyzer-unix.Malloc): `in_pool` holds it
  call->in_handler = wanted;
  rw_function function = *call->function;
  call->function->running += wanted;
  origin->methods->flush_and_unlock(origin);
  if (wanted) {
    rw_nesting_count_open(rw_queue_depth(call->queue), 1);
    rw_this_nesting.depth = rw_depth_below(rw_queue_depth(call->queue));
    run_handler(call, &function);
    rw_this_nesting.depth = 0;
  }
  rw_lock(&server->lock);
  call->function->running -= wanted;
  if (call->function->handler == NULL) {
    pthread_cond_broadcast(&server->calls_changed);
  }
  rw_call_queue *queue = rw_call_queue_of(call);
  bool shares_grew = rw_call_queue_task_ended(call);
  enqueue(rw_serial_leave(call), rw_pool_submit_at_task_end);
  drop_hold(call, &call->in_pool);
  submit_ready(server, queue, rw_pool_submit_at_task_end);
  for (queue = shares_grew ? LIST_FIRST(&server->backlogs) : NULL; queue != NULL;) {
    rw_call_queue *following = LIST_NEXT(queue, backlogs);
    submit_ready(server, queue, rw_pool_submit_at_task_end);
    queue = following;
  }
  rw_unlock(&server->lock);
  origin->methods->unref(origin);
}

void rw_dispatch_submit(rw_call *call, rw_buffer *request) {
  RW_ASSERT_HELD(&call->origin->server->lock);
  RW_ASSERT(call->awaited);
  if (request == NULL) {
    rw_error error =
        rw_error_of(RW_RESOURCE_EXHAUSTED, "the server has no memory for the request: send less");
    rw_dispatch_cancel(call, &error);
    return;
  }
  call->request = request;
  call->in_pool = true;
  call->task.run = run;
  enqueue(rw_serial_arrive(call), rw_pool_submit);
}

static void end_call(rw_call *call, rw_buffer *reply, const rw_error *error) {
  if (rw_is_forked_child()) {
    return;
  }
  rw_origin *origin = call->origin;
  rw_call_queue *queue = rw_call_queue_of(call);
  rw_nesting_count_open(rw_queue_depth(call->queue), -1);
  origin->methods->ref(origin);
  rw_lock(&origin->server->lock);
  if (call->awaited) {
    count_answer(call, error == NULL ? RW_OK : error->code, reply);
    if (error == NULL) {
      origin->methods->answer(origin, call, RW_OK, reply);
    } else {
      answer_with_error(call, error);
    }
    stop_awaiting(call);
  }
  drop_hold(call, &call->in_handler);  // NOLINT(clang-analyzer-unix.Malloc): `in_handler` held it
  submit_ready(origin->server, queue, rw_pool_submit);
  origin->methods->flush_and_unlock(origin);
  origin->methods->unref(origin);
}

void rw_call_reply(rw_call *call, rw_buffer *reply) {
  rw_origin *origin = call->origin;
  rw_error error;
  if (rw_buffer_size(reply) > origin->max_reply || rw_buffer_count(reply) > RW_MAX_SEGMENTS) {
    rw_fail(&error, RW_RESOURCE_EXHAUSTED,
            "the reply has %zu bytes in %zu segments, past the server's limit of %" PRIu64
            " in %d: reply with less, or raise its max_payload",
            rw_buffer_size(reply), rw_buffer_count(reply), origin->max_reply, RW_MAX_SEGMENTS);
    end_call(call, NULL, &error);
    return;
  }
  if (reply == NULL || rw_call_cancelled(call)) {
    end_call(call, NULL, NULL);
    return;
  }
  bool stages =
      rw_lane_of(rw_buffer_size(reply)) == RW_LANE_LARGE && origin->methods->stage != NULL;
  rw_buffer *kept = stages ? origin->methods->stage(origin, reply) : rw_buffer_keep(reply);
  if (kept == NULL) {
    rw_fail(&error, RW_RESOURCE_EXHAUSTED,
            "the server has no memory for a copy of the reply's %zu bytes: reply with less",
            rw_buffer_size(reply));
  }
  end_call(call, kept, kept == NULL ? &error : NULL);
  rw_buffer_unref(kept);
}

void rw_call_fail(rw_call *call, rw_status code, const char *message) {
  rw_error error;
  code = code == RW_OK ? RW_UNKNOWN : rw_status_from_number(code);
  /* To the caller, RW_WORKER_LOST would mean that this very worker is. */
  rw_fail(&error, code == RW_WORKER_LOST ? RW_UNAVAILABLE : code, "%s",
          message == NULL ? "the handler failed" : message);
  end_call(call, NULL, &error);
}

rw_buffer *rw_call_request(const rw_call *call) { return call->request; }

const char *rw_call_function(const rw_call *call) { return call->function->name; }

const rw_identity *rw_call_identity(const rw_call *call) { return &call->origin->identity; }

const rw_certificate_id *rw_call_certificate(const rw_call *call) {
  return &call->origin->certificate;
}

const char *rw_call_worker(const rw_call *call) {
  return from_member(call) ? call->origin->worker : NULL;
}

double rw_call_time_left(const rw_call *call) {
  return rw_seconds(call->deadline == RW_NEVER ? RW_NEVER : RW_MAX(call->deadline - rw_now(), 0));
}

bool rw_call_cancelled(const rw_call *call) { return call->cancelled || rw_is_forked_child(); }

bool rw_call_wait_cancelled(rw_call *call, double seconds) {
  if (!rw_call_cancelled(call)) {
    rw_server *server = call->origin->server;
    rw_time deadline = rw_after(rw_span(seconds));
    rw_lock(&server->lock);
    while (!call->cancelled &&
           rw_pool_wait(server->runtime->pool, &server->calls_changed, &server->lock, deadline)) {
    }
    rw_unlock(&server->lock);
  }
  return rw_call_cancelled(call);
}
