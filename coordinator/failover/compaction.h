/* Compacting etcd's history, which etcd can do only for all keys at once. So it is done only if no
 * revision that would be dropped has a key of another program, even one that was deleted since.
 * Coordinators under other prefixes read no history, so their keys do not count. */
#pragma once

#include "coordinator/failover/etcd.h"

/* Drops the history before `revision`, or says why not. `*shared_at` starts as 0, and keeps a
 * revision that has another program's key, so that the next call need not search for one. */
RW_MUST_USE rw_status rw_compact_if_ours(rw_etcd *etcd, const char *prefix, int64_t revision,
                                         int64_t *shared_at, rw_error *error);
