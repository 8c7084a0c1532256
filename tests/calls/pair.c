#include "tests/calls/pair.h"

#include <string.h>
#include <time.h>

rw_server *server;
rw_client *client;
rw_error error;
const rw_target to = {"server", RW_NO_RANK};
sem_t entered;
sem_t released;
rw_call *_Atomic kept;
atomic_int runs;

void await(sem_t *semaphore) {
  struct timespec limit = {.tv_sec = time(NULL) + 60};
  if (sem_timedwait(semaphore, &limit) != 0) {
    cr_assert_fail("waited a minute in vain");
  }
}

void echo(rw_call *call, void *context) {
  (void)context;
  runs++;
  rw_call_reply(call, rw_call_request(call));
}

static void hold(rw_call *call, void *context) {
  (void)context;
  runs++;
  sem_post(&entered);
  sem_wait(&released);
  rw_call_reply(call, NULL);
}

static void keep(rw_call *call, void *context) {
  (void)context;
  runs++;
  kept = call;
  sem_post(&entered);
}

rw_options test_options(void) {
  rw_options options = RW_OPTIONS_INIT;
  options.secret = "a secret that only these tests know";
  options.listen = "127.0.0.1";
  options.call_timeout = 120;
  options.heartbeat_timeout = 120;
  return options;
}

void start_server(rw_options options) {
  sem_init(&entered, 0, 0);
  sem_init(&released, 0, 0);
  ASSERT_OK(rw_server_create(&options, &server, &error));
  ASSERT_OK(rw_server_register(server, "echo", echo, NULL, &error));
  ASSERT_OK(rw_server_register(server, "hold", hold, NULL, &error));
  ASSERT_OK(rw_server_register(server, "keep", keep, NULL, &error));
  ASSERT_OK(rw_server_start(server, &error));
}

void start_client(rw_options options, const char *address) {
  rw_worker_table *table = rw_worker_table_create();
  ASSERT_OK(rw_worker_table_add(table, to.name, 0, address, &error));
  options.workers = table;
  ASSERT_OK(rw_client_create(&options, &client, &error));
  rw_worker_table_destroy(table);
}

void start_pair(rw_options options) {
  start_server(options);
  start_client(options, rw_server_address(server));
}

void stop_pair(void) {
  rw_client_destroy(client);
  rw_server_destroy(server);
  client = NULL;
  server = NULL;
}

void check_failure(const char *file, int line, rw_status status, rw_status code,
                   const char *piece) {
  cr_assert(status == code && strstr(error.message, piece) != NULL,
            "%s:%d: expected %s with \"%s\", and got %s: %s", file, line, rw_status_name(code),
            piece, rw_status_name(status), status == RW_OK ? "" : error.message);
}

rw_future *start_call(const char *function, rw_buffer *request, double timeout) {
  rw_future *future = NULL;
  if (rw_client_start(client, to, function, request, timeout, NULL, NULL, &future, &error) !=
      RW_OK) {
    cr_assert_fail("%s", error.message);
  }
  return future;
}

rw_status finish_call(rw_future *future) {
  rw_status status = rw_future_result(future, NULL, &error);
  rw_future_release(future);
  return status;
}

void round_trip(void) {
  ASSERT_FAILS(finish_call(start_call("nothing", NULL, 0)), RW_NOT_FOUND, "nothing");
}
