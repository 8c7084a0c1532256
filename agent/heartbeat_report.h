/* What a worker's heartbeats carry: its progress counters, its activity, whether it is busy, and
 * why its large payloads are slow. */
#pragma once

#include "agent/watchers.h"
#include "common/base/mutex.h"
#include "common/runtime/runtime.h"
#include "proto/coordinator.upb.h"

enum { RW_MAX_COUNTERS = 16 };

typedef struct rw_heartbeat_report {
  rw_server *server;
  rw_client *client;
  rw_watchers *watchers;
  const rw_runtime *runtime; /* whose heartbeat thread runs `sampling` */
  rw_mutex lock;
  size_t count;
  struct {
    char name[RW_MAX_NAME + 1];
    uint64_t value;
  } counters[RW_MAX_COUNTERS];

  /* The client's lock is held through a dial, and a heartbeat must not wait for that. So each one
   * reports the sample that the one before it has asked for. */
  rw_timer sampling;
  bool sampled_idle; /* false while a sample is under way */
  uint64_t calls;    /* at the last sample */
} rw_heartbeat_report;

/* After the last heartbeat, the owner ends `sampling` with rw_timer_finish. */
void rw_heartbeat_report_init(rw_heartbeat_report *report, rw_server *server, rw_client *client,
                              rw_watchers *watchers, const rw_runtime *runtime);

RW_MUST_USE rw_status rw_heartbeat_report_set(rw_heartbeat_report *report, const char *name,
                                              uint64_t value, rw_error *error);
void rw_heartbeat_report_fill(rw_heartbeat_report *report, rankwire_v1_Beat *beat,
                              upb_Arena *arena);
