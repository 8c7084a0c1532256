/* The heartbeat monitor of <rankwire/monitor.h>, which needs no job and no network. */
#include <rankwire/monitor.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/membership/heartbeat.h"
#include "common/membership/stall_detector.h"
#include "common/membership/worker_table.h"
#include "common/threads/timers.h"

typedef struct worker_entry {
  rw_detector_entry liveness;
  rw_progress progress;
  rw_worker_state state;
} worker_entry;

typedef struct change {
  STAILQ_ENTRY(change) next;
  rw_rank rank;
  rw_worker_state state;
} change;

struct rw_monitor {
  rw_monitor_options options;
  char progress_name[RW_MAX_NAME + 1];
  rw_time heartbeat_timeout;
  rw_time stall_timeout;
  /* Two threads, so that a slow callback does not delay the detection of a loss. */
  rw_timers *ticks;
  rw_timers *callbacks;
  rw_timer ticker;
  rw_timer notifier;

  rw_mutex lock;
  rw_detector detector;
  STAILQ_HEAD(, change) changes; /* for which the callback has yet to run */
  worker_entry *workers;
};

static void set_state(rw_monitor *monitor, worker_entry *who, rw_worker_state state) {
  RW_ASSERT_HELD(&monitor->lock);
  RW_ASSERT(!rw_worker_is_gone(who->state));
  if (who->state != state && monitor->options.changed != NULL) {
    change *event = RW_NEW(change);
    *event = (change){.rank = (rw_rank)(who - monitor->workers), .state = state};
    STAILQ_INSERT_TAIL(&monitor->changes, event, next);
    rw_timer_start(monitor->callbacks, &monitor->notifier, 0);
  }
  who->state = state;
}

static void notify(rw_timer *notifier) {
  rw_monitor *monitor = RW_CONTAINER(notifier, rw_monitor, notifier);
  rw_lock(&monitor->lock);
  for (change *event = NULL; (event = STAILQ_FIRST(&monitor->changes)) != NULL;) {
    STAILQ_REMOVE_HEAD(&monitor->changes, next);
    rw_unlock(&monitor->lock);
    RW_ASSERT_NO_LOCKS();
    monitor->options.changed(event->rank, event->state, monitor->options.context);
    free(event);
    rw_lock(&monitor->lock);
  }
  rw_unlock(&monitor->lock);
}

static void tick(rw_timer *ticker) {
  rw_monitor *monitor = RW_CONTAINER(ticker, rw_monitor, ticker);
  rw_lock(&monitor->lock);
  rw_detector_tick(&monitor->detector, rw_now());
  rw_detector_entry *silent = NULL;
  while ((silent = rw_detector_take_overdue(&monitor->detector, monitor->heartbeat_timeout)) !=
         NULL) {
    set_state(monitor, RW_CONTAINER(silent, worker_entry, liveness), RW_LOST);
  }
  /* Progress may be all that a worker reports, so a stall cannot wait for its next update. */
  rw_detector_entry *liveness =
      monitor->stall_timeout == RW_NEVER ? NULL : TAILQ_FIRST(&monitor->detector.entries);
  for (; liveness != NULL; liveness = TAILQ_NEXT(liveness, order)) {
    worker_entry *who = RW_CONTAINER(liveness, worker_entry, liveness);
    set_state(monitor, who,
              rw_progress_state(&who->progress, monitor->detector.awake, monitor->stall_timeout));
  }
  rw_unlock(&monitor->lock);
  rw_timer_start(monitor->ticks, ticker, rw_after(monitor->detector.period));
}

static rw_status configure(rw_monitor *monitor, const rw_monitor_options *given, rw_error *error) {
  rw_monitor_options *options = &monitor->options;
  if (given == NULL || given->size < sizeof given->size || given->size > sizeof *options) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "start the options from RW_MONITOR_OPTIONS_INIT");
  }
  memcpy(options, given, given->size);
  if (options->workers < 1 || options->workers > RW_MAX_WORLD) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a monitor takes 1 to %d workers, not %d",
                   RW_MAX_WORLD, options->workers);
  }
  const char *name = options->progress_name == NULL ? RW_DEFAULT_COUNTER : options->progress_name;
  RW_TRY(rw_name_check_string("counter", name, error));
  rw_text_copy(monitor->progress_name, sizeof monitor->progress_name, name);
  monitor->heartbeat_timeout = 5 * RW_SECOND;
  monitor->stall_timeout = RW_NEVER;
  RW_TRY(rw_timeout_resolve(options->heartbeat_timeout, &monitor->heartbeat_timeout, error));
  RW_TRY(rw_timeout_resolve(options->stall_timeout, &monitor->stall_timeout, error));
  rw_time period = rw_heartbeat_tick(RW_MIN(monitor->heartbeat_timeout, monitor->stall_timeout));
  rw_detector_init(&monitor->detector, RW_MAX(period, RW_MILLISECOND));
  monitor->workers = gpr_zalloc((size_t)options->workers * sizeof(worker_entry));
  RW_TRY(rw_timers_create("rw-monitor", &monitor->callbacks, error));
  return rw_timers_create("rw-heartbeat", &monitor->ticks, error);
}

rw_status rw_monitor_create(const rw_monitor_options *options, rw_monitor **monitor,
                            rw_error *error) {
  rw_monitor *created = RW_NEW(rw_monitor);
  rw_mutex_init(&created->lock, RW_LOCK_MONITOR);
  STAILQ_INIT(&created->changes);
  created->ticker.fire = tick;
  created->notifier.fire = notify;
  rw_status status = configure(created, options, error);
  if (status != RW_OK) {
    rw_monitor_destroy(created);
    return status;
  }
  tick(&created->ticker);
  *monitor = created;
  return RW_OK;
}

void rw_monitor_destroy(rw_monitor *monitor) {
  if (monitor == NULL) {
    return;
  }
  rw_timers_destroy(monitor->ticks);
  rw_timers_destroy(monitor->callbacks);
  for (change *event = NULL; (event = STAILQ_FIRST(&monitor->changes)) != NULL;) {
    STAILQ_REMOVE_HEAD(&monitor->changes, next);
    free(event);
  }
  free(monitor->workers);
  free(monitor);
}

static rw_status check_rank(const rw_monitor *monitor, rw_rank rank, rw_error *error) {
  if (rank < 0 || rank >= monitor->options.workers) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the monitor has no rank %d: use 0 to %d", rank,
                   monitor->options.workers - 1);
  }
  return RW_OK;
}

static rw_status update(rw_monitor *monitor, rw_rank rank, const uint64_t *value, bool completed,
                        rw_error *error) {
  RW_TRY(check_rank(monitor, rank, error));
  worker_entry *who = &monitor->workers[rank];
  rw_status status = RW_OK;
  rw_lock(&monitor->lock);
  rw_time now = monitor->detector.awake;
  if (rw_worker_is_gone(who->state)) {
    status = rw_fail(error, who->state == RW_LOST ? RW_WORKER_LOST : RW_FAILED_PRECONDITION,
                     "rank %d is %s, and stays so", rank, rw_worker_state_name(who->state));
    rw_error_blame(error, rank);
  } else if (completed) {
    rw_detector_forget(&monitor->detector, &who->liveness);
    set_state(monitor, who, RW_COMPLETED);
  } else {
    rw_detector_heard(&monitor->detector, &who->liveness);
    if (value != NULL) {
      rw_progress_report(&who->progress, *value, now);
    }
    set_state(monitor, who, rw_progress_state(&who->progress, now, monitor->stall_timeout));
  }
  rw_unlock(&monitor->lock);
  return status;
}

rw_status rw_monitor_beat(rw_monitor *monitor, rw_rank worker, rw_error *error) {
  return update(monitor, worker, NULL, false, error);
}

rw_status rw_monitor_progress(rw_monitor *monitor, rw_rank worker, const char *name, uint64_t value,
                              rw_error *error) {
  bool monitored = strcmp(name == NULL ? RW_DEFAULT_COUNTER : name, monitor->progress_name) == 0;
  return update(monitor, worker, monitored ? &value : NULL, false, error);
}

rw_status rw_monitor_complete(rw_monitor *monitor, rw_rank worker, rw_error *error) {
  return update(monitor, worker, NULL, true, error);
}

rw_status rw_monitor_state(rw_monitor *monitor, rw_rank worker, rw_worker_state *state,
                           rw_error *error) {
  RW_TRY(check_rank(monitor, worker, error));
  rw_lock(&monitor->lock);
  *state = monitor->workers[worker].state;
  rw_unlock(&monitor->lock);
  return RW_OK;
}
