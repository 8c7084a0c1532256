/* Echoes with no RPC layer: over a blocking TCP socket to a child process, bare or with TLS, or as
 * a copy there and a copy back.
 * Usage: floor tcp|tls|memcpy ROW... */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/calls/tls_socket.h"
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

typedef struct connection {
  bool encrypted;
  int fd;
  SSL *tls;
  /* Of the server's messages, or 0 before there is a server. */
  size_t size;
} connection;

static void open_end(connection *self, int fd, bool server) {
  self->fd = fd;
  self->tls = self->encrypted ? tls_socket_open(fd, server) : NULL;
}

static void send_message(const connection *self, const void *data) {
  if (self->encrypted) {
    tls_socket_send(self->tls, data, self->size);
  } else {
    bench_require(send(self->fd, data, self->size, MSG_NOSIGNAL) == (ssize_t)self->size,
                  "cannot send");
  }
}

static bool receive_message(const connection *self, void *data) {
  return self->encrypted ? tls_socket_receive(self->tls, data, self->size)
                         : recv(self->fd, data, self->size, MSG_WAITALL) == (ssize_t)self->size;
}

/* The server is told the size beforehand, so a message has no header. As a handler would, it has
 * the whole request before it replies. */
static void serve(const connection *self) {
  while (receive_message(self, there)) {
    send_message(self, there);
  }
}

static int without_delay(int fd) {
  int on = 1;
  bench_require(fd >= 0 && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0,
                "cannot make a TCP socket");
  return fd;
}

/* Connects to a new server, which ends when the connection closes. */
static void start_server(connection *self) {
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
    open_end(self, far, true);
    serve(self);
    _exit(EXIT_SUCCESS);
  }
  close(far);
  open_end(self, near, false);
}

static void stop_server(const connection *self) {
  if (self->size != 0) {
    SSL_free(self->tls);
    close(self->fd);
    wait(NULL);
  }
}

static void socket_call(void *context, rw_bytes request) {
  connection *self = context;
  bench_require(request.size <= sizeof(back), "the request is too large");
  if (self->size != request.size) {
    stop_server(self);
    self->size = request.size;
    start_server(self);
  }
  send_message(self, request.data);
  bench_require(receive_message(self, back), "the server has gone");
}

int main(int argc, char **argv) {
  bench_require(argc >= 2, "usage: floor tcp|tls|memcpy ROW...");
  connection self = {.encrypted = strcmp(argv[1], "tls") == 0};
  bool copies = strcmp(argv[1], "memcpy") == 0;
  bench_run(&(bench_echo){.call = copies ? copy_call : socket_call, .take = take, .context = &self},
            argv + 2);
  stop_server(&self);
  return 0;
}
