/* RpcBaseService: unary calls from stock gRPC clients. */
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "proto/rpc.upb.h"
#include "server/services.h"
#include "server/unary_memory_budget.h"

/* Room in a request for the function's name and for protobuf's tags. */
enum { REQUEST_OVERHEAD = 1024 };
/* About what gRPC holds for an open call. */
enum { CALL_FOOTPRINT = 16 * 1024 };

/* In the server's arena. A call's last events may come after the runtime and its settings are gone.
 */
typedef struct service {
  rw_server *server;
  rw_unary_budget *budget;
  uint64_t max_backlog;
} service;

typedef struct unary {
  rw_origin origin;
  service *service;
  rw_unary_share share;
  atomic_size_t references;
  rw_stream *stream;
  rw_function *function; /* set beforehand for Send */
  rw_time deadline;
  /* From the metadata; one byte over the limit, so that a longer name matches none. */
  char name[RW_MAX_NAME + 2];
  bool answered;
  bool answer_due; /* nobody has taken it upon itself to send the answer yet */
  rw_status code;
  rw_buffer *payload;
} unary;

static unary *unary_of(rw_origin *origin) { return RW_CONTAINER(origin, unary, origin); }

static void ref(rw_origin *origin) { unary_of(origin)->references++; }

static void unref(rw_origin *origin) {
  unary *call = unary_of(origin);
  if (--call->references == 0) {
    rw_buffer_unref(call->payload);
    rw_stream_release(call->stream);
    rw_server_unref(origin->server);
    free(call);
  }
}

static void dequeued(rw_origin *origin, const rw_call *call) {
  origin->server->unary_backlog -= call->cost;
}

static void answer(rw_origin *origin, const rw_call *answered RW_UNUSED, rw_status code,
                   rw_buffer *payload) {
  unary *call = unary_of(origin);
  call->answered = true;
  call->answer_due = true;
  call->code = code;
  call->payload = rw_buffer_ref(payload);
  rw_unary_hold(call->service->budget, &call->share, rw_buffer_size(payload));
}

static void send_answer(const unary *call) {
  if (call->code == RW_OK) {
    grpc_byte_buffer *response = rw_slices_create_field(rw_buffer_size(call->payload));
    rw_slices_append_all(response, call->payload);
    rw_stream_write(call->stream, response);
    rw_stream_finish(call->stream, NULL);
    return;
  }
  rw_bytes text = rw_buffer_segment(call->payload, 0);
  rw_error error = rw_error_of(call->code, "%.*s", (int)text.size, (const char *)text.data);
  rw_stream_finish(call->stream, &error);
}

static void flush_and_unlock(rw_origin *origin) {
  unary *call = unary_of(origin);
  bool due = call->answer_due;
  call->answer_due = false;
  rw_unlock(&origin->server->lock);
  if (due) {
    send_answer(call);
  }
}

static void close_call(rw_origin *origin, const rw_error *reason) {
  unary *call = unary_of(origin);
  if (call->answer_due) {
    call->answer_due = false;
    send_answer(call);
  } else if (!call->answered) {
    rw_stream_finish(call->stream, reason);
  }
}

static rw_status check_backlog(const service *self, rw_error *error) {
  if ((uint64_t)self->server->unary_backlog > self->max_backlog) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "the server's queue is full, and the call did not run: try again later");
  }
  return RW_OK;
}

static bool start_reading(rw_unary_share *share) {
  unary *call = RW_CONTAINER(share, unary, share);
  rw_error error;
  if (check_backlog(call->service, &error) != RW_OK) {
    rw_stream_finish(call->stream, &error);
    return false;
  }
  rw_stream_read_on(call->stream);
  return true;
}

static rw_status enqueue(unary *call, upb_StringView name, size_t size, rw_buffer *payload,
                         rw_error *error) {
  rw_server *server = call->origin.server;
  RW_TRY(rw_dispatch_admit(&call->origin, name, "", size, &call->function, error));
  RW_TRY(check_backlog(call->service, error));
  rw_call *queued = rw_dispatch_begin(&call->origin, call->function, "", call->deadline);
  queued->cost = (int64_t)(size + CALL_FOOTPRINT);
  server->unary_backlog += queued->cost;
  rw_dispatch_submit(queued, rw_buffer_ref(payload));
  return RW_OK;
}

static rw_status decode(const grpc_byte_buffer *message, paddle_distributed_RpcRequest *request,
                        upb_Arena *arena, rw_error *error) {
  upb_StringView bytes;
  rw_status status = RW_INVALID_ARGUMENT;
  if (message != NULL) {
    status = rw_slices_try_flatten(message, arena, &bytes)
                 ? rw_message_try_decode(bytes, request, &paddle__distributed__RpcRequest_msg_init,
                                         arena)
                 : RW_RESOURCE_EXHAUSTED;
  }
  if (status == RW_RESOURCE_EXHAUSTED) {
    return rw_fail(error, status, "the server has no memory for the request, and did not run it");
  }
  return status == RW_OK ? RW_OK
                         : rw_fail(error, status,
                                   "the call brought no well-formed paddle.distributed.RpcRequest");
}

static bool on_request(void *context, const grpc_byte_buffer *message) {
  unary *call = context;
  upb_Arena *arena = rw_arena_create();
  paddle_distributed_RpcRequest *request = paddle_distributed_RpcRequest_new(arena);
  rw_error error;
  rw_status status = decode(message, request, arena, &error);
  upb_StringView name = paddle_distributed_RpcRequest_function(request);
  upb_StringView body = paddle_distributed_RpcRequest_message(request);
  rw_buffer *payload = status == RW_OK ? rw_buffer_copy(body.data, body.size) : NULL;
  rw_lock(&call->origin.server->lock);
  if (status == RW_OK) {
    status = enqueue(call, name.size > 0 ? name : rw_view(call->name), body.size, payload, &error);
  }
  /* The request now counts in the backlog, or is dropped. */
  rw_unary_hold(call->service->budget, &call->share, rw_buffer_size(call->payload));
  flush_and_unlock(&call->origin);
  if (status != RW_OK) {
    rw_stream_finish(call->stream, &error);
  }
  rw_buffer_unref(payload);
  upb_Arena_Free(arena);
  return false;
}

static void on_closed(void *context, rw_status code RW_UNUSED, const char *details RW_UNUSED) {
  unary *call = context;
  rw_origin *origin = &call->origin;
  rw_lock(&origin->server->lock);
  rw_origin_closed(origin);
  rw_unary_leave(call->service->budget, &call->share);
  rw_unlock(&origin->server->lock);
  unref(origin);
}

static void echo(rw_call *call, void *context RW_UNUSED) {
  rw_call_reply(call, rw_call_request(call));
}

static void serve(void *context, const rw_incoming *incoming) {
  static const rw_origin_methods methods = {.dequeued = dequeued,
                                            .answer = answer,
                                            .flush_and_unlock = flush_and_unlock,
                                            .close = close_call,
                                            .ref = ref,
                                            .unref = unref};
  static const rw_stream_events events = {.received = on_request, .closed = on_closed};
  service *self = context;
  rw_server *server = self->server;
  const rw_settings *settings = &server->runtime->settings;
  unary *call = RW_NEW(unary);
  call->service = self;
  call->references = 1;
  call->stream = incoming->stream;
  call->function = incoming->method == RW_METHOD_SEND ? &server->send : NULL;
  call->deadline = incoming->deadline;
  rw_view_to_string(call->name, sizeof call->name,
                    rw_metadata_find(incoming->metadata, RW_KEY_FUNCTION));
  call->origin.max_request = settings->max_client_payload;
  call->origin.max_reply = RW_MIN(settings->max_payload, (uint64_t)INT32_MAX - REQUEST_OVERHEAD);
  rw_stream_start_paused(call->stream, &events, call);
  rw_error error;
  rw_lock(&server->lock);
  rw_origin_open(&call->origin, &methods, server, incoming);
  if (rw_unary_enter(self->budget, &call->share, incoming, &error) != RW_OK) {
    rw_stream_finish(call->stream, &error);
  }
  rw_unlock(&server->lock);
}

void rw_base_service_attach(rw_server *server) {
  const rw_settings *settings = &server->runtime->settings;
  server->send = (rw_function){.name = "Send", .handler = echo};
  service *self = upb_Arena_Malloc(server->arena, sizeof *self);
  self->server = server;
  self->max_backlog = RW_BACKLOG_WINDOWS * settings->queue_bytes;
  self->budget = rw_unary_budget_create(settings->max_client_payload,
                                        RW_MAX(self->max_backlog, 2 * settings->max_client_payload),
                                        start_reading, server->arena);
  size_t max_message = settings->max_client_payload + REQUEST_OVERHEAD;
  rw_listener_route(server->listener, RW_METHOD_SEND, max_message, serve, self);
  rw_listener_route(server->listener, RW_METHOD_INVOKE, max_message, serve, self);
}
