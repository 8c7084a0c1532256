/* Snapshots: a large value that one worker publishes under a name, version after version, and that
 * any worker of the job may fetch at any time. Fetchers relay to each other, and only the blocks
 * that have changed travel. Safe from any thread, and from handlers.
 *
 * A name has 1 to 255 bytes of UTF-8. Those that start with "rankwire." are reserved. */
#ifndef RANKWIRE_SNAPSHOT_H
#define RANKWIRE_SNAPSHOT_H

#include <rankwire/agent.h>

/* Copies `value`, and makes it the name's next version. They count from 1. It waits only for the
 * coordinator. `version` may be NULL. */
RW_API RW_MUST_USE rw_status rw_agent_publish(rw_agent *agent, const char *name, rw_buffer *value,
                                              uint64_t *version, rw_error *error);

/* The same as a collective: every member of the handle's group calls it with its shard, and they
 * make one version. A fetch gets the segments of all shards, in rank order. It waits and fails as
 * rw_agent_barrier does under `name`. */
RW_API RW_MUST_USE rw_status rw_agent_publish_shard(rw_agent *group, const char *name,
                                                    rw_buffer *shard, double timeout,
                                                    uint64_t *version, rw_error *error);

/* Waits until there is a version above `newer_than`, and gets the newest. The caller owns `*value`,
 * which has the segments that were published. `version` and `value` may be NULL.
 *
 * `timeout` covers the wait and the transfer, but a transfer gets at least a second. A fetch that
 * follows a timeout keeps what had arrived. RW_DEFAULT_TIMEOUT is the join timeout.
 *
 *   RW_WORKER_LOST  no live worker holds the newest version, and its publisher is lost.
 *   RW_UNAVAILABLE  the same, and its publisher has left. */
RW_API RW_MUST_USE rw_status rw_agent_fetch(rw_agent *agent, const char *name, uint64_t newer_than,
                                            double timeout, uint64_t *version, rw_buffer **value,
                                            rw_error *error);

/* Frees the name's versions in every worker, once the fetches that are under way have ended. A
 * later fetch waits for the next version. RW_NOT_FOUND if the name was never published. */
RW_API RW_MUST_USE rw_status rw_agent_unpublish(rw_agent *agent, const char *name, rw_error *error);

#endif
