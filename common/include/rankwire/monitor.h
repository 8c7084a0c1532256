/* The heartbeat monitor on its own, as a parameter server would use it: updates in, losses out. It
 * needs no job and no network. */
#ifndef RANKWIRE_MONITOR_H
#define RANKWIRE_MONITOR_H

#include <rankwire/worker_table.h>

/* Safe from any thread. */
typedef struct rw_monitor rw_monitor;

/* Told of each change, in order, on a thread that does nothing else. It may call the monitor, but
 * not destroy it. */
typedef void (*rw_monitor_fn)(rw_rank worker, rw_worker_state state, void *context);

/* Start from RW_MONITOR_OPTIONS_INIT. Times are in seconds. Fields are only ever appended. */
typedef struct rw_monitor_options {
  size_t size;
  int32_t workers;           /* they have the ranks 0 to workers - 1, and start as UNINITED */
  double heartbeat_timeout;  /* the silence after which one is LOST; 5 */
  double stall_timeout;      /* the time without progress after which one is STALLED; never */
  const char *progress_name; /* the counter that is monitored; "step" */
  rw_monitor_fn changed;     /* may be NULL */
  void *context;
} rw_monitor_options;

#define RW_MONITOR_OPTIONS_INIT {.size = sizeof(rw_monitor_options)}

/* Free it with rw_monitor_destroy. */
RW_API RW_MUST_USE rw_status rw_monitor_create(const rw_monitor_options *options,
                                               rw_monitor **monitor, rw_error *error);
RW_API void rw_monitor_destroy(rw_monitor *monitor);

/* Each of these is a sign of life, and the first makes a worker RUNNING. COMPLETED and LOST are
 * final: an update then fails. */
RW_API RW_MUST_USE rw_status rw_monitor_beat(rw_monitor *monitor, rw_rank worker, rw_error *error);
/* Sets its counter `name` (NULL for "step"). Only the monitored one is kept. */
RW_API RW_MUST_USE rw_status rw_monitor_progress(rw_monitor *monitor, rw_rank worker,
                                                 const char *name, uint64_t value, rw_error *error);
RW_API RW_MUST_USE rw_status rw_monitor_complete(rw_monitor *monitor, rw_rank worker,
                                                 rw_error *error);

RW_API RW_MUST_USE rw_status rw_monitor_state(rw_monitor *monitor, rw_rank worker,
                                              rw_worker_state *state, rw_error *error);

#endif
