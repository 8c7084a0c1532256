/* Echoes with no RPC layer: over a blocking TCP socket to a child process, or as a copy there and a
 * copy back.
 * Usage: floor tcp|memcpy ROW... */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/calls/workload.h"

/* Reused, so that they are warm after the first echo. */
static char there[BENCH_LARGEST];
static char back[BENCH_LARGEST];

static void copy_call(void *context, rw_bytes request) {
  (void)context;
  memcpy(there, request.data, request.size);
  /* Or the compiler could take the second copy from the request too. */
  __asm__ volatile("" : : "r"(there) : "memory");
  memcpy(back, there, request.size);
}

static bool take(void *context, size_t slot, rw_bytes expected) {
  (void)context;
  (void)slot;
  return bench_consume(&expected, back, expected.size);
}

static void send_all(int fd, const void *data, size_t size) {
  bench_require(send(fd, data, size, MSG_NOSIGNAL) == (ssize_t)size, "cannot send");
}

/* The server is told the size beforehand, so a round trip is one send and one recv at each end. */
static void serve(int fd, size_t size) {
  while (recv(fd, there, size, MSG_WAITALL) == (ssize_t)size) {
    send_all(fd, there, size);
  }
}

static int without_delay(int fd) {
  int on = 1;
  bench_require(fd >= 0 && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0,
                "cannot make a TCP socket");
  return fd;
}

/* Returns a connection to a new server, which ends when that closes. */
static int start_server(size_t size) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *name = (struct sockaddr *)&address;
  socklen_t length = sizeof(address);
  int listener = without_delay(socket(AF_INET, SOCK_STREAM, 0));
  int near = without_delay(socket(AF_INET, SOCK_STREAM, 0));
  bench_require(bind(listener, name, length) == 0 && listen(listener, 1) == 0 &&
                    getsockname(listener, name, &length) == 0 && connect(near, name, length) == 0,
                "cannot connect on loopback");
  int far = without_delay(accept(listener, NULL, NULL));
  close(listener);
  pid_t child = fork();
  bench_require(child >= 0, "cannot fork");
  if (child == 0) {
    close(near);
    serve(far, size);
    _exit(EXIT_SUCCESS);
  }
  close(far);
  return near;
}

typedef struct connection {
  int fd;
  /* Of the server's messages, or 0 before there is a server. */
  size_t size;
} connection;

static void stop_server(const connection *self) {
  if (self->size != 0) {
    close(self->fd);
    wait(NULL);
  }
}

static void tcp_call(void *context, rw_bytes request) {
  connection *self = context;
  bench_require(request.size <= sizeof(back), "the request is too large");
  if (self->size != request.size) {
    stop_server(self);
    *self = (connection){start_server(request.size), request.size};
  }
  send_all(self->fd, request.data, request.size);
  bench_require(recv(self->fd, back, request.size, MSG_WAITALL) == (ssize_t)request.size,
                "the server has gone");
}

int main(int argc, char **argv) {
  bench_require(argc >= 2, "usage: floor tcp|memcpy ROW...");
  connection self = {0};
  bool tcp = strcmp(argv[1], "tcp") == 0;
  bench_run(&(bench_echo){.call = tcp ? tcp_call : copy_call, .take = take, .context = &self},
            argv + 2);
  stop_server(&self);
  return 0;
}
