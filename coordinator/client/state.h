/* The structure that control.c and question.c share. */
#pragma once

#include "coordinator/client/request.h"

struct rw_control {
  rw_runtime *runtime;
  rw_beat_fn fill_beat;
  void *beat_context;

  rw_mutex lock;
  pthread_cond_t attempt_ended;
  rw_control_session main;
  rw_control_session bulk;
  bool started;
  bool bulk_started;
  bool attempted;
  rw_error fate; /* unless its code is RW_OK, why questions fail */
  _Atomic uint64_t last_id;
  TAILQ_HEAD(, rw_request) requests; /* posted, and not answered */
};

/* With the lock, while `fate` is RW_OK. Opens it on first use. */
rw_control_session *rw_control_bulk(rw_control *control);
