/* Connections that cannot be made, that break, or that carry nonsense. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "tests/client/pair.h"
#include "tests/support/port.h"

TestSuite(connection, .fini = stop_pair);

/* Shuts down, if asked to, the sockets of this process that are connected to the server. */
static int find_connections(bool cut) {
  int count = 0;
  for (int descriptor = 0; descriptor < 1024; descriptor++) {
    struct sockaddr_storage raw = {0};
    socklen_t size = sizeof raw;
    rw_address peer;
    if (getpeername(descriptor, (struct sockaddr *)&raw, &size) == 0 &&
        rw_address_from_socket((struct sockaddr *)&raw, &peer) &&
        strcmp(rw_address_format(&peer).text, rw_server_address(server)) == 0) {
      count += !cut || shutdown(descriptor, SHUT_RDWR) == 0;
    }
  }
  return count;
}

Test(connection, uses_the_transport_that_its_target_names) {
  start_pair(test_options());
  round_trip();
  cr_assert_eq(transport_count_segments(getpid()), transport_is_shared() ? 2 : 0);
}

Test(connection, opens_on_first_use_up_to_the_number_that_is_set_or_once_for_shared_memory) {
  int expected = transport_is_shared() ? 1 : 3;
  rw_options options = test_options();
  options.connections = 3;
  start_pair(options);
  cr_assert_eq(find_connections(false), 0);
  for (int calls = 0; calls < 100 || find_connections(false) < expected; calls++) {
    cr_assert_lt(calls, 100000);
    round_trip();
  }
  round_trip();
  cr_assert_eq(find_connections(false), expected);
}

Test(connection, that_breaks_fails_the_sent_call_without_repeating_it) {
  start_pair(test_options());
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  cr_assert_eq(find_connections(true), 1);
  ASSERT_FAILS(finish_call(future), RW_UNAVAILABLE, "may have run, and was not sent again");
  cr_assert(rw_call_wait_cancelled(kept, 60));
  rw_call_reply(kept, NULL);
  round_trip();
  cr_assert_eq(runs, 1);
}

Test(connection, an_unsent_call_waits_for_a_server_that_starts_late) {
  rw_options options = test_options();
  options.connect_timeout = 120;
  options.listen = port_reserve();
  start_client(options, options.listen);
  rw_future *future = start_call("echo", NULL, 0);
  ASSERT_FAILS(finish_call(start_call("echo", NULL, 0.5)), RW_DEADLINE_EXCEEDED,
               "before it could be sent");
  start_server(options);
  ASSERT_OK(finish_call(future));
  cr_assert_eq(runs, 1);
}

Test(connection, to_a_server_that_never_starts_fails_at_the_connect_timeout) {
  rw_options options = test_options();
  options.connect_timeout = 0.2;
  start_client(options, port_reserve());
  ASSERT_FAILS(finish_call(start_call("echo", NULL, RW_NO_TIMEOUT)), RW_UNAVAILABLE,
               "connecting timed out after 0.2 s");
}

Test(connection, retries_are_bounded_and_a_server_that_returns_is_called_again) {
  rw_options options = test_options();
  options.connect_retries = 2;
  options.connect_timeout = 1000;
  options.listen = port_reserve();
  start_pair(options);
  round_trip();
  rw_server_destroy(server);
  ASSERT_FAILS(finish_call(start_call("echo", NULL, RW_NO_TIMEOUT)), RW_WORKER_LOST,
               "\"server\" (rank 0) is lost: connecting failed (connection refused)");
  start_server(options);
  ASSERT_OK(finish_call(start_call("echo", NULL, 0)));
}

Test(connection, with_another_secret_fails_without_retrying) {
  rw_options options = test_options();
  options.connect_timeout = 1000;
  start_server(options);
  options.secret = "another secret, of another cluster";
  start_client(options, rw_server_address(server));
  ASSERT_FAILS(finish_call(start_call("echo", NULL, 0)), RW_UNAUTHENTICATED, "secret");
}

static bool read_on(void *context, const grpc_byte_buffer *message) {
  (void)context;
  (void)message;
  return true;
}

static void record_status(void *context, rw_status code, const char *details) {
  (void)context;
  error.code = code;
  rw_text_copy(error.message, sizeof error.message, details);
  sem_post(&released);
}

/* Sends one raw message on a stream of its own, and returns how the server ends that. */
static rw_status exchange(const void *bytes, size_t size) {
  static const rw_stream_events events = {.received = read_on, .closed = record_status};
  rw_runtime *runtime = NULL;
  rw_stream *stream = dial_server(caller_role(), (rw_bytes){0}, &runtime);
  rw_stream_start(stream, &events, NULL);
  rw_buffer *message = rw_buffer_copy(bytes, size);
  rw_stream_send(stream, message);
  rw_buffer_unref(message);
  await(&released);
  rw_stream_release(stream);
  rw_runtime_destroy(runtime);
  return error.code;
}

Test(connection, a_malformed_frame_ends_only_its_own_stream) {
  rw_options options = test_options();
  options.queue_bytes = 4096;
  start_pair(options);
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  ASSERT_FAILS(exchange("junk", 4), RW_INVALID_ARGUMENT, "not a rankwire.v1.Frames");
  ASSERT_FAILS(exchange((uint8_t[18]){0x0a, 16, 42}, 18), RW_INVALID_ARGUMENT, "kind 42");
  ASSERT_FAILS(exchange((uint8_t[18]){0x0a, 16, 9}, 18), RW_INVALID_ARGUMENT, "kind 9");
  ASSERT_FAILS(exchange((uint8_t[34]){0x0a, 32, 2, [6] = 16}, 34), RW_INVALID_ARGUMENT,
               "no request");
  /* Nine empty requests cost more than the window. */
  uint8_t flood[3 + (9 * 32)] = {0x0a, 0xa0, 0x02};
  for (size_t i = 0; i < 9; i++) {
    flood[3 + (i * 32)] = 1;
    flood[3 + (i * 32) + 4] = 16;
  }
  ASSERT_FAILS(exchange(flood, sizeof flood), RW_INVALID_ARGUMENT, "without credit");
  rw_call_reply(kept, NULL);
  ASSERT_OK(finish_call(future));
}
