/* Traces are served on the polling thread. Stacks are taken on a thread of their own, since every
 * slot of the pool may be waiting for the GIL. */
#include "agent/inspector.h"

#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "common/grpc/slices.h"
#include "proto/inspect.upb.h"

enum { MAX_REQUEST = 4096, REPLY_LIMIT = 256 * 1024, LOG_LIMIT = 8 * 1024 };

typedef struct inspection {
  rw_inspector *inspector;
  rw_stream *stream;
  rw_method method;
  rw_identity caller;
  rw_certificate_id certificate;
  rw_address origin;
  bool has_origin;
  bool awaits_stack;
  LIST_ENTRY(inspection) waiting;
} inspection;

struct rw_inspector {
  rw_runtime *runtime;
  rw_mutex lock;
  pthread_cond_t work;
  pthread_t thread; /* started on first use */
  bool has_thread;
  bool stopped;
  LIST_HEAD(, inspection) waiting;
  rw_text_line warning; /* yet to be logged; or empty */
  uint64_t trace_id;
  rw_time trace_deadline;
  rw_timer trace_expiry;
};

static _Atomic rw_stack_fn stack_source;

void rw_inspector_set_stack_source(rw_stack_fn source) { stack_source = source; }

static void log_stack(const char *warning) {
  rw_log(RW_LOG_WARNING, "%s", warning);
  rw_stack_fn source = stack_source;
  char *text = source != NULL && rw_log_enabled(RW_LOG_WARNING) ? source(LOG_LIMIT) : NULL;
  for (char *rest = text, *line = NULL; (line = strsep(&rest, "\n")) != NULL && *line != '\0';) {
    rw_log(RW_LOG_WARNING, "  %s", line);
  }
  free(text);
}

static rw_buffer *encode_stack(void) {
  rw_stack_fn source = stack_source;
  char *text = source == NULL ? NULL : source(REPLY_LIMIT);
  const char *otherwise = source == NULL ? "It has no Python stack: it is not a Python program.\n"
                                         : "Its stack could not be read: try again.\n";
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Stack *stack = rankwire_v1_Stack_new(arena);
  rankwire_v1_Stack_set_text(stack, rw_view_copy(text != NULL ? text : otherwise, arena));
  free(text);
  return rw_message_encode(stack, &rankwire__v1__Stack_msg_init, arena);
}

static void stop_waiting(inspection *call) {
  if (call->awaits_stack) {
    LIST_REMOVE(call, waiting);
    call->awaits_stack = false;
  }
}

/* All the calls that wait share one stack. */
static void answer_waiting(rw_inspector *inspector) {
  rw_unlock(&inspector->lock);
  rw_buffer *reply = encode_stack();
  rw_lock(&inspector->lock);
  LIST_EACH_SAFE (call, &inspector->waiting, waiting) {
    rw_stream_send(call->stream, reply);
    rw_stream_finish(call->stream, NULL);
    stop_waiting(call);
  }
  rw_buffer_unref(reply);
}

static void *take_stacks(void *context) {
  rw_inspector *inspector = context;
  rw_lock(&inspector->lock);
  for (;;) {
    if (inspector->warning.text[0] != '\0') {
      rw_text_line warning = inspector->warning;
      inspector->warning.text[0] = '\0';
      rw_unlock(&inspector->lock);
      log_stack(warning.text);
      rw_lock(&inspector->lock);
    } else if (inspector->stopped) {
      rw_unlock(&inspector->lock);
      return NULL;
    } else if (!LIST_EMPTY(&inspector->waiting)) {
      answer_waiting(inspector);
    } else {
      rw_cond_wait_until(&inspector->work, &inspector->lock, RW_NEVER);
    }
  }
}

static rw_status wake_thread(rw_inspector *inspector, rw_error *error) {
  RW_ASSERT_HELD(&inspector->lock);
  if (!inspector->has_thread) {
    RW_TRY(rw_thread_start(&inspector->thread, "rw-inspector", take_stacks, inspector, error));
    inspector->has_thread = true;
  }
  pthread_cond_signal(&inspector->work);
  return RW_OK;
}

void rw_inspector_log_stack(rw_inspector *inspector, const char *text) {
  rw_lock(&inspector->lock);
  if (!inspector->stopped && wake_thread(inspector, NULL) == RW_OK) {
    rw_text_copy(inspector->warning.text, sizeof inspector->warning.text, text);
  } else {
    rw_log(RW_LOG_WARNING, "%s", text);
  }
  rw_unlock(&inspector->lock);
}

static void audit(const inspection *call, const char *event) {
  const rw_runtime *runtime = call->inspector->runtime;
  const rw_identity *self = rw_credentials_self(runtime->credentials);
  rw_telemetry_access(runtime->telemetry, event, self->tenant, self->job,
                      rw_worker_table_self(runtime->workers).name, &call->caller,
                      &call->certificate, call->has_origin ? &call->origin : NULL);
}

static rw_trace *trace_of(const rw_inspector *inspector) {
  return rw_activity_trace(inspector->runtime->activity);
}

static void expire_trace(rw_timer *timer) {
  rw_inspector *inspector = RW_CONTAINER(timer, rw_inspector, trace_expiry);
  rw_lock(&inspector->lock);
  if (rw_now() >= inspector->trace_deadline) { /* or else another has just begun */
    rw_buffer_unref(rw_trace_stop(trace_of(inspector)));
  }
  rw_unlock(&inspector->lock);
}

static rw_status serve_trace(const inspection *call, const rankwire_v1_InspectRequest *request,
                             rw_error *error) {
  rw_inspector *inspector = call->inspector;
  rw_trace *trace = trace_of(inspector);
  rw_time span = rw_span(rankwire_v1_InspectRequest_record_seconds(request));
  if (rankwire_v1_InspectRequest_collect(request)) {
    if (!rw_trace_is_recording(trace) ||
        inspector->trace_id != rankwire_v1_InspectRequest_trace_id(request)) {
      return rw_fail(error, RW_ABORTED,
                     "it no longer records this trace: another has begun, or this one has expired");
    }
    rw_activity_trace_open_waits(inspector->runtime->activity);
    rw_buffer *spans = rw_trace_stop(trace);
    rw_stream_send(call->stream, spans);
    rw_buffer_unref(spans);
    return RW_OK;
  }
  if (span > 0) {
    if (!rw_trace_start(trace)) {
      return rw_fail(error, RW_RESOURCE_EXHAUSTED, "it has no memory for a trace");
    }
    audit(call, "trace");
    inspector->trace_id = rankwire_v1_InspectRequest_trace_id(request);
    inspector->trace_deadline = rw_after(span);
    rw_timer_start(inspector->runtime->timers, &inspector->trace_expiry, inspector->trace_deadline);
  }
  enum { NOW_TAG = 0x08 };
  grpc_byte_buffer *reply = rw_slices_create();
  rw_slices_append_number(reply, NOW_TAG, (size_t)rw_now());
  rw_stream_write(call->stream, reply);
  return RW_OK;
}

static rw_status serve(inspection *call, const grpc_byte_buffer *message, upb_Arena *arena,
                       rw_error *error) {
  rw_inspector *inspector = call->inspector;
  if (inspector->stopped) {
    return rw_fail(error, RW_UNAVAILABLE, "the worker has stopped");
  }
  const rankwire_v1_InspectRequest *request = NULL;
  if (message != NULL && message->data.raw.slice_buffer.length <= MAX_REQUEST) {
    upb_StringView bytes = rw_slices_flatten(message, arena);
    request = rankwire_v1_InspectRequest_parse(bytes.data, bytes.size, arena);
  }
  if (request == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the call needs an InspectRequest of up to %d bytes",
                   MAX_REQUEST);
  }
  RW_TRY(rw_access_check_job(rankwire_v1_InspectRequest_job(request),
                             rw_credentials_self(inspector->runtime->credentials), error));
  rw_worker_self self = rw_worker_table_self(inspector->runtime->workers);
  upb_StringView wanted = rankwire_v1_InspectRequest_worker(request);
  if (wanted.size > 0 && !rw_view_equals(wanted, self.name)) {
    return rw_fail(error, RW_NOT_FOUND, "this address is taken by worker \"%s\"", self.name);
  }
  if (call->method == RW_METHOD_TRACE) {
    return serve_trace(call, request, error);
  }
  RW_TRY(wake_thread(inspector, error));
  audit(call, "stack");
  call->awaits_stack = true;
  LIST_INSERT_HEAD(&inspector->waiting, call, waiting);
  return RW_OK;
}

static bool on_request(void *context, const grpc_byte_buffer *message) {
  inspection *call = context;
  upb_Arena *arena = rw_arena_create();
  rw_error error;
  rw_lock(&call->inspector->lock);
  if (message == NULL && call->method == RW_METHOD_TRACE) {
    rw_stream_finish(call->stream, NULL);
  } else if (serve(call, message, arena, &error) != RW_OK) {
    rw_stream_finish(call->stream, &error);
  }
  rw_unlock(&call->inspector->lock);
  upb_Arena_Free(arena);
  return false;
}

/* The next request is read only now, so a caller that reads no answers has one waiting at most. */
static void on_written(void *context) {
  const inspection *call = context;
  if (call->method == RW_METHOD_TRACE) {
    rw_stream_read_on(call->stream);
  }
}

static void on_closed(void *context, rw_status code RW_UNUSED, const char *details RW_UNUSED) {
  inspection *call = context;
  rw_lock(&call->inspector->lock);
  stop_waiting(call);
  rw_unlock(&call->inspector->lock);
  rw_stream_release(call->stream);
  free(call);
}

static void on_call(void *inspector, const rw_incoming *incoming) {
  static const rw_stream_events events = {on_request, on_written, on_closed};
  inspection *call = RW_NEW(inspection);
  *call = (inspection){inspector, incoming->stream, incoming->method, .caller = incoming->caller,
                       .certificate = incoming->certificate};
  call->has_origin = rw_incoming_address(incoming, &call->origin);
  rw_stream_start(call->stream, &events, call);
}

rw_inspector *rw_inspector_create(rw_runtime *runtime, rw_listener *listener) {
  rw_inspector *inspector = RW_NEW(rw_inspector);
  *inspector =
      (rw_inspector){runtime, RW_MUTEX(RW_LOCK_INSPECTOR), .trace_expiry.fire = expire_trace};
  rw_cond_init(&inspector->work);
  rw_listener_route(listener, RW_METHOD_GET_STACK, MAX_REQUEST, on_call, inspector);
  rw_listener_route(listener, RW_METHOD_TRACE, MAX_REQUEST, on_call, inspector);
  return inspector;
}

void rw_inspector_stop(rw_inspector *inspector) {
  rw_lock(&inspector->lock);
  inspector->stopped = true;
  pthread_cond_signal(&inspector->work);
  rw_unlock(&inspector->lock);
  if (inspector->has_thread) {
    pthread_join(inspector->thread, NULL);
  }
  rw_timer_finish(inspector->runtime->timers, &inspector->trace_expiry);
  rw_buffer_unref(rw_trace_stop(trace_of(inspector)));
}
