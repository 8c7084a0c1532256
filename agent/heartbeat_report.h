/* What a worker's heartbeats carry: its progress counters, and whether it is busy. */
#pragma once

#include "agent/watchers.h"
#include "common/base/mutex.h"
#include "proto/coordinator.upb.h"

enum { RW_MAX_COUNTERS = 16 };

/* Start from {0}, and set the first four. */
typedef struct rw_heartbeat_report {
  rw_server *server;
  rw_client *client;
  rw_watchers *watchers;
  rw_mutex lock;
  size_t count;
  struct {
    char name[RW_MAX_NAME + 1];
    uint64_t value;
  } counters[RW_MAX_COUNTERS];
  uint64_t calls_reported;
} rw_heartbeat_report;

RW_MUST_USE rw_status rw_heartbeat_report_set(rw_heartbeat_report *report, const char *name,
                                              uint64_t value, rw_error *error);
void rw_heartbeat_report_fill(rw_heartbeat_report *report, rankwire_v1_Beat *beat,
                              upb_Arena *arena);
