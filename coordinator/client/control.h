/* A worker's client of its coordinator. It carries the requests of request.h, and keeps the worker
 * table as the coordinator says. Safe from any thread. */
#pragma once

#include "coordinator/client/control_session.h"

typedef struct rw_control rw_control;

/* What the owner does for it. These run under its lock, and must not block. */
typedef struct rw_control_events {
  /* Adds what the worker has to say to a heartbeat. */
  void (*fill_beat)(void *context, rankwire_v1_Beat *beat, upb_Arena *arena);
  /* The job has been removed. This comes before the table shows it. */
  void (*removed)(void *context, const rw_error *reason);
  /* The worker is to free a version of a snapshot. */
  void (*released)(void *context, upb_StringView name, uint64_t id);
  /* The job is stuck on this worker, which is to log `text` and its stack. It has been cleaned. */
  void (*blamed)(void *context, const char *text);
} rw_control_events;

/* Free it with rw_control_destroy, when no request is left. */
rw_control *rw_control_create(rw_runtime *runtime, const rw_control_events *events, void *context);
void rw_control_destroy(rw_control *control);

/* Connects in the background. Until then, and after rw_control_stop, every request fails.
 * `endpoints` is as in rw_control_session_start. */
void rw_control_start(rw_control *control, const rw_hello *hello, rw_endpoint_list *endpoints);
void rw_control_stop(rw_control *control);

/* Waits until the first attempt to connect has ended. Fails if the coordinator refused us. */
RW_MUST_USE rw_status rw_control_await_attempt(rw_control *control, rw_time deadline,
                                               rw_error *error);

/* Fails if the coordinator is gone, or has refused us. */
RW_MUST_USE rw_status rw_control_check(rw_control *control, rw_error *error);

/* Whether the coordinator has ever accepted us. */
bool rw_control_has_joined(rw_control *control);
/* Whether nothing at all has come from the coordinator's address. */
bool rw_control_is_unanswered(rw_control *control);

/* The lower of our limit for a value and the coordinator's, and a check against that. */
uint64_t rw_control_max_value(rw_control *control);
RW_MUST_USE rw_status rw_control_check_value(rw_control *control, uint64_t size, rw_error *error);
