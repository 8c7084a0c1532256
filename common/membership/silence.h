/* Decides when a silent process is lost, from what probes of its port have shown. If its host
 * answers, it is frozen. If not, that may be an outage, which is waited out for longer. The
 * coordinator judges its workers by this, and a worker its coordinator. No I/O and no clock. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/clock.h"

/* A job's. */
typedef struct rw_silence_limits {
  rw_time heartbeat_timeout;
  rw_time outage_timeout; /* at least as long */
  rw_time interval;       /* between heartbeats */
  int32_t workers;
  /* When one end was last found overloaded, or behind with its reading; or 0. On a host that is so
   * short of CPU, a healthy process can stand still for seconds, so the outage timeout applies to
   * it too. */
  rw_time overloaded_at;
} rw_silence_limits;

/* What the probes have shown since the process was last heard. Start from {0}. */
typedef struct rw_reachability {
  enum { RW_HOST_UNPROBED, RW_HOST_ANSWERS, RW_HOST_UNREACHABLE } state; /* by the latest */
  bool had_outage;                                                       /* by any */
  rw_time answers_since;
} rw_reachability;

/* The silence after which to probe, and the longest time between probes. */
rw_time rw_silence_probe_period(const rw_silence_limits *limits);

void rw_reachability_record(rw_reachability *host, bool answered, rw_time now);

/* The timeout that has run out after `silence`; or 0 if the process is not lost yet. */
rw_time rw_silence_verdict(const rw_silence_limits *limits, const rw_reachability *host,
                           rw_time silence, rw_time now);
