/* The loopback port that the members of a process advertise. The coordinator probes it, and takes
 * a refusal as proof that they have died. */
#pragma once

#include <pthread.h>
#include <stdint.h>

typedef struct probe_port {
  int descriptor;
  uint16_t port;
  pthread_t thread;
} probe_port;

void probe_port_start(probe_port *self);
void probe_port_stop(probe_port *self);
