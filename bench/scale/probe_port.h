/* The loopback port that the members of a process advertise. The coordinator probes it, and takes
 * a refusal as proof that they have died. */
#ifndef RW_BENCH_SCALE_PROBE_PORT_H
#define RW_BENCH_SCALE_PROBE_PORT_H

#include <pthread.h>
#include <stdint.h>

typedef struct doorman {
  int descriptor;
  uint16_t port;
  pthread_t thread;
} doorman;

void doorman_start(doorman *self);
void doorman_stop(doorman *self);

#endif
