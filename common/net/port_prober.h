/* Probes whether anything listens at an address. A port that answered and now refuses proves that
 * its process is gone, long before a heartbeat timeout could. */
#pragma once

#include "common/net/address.h"
#include "common/threads/timers.h"

typedef struct rw_prober rw_prober;

typedef enum rw_probe_result {
  RW_PROBE_ANSWERED,
  RW_PROBE_REFUSED,
  RW_PROBE_UNKNOWN
} rw_probe_result;

/* Runs on the timers' thread with no lock held. */
typedef void (*rw_probed_fn)(void *context, uint64_t token, rw_probe_result result);

/* Free it with rw_prober_destroy, which drops the probes under way: hold no lock that `done`
 * takes. */
rw_prober *rw_prober_create(rw_timers *timers, rw_probed_fn done, void *context);
void rw_prober_destroy(rw_prober *prober);

/* `done` gets `token` within about a second. A dying process closes its connections an instant
 * before or after its port, so with `suspect` an answer is checked a few times. Safe under any
 * lock. */
void rw_prober_start(rw_prober *prober, const rw_address *address, bool suspect, uint64_t token);
