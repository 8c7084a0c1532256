/* A thread that accepts connections and closes them at once. */
#include "bench/scale/probe_port.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/faults/require.h"
#include "common/base/thread.h"

static void *answer(void *context) {
  const probe_port *self = context;
  for (;;) {
    int caller = accept(self->descriptor, NULL, NULL);
    if (caller >= 0) {
      close(caller);
    } else if (errno == EINVAL) {
      return NULL;
    } else {
      require(errno == ECONNABORTED || errno == EINTR, "cannot answer a probe");
    }
  }
}

void probe_port_start(probe_port *self) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  self->descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  require(self->descriptor >= 0 && bind(self->descriptor, (struct sockaddr *)&address, size) == 0 &&
              listen(self->descriptor, SOMAXCONN) == 0 &&
              getsockname(self->descriptor, (struct sockaddr *)&address, &size) == 0,
          "cannot listen on loopback");
  self->port = ntohs(address.sin_port);
  rw_error error;
  require_ok(rw_thread_start(&self->thread, "probe-port", answer, self, &error), &error);
}

void probe_port_stop(probe_port *self) {
  shutdown(self->descriptor, SHUT_RDWR);
  pthread_join(self->thread, NULL);
  close(self->descriptor);
}
