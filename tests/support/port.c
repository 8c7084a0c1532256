/* Reserves, occupies and dials loopback ports. */
#include "tests/support/port.h"

#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "tests/support/process.h"

/* Returns the socket, or -1, and fills in the port. */
static int bind_any_port(struct sockaddr *address, socklen_t size) {
  int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool bound = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
               bind(fd, address, size) == 0 && getsockname(fd, address, &size) == 0;
  return bound ? fd : -1;
}

static struct sockaddr_in loopback(uint16_t port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static const char *reserve(int *fd) {
  struct sockaddr_in address = loopback(0);
  *fd = bind_any_port((struct sockaddr *)&address, sizeof address);
  cr_assert_geq(*fd, 0);
  return text("127.0.0.1:%d", ntohs(address.sin_port));
}

const char *port_reserve(void) { return reserve(&(int){0}); }

const char *port_reserve_ipv6(void) {
  struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
  if (bind_any_port((struct sockaddr *)&address, sizeof address) < 0) {
    return NULL;
  }
  return text("[::1]:%d", ntohs(address.sin6_port));
}

const char *port_occupy(int *listener) {
  const char *address = reserve(listener);
  cr_assert_eq(listen(*listener, SOMAXCONN), 0);
  return address;
}

bool port_was_dialled(int listener) {
  return poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) > 0;
}

int port_connect(const char *address) {
  struct sockaddr_in peer = loopback((uint16_t)strtol(strrchr(address, ':') + 1, NULL, 10));
  int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  cr_assert(fd >= 0 && connect(fd, (struct sockaddr *)&peer, sizeof peer) == 0,
            "nothing listens at %s", address);
  return fd;
}

int port_of(const char *address) { return (int)strtol(strrchr(address, ':') + 1, NULL, 10); }

int port_visit_sockets(int port, bool breaking) {
  enum { MAX_DESCRIPTOR = 256 };
  int count = 0;
  for (int descriptor = 0; descriptor < MAX_DESCRIPTOR; descriptor++) {
    struct sockaddr_in6 peer = {0}; /* has its port where an IPv4 address does */
    socklen_t size = sizeof peer;
    if (getpeername(descriptor, (struct sockaddr *)&peer, &size) == 0 &&
        peer.sin6_family != AF_UNIX && ntohs(peer.sin6_port) == port) {
      count += !breaking || shutdown(descriptor, SHUT_RDWR) == 0;
    }
  }
  return count;
}
