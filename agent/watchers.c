#include "agent/watchers.h"

#include "common/base/log.h"
#include "common/base/memory.h"

/* The list only grows at its head, so what an item saw of it stays as it was. */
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

struct rw_news {
  rw_pool *pool;
  rw_task task;
  pthread_mutex_t lock;
  const watcher *watchers;
  STAILQ_HEAD(, item) items; /* the task is queued or running while there are any */
};

static void tell(const item *told) {
  const rw_worker_row *row = &told->row;
  if (row->info.state == RW_LOST) {
    rw_error loss;
    rw_worker_fail_gone(row, &loss);
    rw_log(RW_LOG_WARNING, "%s", loss.message);
  } else {
    rw_log(RW_LOG_INFO, "worker \"%s\" is %s", row->info.name,
           rw_worker_state_name(row->info.state));
  }
  for (const watcher *each = told->watchers; each != NULL; each = each->earlier) {
    each->changed(&row->info, row->cause, each->context);
  }
}

static void tell_all(rw_task *task) {
  rw_news *news = RW_CONTAINER(task, rw_news, task);
  pthread_mutex_lock(&news->lock);
  while (!STAILQ_EMPTY(&news->items)) {
    item *first = STAILQ_FIRST(&news->items);
    pthread_mutex_unlock(&news->lock);
    tell(first);
    pthread_mutex_lock(&news->lock);
    STAILQ_REMOVE_HEAD(&news->items, next);
    free(first);
  }
  pthread_mutex_unlock(&news->lock);
}

rw_news *rw_news_create(rw_pool *pool) {
  rw_news *news = RW_NEW(rw_news);
  news->pool = pool;
  news->task.run = tell_all;
  pthread_mutex_init(&news->lock, NULL);
  STAILQ_INIT(&news->items);
  return news;
}

void rw_news_destroy(rw_news *news) {
  while (news->watchers != NULL) {
    const watcher *last = news->watchers;
    news->watchers = last->earlier;
    free((void *)last);
  }
  free(news);
}

void rw_news_subscribe(rw_news *news, rw_change_fn changed, void *context) {
  watcher *added = RW_NEW(watcher);
  pthread_mutex_lock(&news->lock);
  *added = (watcher){news->watchers, changed, context};
  news->watchers = added;
  pthread_mutex_unlock(&news->lock);
}

bool rw_news_is_pending(rw_news *news) {
  pthread_mutex_lock(&news->lock);
  bool pending = !STAILQ_EMPTY(&news->items);
  pthread_mutex_unlock(&news->lock);
  return pending;
}

void rw_news_publish(rw_news *news, const rw_worker_row *row) {
  item *added = RW_NEW(item);
  added->row = *row;
  pthread_mutex_lock(&news->lock);
  added->watchers = news->watchers;
  if (STAILQ_EMPTY(&news->items)) {
    rw_pool_submit(news->pool, RW_TASK_CALLBACK, &news->task);
  }
  STAILQ_INSERT_TAIL(&news->items, added, next);
  pthread_mutex_unlock(&news->lock);
}
