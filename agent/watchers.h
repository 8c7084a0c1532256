/* Telling the log and the program's watchers of changes in the worker table. */
#pragma once

#include <rankwire/membership.h>

#include "common/membership/worker_table.h"
#include "common/threads/pool.h"

typedef struct rw_watchers rw_watchers;

/* Free it with rw_watchers_destroy, after the pool. */
rw_watchers *rw_watchers_create(rw_pool *pool);
void rw_watchers_destroy(rw_watchers *watchers);

void rw_watchers_subscribe(rw_watchers *watchers, rw_change_fn changed, void *context);

/* Safe under any lock. */
void rw_watchers_publish(rw_watchers *watchers, const rw_worker_row *row);

/* Whether a watcher's callback is queued or running. */
bool rw_watchers_is_pending(rw_watchers *watchers);
