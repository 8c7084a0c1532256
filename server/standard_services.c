/* Serves the calls of health checking and reflection. */
#include "server/standard_services.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/grpc/slices.h"
#include "proto/standard/health.upb.h"
#include "server/reflection.h"

typedef struct standard_call {
  rw_standard *standard;
  rw_stream *stream;
  rw_method method;
  bool awaits_stop; /* a Watch that was last told SERVING */
  LIST_ENTRY(standard_call) calls;
} standard_call;

struct rw_standard {
  rw_service_names services;
  rw_mutex lock;
  LIST_HEAD(, standard_call) calls;
  bool stopping;
  bool closed;
  bool destroyed;
};

static const rw_error port_closed = {.code = RW_UNAVAILABLE, .message = "the server has stopped"};

rw_standard *rw_standard_create(void) {
  rw_standard *standard = RW_NEW(rw_standard);
  rw_mutex_init(&standard->lock, RW_LOCK_STANDARD_SERVICES);
  return standard;
}

static void free_if_unused_and_unlock(rw_standard *standard) {
  bool unused = standard->destroyed && LIST_EMPTY(&standard->calls);
  rw_unlock(&standard->lock);
  if (unused) {
    free(standard);
  }
}

void rw_standard_destroy(rw_standard *standard) {
  rw_lock(&standard->lock);
  standard->destroyed = true;
  free_if_unused_and_unlock(standard);
}

static bool has_service(const rw_standard *standard, upb_StringView name) {
  for (size_t i = 0; i < standard->services.count; i++) {
    if (upb_StringView_IsEqual(standard->services.names[i], name)) {
      return true;
    }
  }
  return false;
}

void rw_standard_offer(rw_standard *standard, rw_method method) {
  const char *start = rw_method_path(method) + 1;
  upb_StringView name = {start, strcspn(start, "/")};
  if (!has_service(standard, name)) {
    standard->services.names[standard->services.count++] = name;
  }
}

static void send_health(standard_call *call, int status) {
  enum { STATUS_TAG = 0x08 };
  grpc_byte_buffer *response = rw_slices_create();
  rw_slices_append_number(response, STATUS_TAG, (size_t)status);
  rw_stream_write(call->stream, response);
  call->awaits_stop = call->method == RW_METHOD_HEALTH_WATCH &&
                      status == grpc_health_v1_HealthCheckResponse_SERVING;
}

static rw_status answer_health(standard_call *call, upb_StringView bytes, upb_Arena *arena,
                               rw_error *error) {
  rw_standard *standard = call->standard;
  const grpc_health_v1_HealthCheckRequest *request =
      grpc_health_v1_HealthCheckRequest_parse(bytes.data, bytes.size, arena);
  if (request == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the message is no HealthCheckRequest");
  }
  upb_StringView service = grpc_health_v1_HealthCheckRequest_service(request);
  bool known = service.size == 0 || has_service(standard, service);
  if (!known && call->method == RW_METHOD_HEALTH_CHECK) {
    return rw_fail(
        error, RW_NOT_FOUND,
        "this port has no such service: give a full name that reflection lists, or none");
  }
  rw_lock(&standard->lock);
  if (!known) {
    send_health(call, grpc_health_v1_HealthCheckResponse_SERVICE_UNKNOWN);
  } else if (standard->stopping) {
    send_health(call, grpc_health_v1_HealthCheckResponse_NOT_SERVING);
  } else {
    send_health(call, grpc_health_v1_HealthCheckResponse_SERVING);
  }
  if (call->method == RW_METHOD_HEALTH_CHECK) {
    rw_stream_finish(call->stream, NULL);
  }
  rw_unlock(&standard->lock);
  return RW_OK;
}

static rw_status answer_reflection(const standard_call *call, upb_StringView bytes,
                                   rw_error *error) {
  rw_buffer *response = rw_reflection_answer(bytes, &call->standard->services);
  if (response == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the message is no ServerReflectionRequest");
  }
  rw_stream_send(call->stream, response);
  rw_buffer_unref(response);
  return RW_OK;
}

static bool reflects(const standard_call *call) {
  return call->method == RW_METHOD_REFLECT || call->method == RW_METHOD_REFLECT_ALPHA;
}

static rw_status answer(standard_call *call, const grpc_byte_buffer *message, upb_Arena *arena,
                        rw_error *error) {
  if (message == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the call brought no request");
  }
  if (message->data.raw.slice_buffer.length > RW_STANDARD_MAX_REQUEST) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "a request to %s may have %d bytes: send less",
                   rw_method_path(call->method), RW_STANDARD_MAX_REQUEST);
  }
  upb_StringView bytes = rw_slices_flatten(message, arena);
  return reflects(call) ? answer_reflection(call, bytes, error)
                        : answer_health(call, bytes, arena, error);
}

static bool on_request(void *context, const grpc_byte_buffer *message) {
  standard_call *call = context;
  if (message == NULL && reflects(call)) {
    rw_stream_finish(call->stream, NULL);
    return false;
  }
  upb_Arena *arena = rw_arena_create();
  rw_error error;
  if (answer(call, message, arena, &error) != RW_OK) {
    rw_stream_finish(call->stream, &error);
  }
  upb_Arena_Free(arena);
  return false;
}

/* The next request is read only now, so a caller that reads no answers has one waiting at most. */
static void on_written(void *context) {
  const standard_call *call = context;
  if (reflects(call)) {
    rw_stream_read_on(call->stream);
  }
}

static void on_closed(void *context, rw_status code RW_UNUSED, const char *details RW_UNUSED) {
  standard_call *call = context;
  rw_lock(&call->standard->lock);
  LIST_REMOVE(call, calls);
  free_if_unused_and_unlock(call->standard);
  rw_stream_release(call->stream);
  free(call);
}

void rw_standard_serve(void *context, const rw_incoming *incoming) {
  static const rw_stream_events events = {on_request, on_written, on_closed};
  rw_standard *standard = context;
  standard_call *call = RW_NEW(standard_call);
  call->standard = standard;
  call->stream = incoming->stream;
  call->method = incoming->method;
  rw_stream_start(call->stream, &events, call);
  rw_lock(&standard->lock);
  LIST_INSERT_HEAD(&standard->calls, call, calls);
  if (standard->closed) {
    rw_stream_finish(call->stream, &port_closed);
  }
  rw_unlock(&standard->lock);
}

void rw_standard_report_stopping(rw_standard *standard) {
  rw_lock(&standard->lock);
  standard->stopping = true;
  LIST_EACH (each, &standard->calls, calls) {
    if (each->awaits_stop) {
      send_health(each, grpc_health_v1_HealthCheckResponse_NOT_SERVING);
    }
  }
  rw_unlock(&standard->lock);
}

void rw_standard_close(rw_standard *standard) {
  rw_standard_report_stopping(standard);
  rw_lock(&standard->lock);
  standard->closed = true;
  LIST_EACH (each, &standard->calls, calls) {
    if (reflects(each)) {
      /* A status would wait behind an answer that the caller does not read. */
      rw_stream_cancel_with(each->stream, &port_closed);
    } else {
      rw_stream_finish(each->stream, &port_closed);
    }
  }
  rw_unlock(&standard->lock);
}
