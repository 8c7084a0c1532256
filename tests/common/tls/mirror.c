/* A gRPC server that answers each call with its caller's identity. */
#include "tests/common/tls/mirror.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <stdio.h>

#include "common/base/memory.h"

char server_address[32];

static struct {
  rw_credentials *credentials;
  grpc_server *grpc;
  grpc_completion_queue *queue;
  pthread_t thread;
} server;

static bool completed(grpc_completion_queue *queue, void *tag) {
  return grpc_completion_queue_pluck(queue, tag, gpr_inf_future(GPR_CLOCK_REALTIME), NULL).success;
}

static void answer(grpc_call *call) {
  rw_identity peer;
  rw_error error;
  rw_certificate_id id;
  rw_validity validity;
  rw_status status = rw_credentials_peer(server.credentials, call, &peer, &id, &validity, &error);
  rw_validity_release(&validity);
  grpc_slice text = grpc_slice_from_copied_string(status == RW_OK ? rw_identity_describe(&peer).text
                                                                  : error.message);
  grpc_op operations[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA},
      {.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
       .data.send_status_from_server = {.status = GRPC_STATUS_ABORTED, .status_details = &text}},
  };
  grpc_call_start_batch(call, operations, RW_COUNT(operations), call, NULL);
  completed(server.queue, call);
  grpc_slice_unref(text);
  grpc_call_unref(call);
}

static void *answer_calls(void *tag) {
  for (bool running = true; running;) {
    grpc_call *call = NULL;
    grpc_call_details details;
    grpc_metadata_array metadata;
    grpc_call_details_init(&details);
    grpc_metadata_array_init(&metadata);
    grpc_server_request_call(server.grpc, &call, &details, &metadata, server.queue, server.queue,
                             tag);
    running = completed(server.queue, tag);
    if (running) {
      answer(call);
    }
    grpc_call_details_destroy(&details);
    grpc_metadata_array_destroy(&metadata);
  }
  return NULL;
}

void stop_server(void) {
  if (server.grpc != NULL) {
    grpc_server_shutdown_and_notify(server.grpc, server.queue, &server.grpc);
    completed(server.queue, &server.grpc);
    pthread_join(server.thread, NULL);
    grpc_server_destroy(server.grpc);
    grpc_completion_queue_destroy(server.queue);
    rw_credentials_destroy(server.credentials);
    server.grpc = NULL;
  }
}

void serve(rw_credentials *credentials) {
  stop_server();
  server.credentials = credentials;
  server.queue = grpc_completion_queue_create_for_pluck(NULL);
  server.grpc = grpc_server_create(NULL, NULL);
  grpc_server_register_completion_queue(server.grpc, server.queue, NULL);
  int port = grpc_server_add_http2_port(server.grpc, "127.0.0.1:0",
                                        rw_credentials_for_server(credentials));
  cr_assert_gt(port, 0);
  (void)snprintf(server_address, sizeof server_address, "127.0.0.1:%d", port);
  grpc_server_start(server.grpc);
  pthread_create(&server.thread, NULL, answer_calls, server_address);
}

grpc_status_code call_once(grpc_channel_credentials *credentials, char details[RW_ERROR_SIZE]) {
  grpc_arg arguments[] = {
      {GRPC_ARG_INTEGER, GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, {.integer = 1}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
  };
  grpc_channel *channel = grpc_channel_create(server_address, credentials,
                                              &(grpc_channel_args){RW_COUNT(arguments), arguments});
  grpc_completion_queue *queue = grpc_completion_queue_create_for_pluck(NULL);
  grpc_call *call =
      grpc_channel_create_call(channel, NULL, 0, queue, grpc_slice_from_static_string("/t/Who"),
                               NULL, gpr_inf_future(GPR_CLOCK_REALTIME), NULL);
  grpc_metadata_array trailers = {0};
  grpc_status_code code = GRPC_STATUS_UNKNOWN;
  grpc_slice text;
  grpc_op operations[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA},
      {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {&trailers, &code, &text, NULL}},
  };
  grpc_call_start_batch(call, operations, RW_COUNT(operations), call, NULL);
  completed(queue, call);
  (void)snprintf(details, RW_ERROR_SIZE, "%.*s", (int)GRPC_SLICE_LENGTH(text),
                 (const char *)GRPC_SLICE_START_PTR(text));
  grpc_slice_unref(text);
  grpc_metadata_array_destroy(&trailers);
  grpc_call_unref(call);
  grpc_channel_destroy(channel);
  grpc_completion_queue_destroy(queue);
  return code;
}
