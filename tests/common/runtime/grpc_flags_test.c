#include <criterion/criterion.h>
#include <grpc/credentials.h>
#include <grpc/grpc.h>
#include <grpc/support/time.h>
#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include "common/runtime/grpc_lifetime.h"

/* setenv would replace the array, or one of its entries. */
Test(runtime, leaves_the_environment_untouched) {
  static char entry[] = "GRPC_VERBOSITY=ERROR";
  static char *variables[] = {entry, NULL};
  char **before = environ;
  environ = variables;
  cr_assert_eq(rw_grpc_acquire(NULL), RW_OK);
  cr_expect(environ == variables && variables[0] == entry);
  rw_grpc_release();
  environ = before;
}

static bool is_readable(int connection, int milliseconds) {
  return poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, milliseconds) == 1;
}

/* By default gRPC's own threads would answer a new connection. */
Test(runtime, only_a_thread_that_polls_does_the_io) {
  setenv("GRPC_EXPERIMENTS", "event_engine_listener", 1);
  cr_assert_eq(rw_grpc_acquire(NULL), RW_OK);
  grpc_completion_queue *queue = grpc_completion_queue_create_for_pluck(NULL);
  grpc_server_credentials *plain = grpc_insecure_server_credentials_create();
  grpc_server *server = grpc_server_create(NULL, NULL);
  grpc_server_register_completion_queue(server, queue, NULL);
  int port = grpc_server_add_http2_port(server, "127.0.0.1:0", plain);
  grpc_server_start(server);
  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  int connection = socket(AF_INET, SOCK_STREAM, 0);
  cr_assert_eq(connect(connection, (struct sockaddr *)&address, sizeof address), 0);

  cr_expect_not(is_readable(connection, 200));
  while (!is_readable(connection, 0)) {
    grpc_completion_queue_pluck(queue, server, gpr_time_from_millis(10, GPR_TIMESPAN), NULL);
  }

  close(connection);
  grpc_server_shutdown_and_notify(server, queue, server);
  grpc_completion_queue_pluck(queue, server, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
  grpc_server_destroy(server);
  grpc_server_credentials_release(plain);
  grpc_completion_queue_destroy(queue);
  rw_grpc_release();
}
