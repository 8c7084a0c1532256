/* Queues each change of the worker table, and delivers it on a pool thread. */
#include "agent/watchers.h"

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"

/* The list grows only at its head, so an item can point into it and read it without the lock. */
typedef struct watcher {
  const struct watcher *earlier;
  rw_change_fn changed;
  void *context;
} watcher;

typedef struct item {
  STAILQ_ENTRY(item) next;
  const watcher *watchers;
  rw_worker_row row;
} item;

struct rw_watchers {
  rw_pool *pool;
  rw_task task;
  rw_mutex lock;
  const watcher *watchers;
  STAILQ_HEAD(, item) items; /* the task is queued or running while there are any */
};

static void notify(const item *change) {
  RW_ASSERT_NO_LOCKS();
  const rw_worker_row *row = &change->row;
  if (row->info.state == RW_LOST) {
    rw_error loss;
    rw_worker_fail_gone(row, &loss);
    rw_log(RW_LOG_WARNING, "%s", loss.message);
  } else {
    rw_log(RW_LOG_INFO, "worker \"%s\" is %s", row->info.name,
           rw_worker_state_name(row->info.state));
  }
  for (const watcher *each = change->watchers; each != NULL; each = each->earlier) {
    each->changed(&row->info, row->cause, each->context);
  }
}

static void notify_all(rw_task *task) {
  rw_watchers *watchers = RW_CONTAINER(task, rw_watchers, task);
  rw_lock(&watchers->lock);
  while (!STAILQ_EMPTY(&watchers->items)) {
    item *first = STAILQ_FIRST(&watchers->items);
    rw_unlock(&watchers->lock);
    notify(first);
    rw_lock(&watchers->lock);
    STAILQ_REMOVE_HEAD(&watchers->items, next);
    free(first);
  }
  rw_unlock(&watchers->lock);
}

rw_watchers *rw_watchers_create(rw_pool *pool) {
  rw_watchers *watchers = RW_NEW(rw_watchers);
  watchers->pool = pool;
  watchers->task.run = notify_all;
  rw_mutex_init(&watchers->lock, RW_LOCK_WATCHERS);
  STAILQ_INIT(&watchers->items);
  return watchers;
}

void rw_watchers_destroy(rw_watchers *watchers) {
  while (watchers->watchers != NULL) {
    const watcher *last = watchers->watchers;
    watchers->watchers = last->earlier;
    free((void *)last);
  }
  free(watchers);
}

void rw_watchers_subscribe(rw_watchers *watchers, rw_change_fn changed, void *context) {
  watcher *added = RW_NEW(watcher);
  rw_lock(&watchers->lock);
  *added = (watcher){watchers->watchers, changed, context};
  watchers->watchers = added;
  rw_unlock(&watchers->lock);
}

bool rw_watchers_is_pending(rw_watchers *watchers) {
  rw_lock(&watchers->lock);
  bool pending = !STAILQ_EMPTY(&watchers->items);
  rw_unlock(&watchers->lock);
  return pending;
}

void rw_watchers_publish(rw_watchers *watchers, const rw_worker_row *row) {
  item *added = RW_NEW(item);
  added->row = *row;
  rw_lock(&watchers->lock);
  added->watchers = watchers->watchers;
  if (STAILQ_EMPTY(&watchers->items)) {
    rw_pool_submit(watchers->pool, RW_TASK_CALLBACK, &watchers->task);
  }
  STAILQ_INSERT_TAIL(&watchers->items, added, next);
  rw_unlock(&watchers->lock);
}
