#include "tests/client/pair.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "client/client.h"
#include "client/state.h"
#include "common/grpc/methods.h"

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

rw_role caller_role(void) {
  return transport_is_shared() || getenv("CALL_AS_WORKER") != NULL ? RW_ROLE_WORKER
                                                                   : RW_ROLE_CLIENT;
}

void start_client(rw_options options, const char *address) {
  start_client_as(caller_role(), options, address);
}

void start_client_as(rw_role role, rw_options options, const char *address) {
  rw_worker_table *table = rw_worker_table_create();
  ASSERT_OK(rw_worker_table_add(table, to.name, 0, address, &error));
  options.workers = table;
  if (role == RW_ROLE_CLIENT) {
    ASSERT_OK(rw_client_create(&options, &client, &error));
  } else {
    rw_runtime *runtime = NULL;
    ASSERT_OK(rw_runtime_create(&options, role, &runtime, &error));
    client = rw_client_create_on(runtime);
    client->owns_runtime = true;
  }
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

rw_stream *dial_server(rw_role role, rw_bytes hello, rw_runtime **runtime) {
  rw_options options = test_options();
  rw_endpoint endpoint;
  rw_address address;
  ASSERT_OK(rw_runtime_create(&options, role, runtime, &error));
  ASSERT_OK(rw_endpoint_parse("", rw_server_address(server), RW_PORT_REQUIRED, &endpoint, &error));
  ASSERT_OK(rw_endpoint_resolve(&endpoint, &address, &error));
  return rw_stream_dial(*runtime, &(rw_dial){.address = &address,
                                             .expected = RW_EXPECT_WORKER,
                                             .method = RW_PATH_EXCHANGE,
                                             .header_key = hello.size > 0 ? RW_KEY_HELLO : NULL,
                                             .header = hello});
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
