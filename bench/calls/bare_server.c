/* Echoes on one thread, without copying or parsing. Prints its address; runs until it is killed.
 * Usage: bare_server unary|stream|spin */
#include <grpc/byte_buffer.h>
#include <grpc/credentials.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

#include "bench/calls/bare.h"
#include "bench/calls/workload.h"
#include "common/base/memory.h"

typedef struct service {
  grpc_server *server;
  grpc_completion_queue *queue;
  void *unary;
  void *stream;
} service;

/* Serves one call after another. */
typedef struct responder {
  bool streaming;
  enum { ACCEPTING, READING, ENDING } state;
  grpc_call *call;
  grpc_metadata_array metadata;
  gpr_timespec deadline;
  grpc_byte_buffer *received;
  int cancelled;
} responder;

static void accept_call(const service *on, responder *self) {
  self->state = ACCEPTING;
  grpc_metadata_array_init(&self->metadata);
  grpc_call_error result = grpc_server_request_registered_call(
      on->server, self->streaming ? on->stream : on->unary, &self->call, &self->deadline,
      &self->metadata, self->streaming ? NULL : &self->received, on->queue, on->queue, self);
  bench_require(result == GRPC_CALL_OK, "gRPC refused to accept a call");
}

static void answer(responder *self) {
  grpc_byte_buffer *message = self->received;
  self->received = NULL;
  grpc_op ops[4];
  size_t count = 0;
  if (self->state == ACCEPTING) {
    ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
  }
  if (message != NULL) {
    ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {message}};
  }
  if (self->streaming && (message != NULL || self->state == ACCEPTING)) {
    self->state = READING;
    ops[count++] = (grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&self->received}};
  } else {
    self->state = ENDING;
    ops[count++] = (grpc_op){.op = GRPC_OP_SEND_STATUS_FROM_SERVER};
    ops[count++] = (grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                             .data.recv_close_on_server = {&self->cancelled}};
  }
  bare_start(self->call, ops, count, self);
  /* The batch has taken the message's slices. */
  grpc_byte_buffer_destroy(message);
}

static void advance(const service *on, responder *self) {
  if (self->state == ENDING) {
    grpc_call_unref(self->call);
    grpc_metadata_array_destroy(&self->metadata);
    accept_call(on, self);
  } else {
    answer(self);
  }
}

static service listen_on_loopback(const rw_credentials *credentials) {
  service on = {.server = grpc_server_create(bare_arguments(), NULL),
                .queue = grpc_completion_queue_create_for_next(NULL)};
  on.unary = grpc_server_register_method(on.server, BARE_UNARY, NULL,
                                         GRPC_SRM_PAYLOAD_READ_INITIAL_BYTE_BUFFER, 0);
  on.stream = grpc_server_register_method(on.server, BARE_STREAM, NULL, GRPC_SRM_PAYLOAD_NONE, 0);
  grpc_server_register_completion_queue(on.server, on.queue, NULL);
  int port =
      grpc_server_add_http2_port(on.server, "127.0.0.1:0", rw_credentials_for_server(credentials));
  bench_require(port != 0, "cannot listen on loopback");
  grpc_server_start(on.server);
  printf("127.0.0.1:%d\n", port);
  fflush(stdout);
  return on;
}

int main(int argc, char **argv) {
  static responder responders[2 * BENCH_SLOTS] = {{.streaming = true}};
  bench_require(argc == 2, "usage: bare_server unary|stream|spin");
  bool spin = strcmp(argv[1], "spin") == 0;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  service on = listen_on_loopback(bare_init());
  for (size_t i = 0; i < RW_COUNT(responders); i++) {
    accept_call(&on, &responders[i]);
  }
  for (;;) {
    advance(&on, bare_next(on.queue, spin).tag);
  }
}
