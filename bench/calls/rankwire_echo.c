/* One worker of a job of two, placed by RANKWIRE_ variables.
 * Usage: rankwire_echo serve|call|idle PEER_NAME ROW... */
#include <rankwire/rankwire.h>
#include <string.h>

#include "bench/calls/workload.h"

typedef struct caller {
  rw_client *client;
  rw_target peer;
  rw_future *futures[BENCH_SLOTS];
  rw_buffer *replies[BENCH_SLOTS];
  rw_error error;
} caller;

static void require_ok(rw_status status, const rw_error *error) {
  bench_require(status == RW_OK, error->message);
}

static void serve_echo(rw_call *call, void *context) {
  (void)context;
  rw_call_reply(call, rw_call_request(call));
}

static rw_buffer *wrap(rw_bytes bytes) {
  rw_buffer *buffer = rw_buffer_wrap(&bytes, 1, NULL, NULL);
  bench_require(buffer != NULL, "out of memory");
  return buffer;
}

static void echo_call(void *context, rw_bytes bytes) {
  caller *self = context;
  rw_buffer *request = wrap(bytes);
  require_ok(rw_client_call(self->client, self->peer, "echo", request, RW_DEFAULT_TIMEOUT,
                            &self->replies[0], &self->error),
             &self->error);
  rw_buffer_unref(request);
}

static void echo_start(void *context, size_t slot, rw_bytes bytes) {
  caller *self = context;
  rw_buffer *request = wrap(bytes);
  require_ok(rw_client_start(self->client, self->peer, "echo", request, RW_DEFAULT_TIMEOUT, NULL,
                             NULL, &self->futures[slot], &self->error),
             &self->error);
  rw_buffer_unref(request);
}

static void echo_wait(void *context, size_t slot) {
  caller *self = context;
  require_ok(rw_future_result(self->futures[slot], &self->replies[slot], &self->error),
             &self->error);
  rw_future_release(self->futures[slot]);
}

static bool echo_take(void *context, size_t slot, rw_bytes expected) {
  rw_buffer *reply = ((caller *)context)->replies[slot];
  rw_bytes got = rw_buffer_segment(reply, 0);
  bool same = rw_buffer_count(reply) == 1 && bench_consume(&expected, got.data, got.size);
  rw_buffer_unref(reply);
  return same && expected.size == 0;
}

static void act(const char *mode, rw_client *client, const char *peer, char **rows) {
  caller self = {.client = client, .peer = rw_to_name(peer)};
  bench_echo echo = {echo_call, echo_start, echo_wait, echo_take, &self};
  if (strcmp(mode, "call") == 0) {
    bench_run(&echo, rows);
  } else if (strcmp(mode, "idle") == 0) {
    /* So that the worker idles with its connections open. */
    rw_bytes greeting = {"hello", 5};
    echo_call(&self, greeting);
    bench_require(echo_take(&self, 0, greeting), "a reply differs from its request");
    bench_idle();
  } else {
    bench_require(strcmp(mode, "serve") == 0, "the mode must be serve, call or idle");
  }
}

int main(int argc, char **argv) {
  bench_require(argc >= 3, "usage: rankwire_echo serve|call|idle PEER_NAME ROW...");
  rw_error error = {0};
  rw_agent *agent = NULL;
  require_ok(rw_agent_create(NULL, &agent, &error), &error);
  require_ok(rw_server_register(rw_agent_server(agent), "echo", serve_echo, NULL, &error), &error);
  require_ok(rw_agent_start(agent, &error), &error);
  act(argv[1], rw_agent_client(agent), argv[2], argv + 3);
  require_ok(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  return 0;
}
