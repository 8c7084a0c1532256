/* The processes of `--spares`: started ahead of need, each waits to replace one of this node's
 * workers. Main thread only. */
#pragma once

#include "launcher/worker_process.h"

/* Start from the first two fields, which are borrowed. */
typedef struct rw_spares {
  const rw_environment *environment;
  rw_output *output;
  int32_t wanted;
  int32_t count;
  int32_t failures; /* since one was last used */
  rw_time start_at;
  rw_worker_process waiting[RW_MAX_SPARES]; /* the oldest first */
} rw_spares;

/* From now on rw_spares_advance keeps as many as the options ask for. */
void rw_spares_begin(rw_spares *spares);
void rw_spares_advance(rw_spares *spares);

/* Makes the oldest the worker of `local_rank`, and moves it to `worker`. False if there is none. */
bool rw_spares_promote(rw_spares *spares, rw_rank local_rank, rw_worker_process *worker);

/* Takes note of a child that has been reaped, if it was a spare. */
void rw_spares_reaped(rw_spares *spares, pid_t pid, int wait_status);

void rw_spares_signal(const rw_spares *spares, int signal_number);

/* Kills them, and starts no more. The caller reaps them. */
void rw_spares_end(rw_spares *spares);
