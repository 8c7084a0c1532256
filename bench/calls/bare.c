/* What the client and the server on bare gRPC share. */
#include "bench/calls/bare.h"

#include "bench/calls/workload.h"
#include "common/base/memory.h"
#include "common/threads/spinner.h"

const rw_credentials *bare_init(void) {
  static rw_credentials *credentials;
  rw_error error = {0};
  rw_settings settings;
  grpc_init();
  bench_require(rw_settings_resolve(NULL, &settings, &error) == RW_OK &&
                    rw_credentials_load(&settings, RW_ROLE_WORKER, &credentials, &error) == RW_OK,
                error.message);
  return credentials;
}

const grpc_channel_args *bare_arguments(void) {
  static grpc_arg list[] = {
      {GRPC_ARG_INTEGER, GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, {.integer = -1}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_RETRIES, {.integer = 0}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ALLOW_REUSEPORT, {.integer = 0}},
  };
  static const grpc_channel_args arguments = {RW_COUNT(list), list};
  return &arguments;
}

void bare_start(grpc_call *call, const grpc_op *ops, size_t count, void *tag) {
  grpc_call_error result = grpc_call_start_batch(call, ops, count, tag, NULL);
  bench_require(result == GRPC_CALL_OK, "gRPC refused a batch");
}

typedef struct poller {
  rw_source source;
  grpc_completion_queue *queue;
  grpc_event event;
} poller;

static bool poll_now(rw_source *source, rw_time deadline) {
  (void)deadline;
  poller *self = RW_CONTAINER(source, poller, source);
  self->event = grpc_completion_queue_next(self->queue, gpr_inf_past(GPR_CLOCK_MONOTONIC), NULL);
  return self->event.type != GRPC_QUEUE_TIMEOUT;
}

grpc_event bare_next(grpc_completion_queue *queue, bool spin) {
  static rw_spinner spinner;
  poller self = {.source.poll = poll_now, .queue = queue};
  if (spin && rw_spin(&spinner, &self.source)) {
    return self.event;
  }
  return grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}
