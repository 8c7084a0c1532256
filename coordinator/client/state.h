/* The structure that control.c and request.c share. */
#pragma once

#include "coordinator/client/request.h"

struct rw_control {
  rw_runtime *runtime;
  const rw_control_events *events;
  void *context;
  _Atomic uint64_t last_id;

  rw_mutex lock;
  rw_control_session main;
  rw_control_session bulk;
  bool attempted; /* the first attempt to connect has ended */
  pthread_cond_t attempt_ended;
  rw_error failure;                  /* unless its code is RW_OK, why every request fails */
  TAILQ_HEAD(, rw_request) requests; /* sent, and not answered */
};

/* Opens the bulk stream on first use. */
rw_protocol *rw_control_bulk(rw_control *control);
/* Answers a request here, as the coordinator would refuse it. */
void rw_control_refuse(rw_request *pending, const rw_error *reason);
