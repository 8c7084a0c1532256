/* Dials a stream, sends its requests one by one, and waits until it has closed. */
#include "common/grpc/blocking_call.h"

#include "common/base/text.h"
#include "common/grpc/slices.h"

typedef struct running_call {
  rw_blocking_call *call;
  rw_mutex lock;
  pthread_cond_t done;
  rw_stream *stream;
  bool closed;
  bool has_last_reply;
} running_call;

static bool on_received(void *context, const grpc_byte_buffer *message) {
  running_call *running = context;
  rw_blocking_call *call = running->call;
  if (message == NULL || running->has_last_reply) {
    return true;
  }
  call->answered = true;
  call->no_memory = !rw_slices_try_flatten(message, call->arena, &call->reply);
  rw_buffer *next = call->next_request == NULL || call->no_memory ? NULL : call->next_request(call);
  running->has_last_reply = next == NULL;
  if (next == NULL) {
    rw_stream_finish(running->stream, NULL);
  } else {
    rw_stream_send(running->stream, next);
    rw_buffer_unref(next);
  }
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  running_call *running = context;
  rw_lock(&running->lock);
  running->closed = true;
  running->call->code = code;
  rw_text_copy(running->call->details, sizeof running->call->details, details);
  pthread_cond_signal(&running->done);
  rw_unlock(&running->lock);
}

void rw_blocking_call_run(rw_blocking_call *call, const rw_runtime *runtime, const rw_dial *dial,
                          rw_buffer *request, rw_time deadline) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  running_call running = {call, RW_MUTEX(RW_LOCK_STATUS_QUERY),
                          .stream = rw_stream_dial(runtime, dial)};
  rw_cond_init(&running.done);
  rw_stream_start(running.stream, &events, &running);
  rw_stream_send(running.stream, request);
  rw_buffer_unref(request);
  if (call->next_request == NULL) {
    rw_stream_finish(running.stream, NULL);
  }
  rw_lock(&running.lock);
  while (!running.closed) {
    if (!rw_pool_wait(runtime->pool, &running.done, &running.lock, deadline)) {
      rw_stream_cancel(running.stream);
      deadline = RW_NEVER;
    }
  }
  rw_unlock(&running.lock);
  rw_stream_release(running.stream);
}
