/* Calls bare_server from one thread, without copying or parsing.
 * Usage: bare_client unary|stream|spin ADDRESS ROW... */
#include <grpc/byte_buffer.h>
#include <grpc/credentials.h>
#include <grpc/slice.h>
#include <stdio.h>
#include <string.h>

#include "bench/calls/bare.h"
#include "bench/calls/workload.h"
#include "common/base/memory.h"

typedef struct exchange {
  grpc_call *call;
  bool done;
  grpc_byte_buffer *request;
  grpc_byte_buffer *reply;
  grpc_metadata_array headers;
  grpc_metadata_array trailers;
  grpc_status_code status;
  grpc_slice details;
} exchange;

typedef struct caller {
  grpc_channel *channel;
  grpc_completion_queue *queue;
  void *method;
  bool spin;
  exchange slots[BENCH_SLOTS];
} caller;

static grpc_call *new_call(const caller *self) {
  return grpc_channel_create_registered_call(self->channel, NULL, 0, self->queue, self->method,
                                             gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

static grpc_byte_buffer *wrap(rw_bytes bytes) {
  grpc_slice slice = grpc_slice_from_static_buffer(bytes.data, bytes.size);
  return grpc_raw_byte_buffer_create(&slice, 1);
}

static void poll_until_done(const caller *self, exchange *awaited) {
  while (!awaited->done) {
    grpc_event event = bare_next(self->queue, self->spin);
    bench_require(event.success, "a batch failed");
    ((exchange *)event.tag)->done = true;
  }
  awaited->done = false;
}

static void unary_start(void *context, size_t slot, rw_bytes request) {
  caller *self = context;
  exchange *call = &self->slots[slot];
  *call = (exchange){.call = new_call(self), .request = wrap(request)};
  grpc_op ops[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA},
      {.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {call->request}},
      {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
      {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&call->headers}},
      {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&call->reply}},
      {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {&call->trailers, &call->status, &call->details, NULL}},
  };
  bare_start(call->call, ops, RW_COUNT(ops), call);
}

static void unary_wait(void *context, size_t slot) {
  caller *self = context;
  exchange *call = &self->slots[slot];
  poll_until_done(self, call);
  if (call->status != GRPC_STATUS_OK) {
    bench_fail(grpc_slice_to_c_string(call->details));
  }
  grpc_slice_unref(call->details);
  grpc_metadata_array_destroy(&call->headers);
  grpc_metadata_array_destroy(&call->trailers);
  grpc_call_unref(call->call);
}

static void unary_call(void *context, rw_bytes request) {
  unary_start(context, 0, request);
  unary_wait(context, 0);
}

static void stream_open(caller *self) {
  exchange *stream = &self->slots[0];
  stream->call = new_call(self);
  grpc_op ops[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA},
      {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&stream->headers}},
  };
  bare_start(stream->call, ops, RW_COUNT(ops), stream);
  poll_until_done(self, stream);
}

static void stream_call(void *context, rw_bytes request) {
  caller *self = context;
  exchange *stream = &self->slots[0];
  stream->request = wrap(request);
  grpc_op ops[] = {
      {.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {stream->request}},
      {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->reply}},
  };
  bare_start(stream->call, ops, RW_COUNT(ops), stream);
  poll_until_done(self, stream);
}

static bool take(void *context, size_t slot, rw_bytes expected) {
  exchange *call = &((caller *)context)->slots[slot];
  bench_require(call->reply != NULL, "a call ended with no reply");
  const grpc_slice_buffer *slices = &call->reply->data.raw.slice_buffer;
  bool same = true;
  for (size_t i = 0; same && i < slices->count; i++) {
    const grpc_slice *slice = &slices->slices[i];
    same = bench_consume(&expected, GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice));
  }
  grpc_byte_buffer_destroy(call->request);
  grpc_byte_buffer_destroy(call->reply);
  return same && expected.size == 0;
}

int main(int argc, char **argv) {
  static caller self;
  bench_require(argc >= 3, "usage: bare_client unary|stream|spin ADDRESS ROW...");
  self.spin = strcmp(argv[1], "spin") == 0;
  bool unary = strcmp(argv[1], "unary") == 0;
  grpc_channel_credentials *tls = rw_credentials_for_channel(bare_init(), RW_EXPECT_WORKER);
  self.channel = grpc_channel_create(argv[2], tls, bare_arguments());
  self.queue = grpc_completion_queue_create_for_next(NULL);
  self.method =
      grpc_channel_register_call(self.channel, unary ? BARE_UNARY : BARE_STREAM, NULL, NULL);
  if (unary) {
    bench_run(&(bench_echo){unary_call, unary_start, unary_wait, take, &self}, argv + 3);
  } else {
    stream_open(&self);
    bench_run(&(bench_echo){.call = stream_call, .take = take, .context = &self}, argv + 3);
  }
  /* gRPC's threads are still running, so exit handlers must not. */
  fflush(stdout);
  _Exit(EXIT_SUCCESS);
}
