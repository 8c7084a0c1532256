/* Bulk connections and resumed calls with both ends in one process, where a sanitizer sees them. */
#include <glob.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "tests/client/pair.h"
#include "tests/support/port.h"

TestSuite(broken_sockets, .fini = stop_pair);

enum { CALLERS = 3, CALLS_EACH = 24, MAX_SIZE = 3 * RW_MIB };

static uint8_t noise[MAX_SIZE + (CALLERS * CALLS_EACH)];
static atomic_int runs_of[CALLERS * CALLS_EACH];
static sem_t progress;

static int count_bulk_threads(void) {
  glob_t found;
  int count = 0;
  cr_assert_eq(glob("/proc/self/task/*/comm", 0, NULL, &found), 0);
  for (size_t i = 0; i < found.gl_pathc; i++) {
    char name[32] = "";
    FILE *file = fopen(found.gl_pathv[i], "re");
    if (file != NULL) {
      count += fgets(name, sizeof name, file) != NULL && strcmp(name, "rw-bulk\n") == 0;
      (void)fclose(file);
    }
  }
  globfree(&found);
  return count;
}

/* The first segment is the call's number. The others end at no chunk's boundary. */
static rw_buffer *make_request(const int *number, size_t size) {
  const uint8_t *data = noise + *number;
  rw_bytes segments[] = {{number, sizeof *number},
                         {data, size / 3},
                         {data, 0},
                         {data + (size / 3), size - (size / 3)}};
  return rw_buffer_wrap(segments, RW_COUNT(segments), NULL, NULL);
}

static bool are_equal(const rw_buffer *one, const rw_buffer *other) {
  bool equal = rw_buffer_count(one) == rw_buffer_count(other);
  for (size_t i = 0; equal && i < rw_buffer_count(one); i++) {
    rw_bytes left = rw_buffer_segment(one, i);
    rw_bytes right = rw_buffer_segment(other, i);
    equal = left.size == right.size &&
            (left.size == 0 || memcmp(left.data, right.data, left.size) == 0);
  }
  return equal;
}

Test(broken_sockets, the_client_role_gets_no_bulk_connection) {
  static const int number = 0;
  start_server(test_options());
  for (int as_worker = 0; as_worker < 2; as_worker++) {
    rw_client_destroy(client);
    start_client_as(as_worker ? RW_ROLE_WORKER : RW_ROLE_CLIENT, test_options(),
                    rw_server_address(server));
    rw_buffer *request = make_request(&number, MAX_SIZE);
    ASSERT_OK(finish_call(start_call("echo", request, 0)));
    rw_buffer_unref(request);
    cr_assert_eq(count_bulk_threads() > 0, as_worker && !transport_is_shared());
  }
}

static void count_and_echo(rw_call *call, void *context) {
  (void)context;
  int number = 0;
  memcpy(&number, rw_buffer_segment(rw_call_request(call), 0).data, sizeof number);
  runs_of[number]++;
  sem_post(&progress);
  rw_call_reply(call, rw_call_request(call));
}

typedef struct calling_thread {
  pthread_t thread;
  rw_client *client;
  int numbers[CALLS_EACH];
  rw_error failure;
} calling_thread;

static void *make_calls(void *argument) {
  static const size_t sizes[] = {10, 100 * RW_KIB, 300 * RW_KIB, MAX_SIZE};
  calling_thread *self = argument;
  for (int i = 0; i < CALLS_EACH && self->failure.code == RW_OK; i++) {
    rw_buffer *request = make_request(&self->numbers[i], sizes[i % RW_COUNT(sizes)]);
    rw_buffer *reply = NULL;
    if (rw_client_call(self->client, rw_to_rank(0), "count", request, 0, &reply, &self->failure) ==
            RW_OK &&
        !are_equal(request, reply)) {
      self->failure = (rw_error){.code = RW_DATA_LOSS, .message = "the reply is not the request"};
    }
    rw_buffer_unref(reply);
    rw_buffer_unref(request);
  }
  return NULL;
}

/* A job of one that calls itself. */
static rw_agent *start_agent(const char *address, int bulk_port) {
  rw_options options = test_options();
  options.master = port_reserve();
  options.listen = address;
  options.bulk_port = bulk_port;
  options.connections = 2;
  rw_agent *agent = NULL;
  ASSERT_OK(rw_agent_create(&options, &agent, &error));
  ASSERT_OK(rw_server_register(rw_agent_server(agent), "count", count_and_echo, NULL, &error));
  ASSERT_OK(rw_agent_start(agent, &error));
  return agent;
}

Test(broken_sockets, calls_of_several_threads_run_once_and_arrive_whole) {
  for (size_t i = 0; i < sizeof noise; i++) {
    noise[i] = (uint8_t)((i * i) % 65521);
  }
  sem_init(&progress, 0, 0);
  const char *address = port_reserve();
  int bulk_port = port_of(port_reserve());
  rw_agent *agent = start_agent(address, bulk_port);
  static calling_thread callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) {
    callers[i].client = rw_agent_client(agent);
    for (int call = 0; call < CALLS_EACH; call++) {
      callers[i].numbers[call] = (i * CALLS_EACH) + call;
    }
    cr_assert_eq(pthread_create(&callers[i].thread, NULL, make_calls, &callers[i]), 0);
  }
  int broken = 0;
  for (int i = 0; i < CALLERS * CALLS_EACH; i++) {
    await(&progress);
    if (i % 4 == 1) {
      broken += port_visit_sockets(i % 8 == 1 ? port_of(address) : bulk_port, true);
    }
  }
  for (int i = 0; i < CALLERS; i++) {
    pthread_join(callers[i].thread, NULL);
    cr_assert_eq(callers[i].failure.code, RW_OK, "%s", callers[i].failure.message);
  }
  cr_assert_gt(broken, 0);
  ASSERT_OK(rw_agent_shutdown(agent, 60, &error));
  rw_agent_destroy(agent);
  for (size_t i = 0; i < RW_COUNT(runs_of); i++) {
    cr_assert_eq(runs_of[i], 1, "call %zu ran %d times", i, runs_of[i]);
  }
  cr_assert_eq(port_visit_sockets(bulk_port, false), 0);
  cr_assert_eq(count_bulk_threads(), 0);
}
