/* What the collectives and the Python package need of snapshots beyond the public functions. */
#pragma once

#include <rankwire/agent.h>

#include "common/base/clock.h"

/* A fetched version. Free it with rw_fetched_free. */
typedef struct rw_fetched {
  uint64_t number;
  bool sharded; /* a group has published it */
  size_t count;
  rw_buffer **values; /* one, or one for each shard */
} rw_fetched;

void rw_fetched_free(rw_fetched *fetched);
/* As rw_agent_fetch. */
RW_MUST_USE rw_status rw_agent_fetch_shards(rw_agent *agent, const char *name, uint64_t newer_than,
                                            double timeout, rw_fetched *fetched, rw_error *error);

/* A transient snapshot carries a collective's large value. It has one version, ends with its
 * publisher, and has a name that no program may use. */
RW_MUST_USE rw_status rw_transient_publish(rw_agent *agent, const char *name, rw_buffer *value,
                                           rw_error *error);
/* RW_ABORTED if it has been unpublished. */
RW_MUST_USE rw_status rw_transient_fetch(rw_agent *agent, const char *name, rw_time deadline,
                                         rw_buffer **value, rw_error *error);
/* It does not wait for the coordinator. */
void rw_transient_unpublish(rw_agent *agent, const char *name);
