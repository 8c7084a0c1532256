/* Telling the log and the program's watchers of changes in the worker table. */
#ifndef RW_AGENT_WATCHERS_H
#define RW_AGENT_WATCHERS_H

#include <rankwire/membership.h>

#include "common/membership/worker_table.h"
#include "common/threads/pool.h"

typedef struct rw_news rw_news;

/* Free it with rw_news_destroy, after the pool. */
rw_news *rw_news_create(rw_pool *pool);
void rw_news_destroy(rw_news *news);

void rw_news_subscribe(rw_news *news, rw_change_fn changed, void *context);

/* Safe under any lock. */
void rw_news_publish(rw_news *news, const rw_worker_row *row);

/* Whether a watcher's callback is queued or running. */
bool rw_news_is_pending(rw_news *news);

#endif
