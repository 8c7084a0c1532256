/* One worker of a job that moves bulk data until its input ends, placed by RANKWIRE_ variables. It
 * prints "ready", and at the end how much it moved. Any failure ends it, and so any loss does. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "bench/faults/require.h"

enum { ECHO_BYTES = 64 << 20, VALUE_BYTES = 32 << 20 };

static rw_agent *agent;
static atomic_bool stopping;

/* Transfers that one thread makes, one after another. */
typedef struct flow {
  const char *name;
  rw_bytes bytes;
  rw_status (*there_and_back)(rw_bytes bytes, rw_buffer **back, rw_error *error);
  pthread_t thread;
  long count;
} flow;

static void serve_echo(rw_call *call, void *context) {
  (void)context;
  rw_call_reply(call, rw_call_request(call));
}

static rw_status through_next_rank(rw_bytes bytes, rw_buffer **back, rw_error *error) {
  rw_rank next = (own_rank(agent) + 1) % (rw_rank)rw_worker_table_size(rw_agent_workers(agent));
  rw_buffer *request = rw_buffer_wrap(&bytes, 1, NULL, NULL);
  rw_status status = rw_client_call(rw_agent_client(agent), rw_to_rank(next), "echo", request,
                                    RW_DEFAULT_TIMEOUT, back, error);
  rw_buffer_unref(request);
  return status;
}

static rw_status through_store(rw_bytes bytes, rw_buffer **back, rw_error *error) {
  char key[32];
  (void)snprintf(key, sizeof key, "value%d", own_rank(agent));
  rw_store *store = rw_agent_store(agent);
  rw_status status = rw_store_set(store, key, bytes, error);
  return status != RW_OK ? status : rw_store_get(store, key, RW_DEFAULT_TIMEOUT, back, error);
}

static void *keep_moving(void *context) {
  flow *self = context;
  rw_error error = {0};
  for (; !stopping; self->count++) {
    rw_buffer *back = NULL;
    require_ok(self->there_and_back(self->bytes, &back, &error), &error);
    rw_bytes got = rw_buffer_segment(back, 0);
    require(got.size == self->bytes.size && memcmp(got.data, self->bytes.data, got.size) == 0,
            "what came back differs from what was sent");
    rw_buffer_unref(back);
  }
  return NULL;
}

static void move_until_input_ends(const uint32_t *data) {
  flow flows[] = {
      {.name = "echoes", .bytes = {data, ECHO_BYTES}, .there_and_back = through_next_rank},
      {.name = "values", .bytes = {data, VALUE_BYTES}, .there_and_back = through_store},
  };
  const size_t count = sizeof flows / sizeof flows[0];
  for (size_t i = 0; i < count; i++) {
    require(pthread_create(&flows[i].thread, NULL, keep_moving, &flows[i]) == 0, "no thread");
  }
  say_ready();
  while (getchar() != EOF) {
  }
  stopping = true;
  for (size_t i = 0; i < count; i++) {
    pthread_join(flows[i].thread, NULL);
    printf("%s %ld\n", flows[i].name, flows[i].count);
  }
}

int main(void) {
  rw_error error = {0};
  require_ok(rw_agent_create(NULL, &agent, &error), &error);
  require_ok(rw_server_register(rw_agent_server(agent), "echo", serve_echo, NULL, &error), &error);
  require_ok(rw_agent_start(agent, &error), &error);
  uint32_t *data = malloc(ECHO_BYTES);
  require(data != NULL, "out of memory");
  uint32_t first = (uint32_t)own_rank(agent);
  for (uint32_t i = 0; i < ECHO_BYTES / sizeof *data; i++) {
    data[i] = first + i;
  }
  move_until_input_ends(data);
  require_ok(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  free(data);
  return 0;
}
