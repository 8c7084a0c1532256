/* What a job knows of its snapshots: the newest version of each name, and who has which version.
 * The bytes stay with the workers. */
#pragma once

#include "coordinator/core/relay_tree.h"
#include "coordinator/core/waiters.h"
#include "proto/storage/state.upb.h"

/* What a name and a replica cost the store's quota. The latter covers its version too. */
enum { RW_SNAPSHOT_FOOTPRINT = 768, RW_REPLICA_FOOTPRINT = 512 };

/* A status lists at most so many names, and counts the others. */
enum { RW_MAX_LISTED_SNAPSHOTS = 1024 };

typedef struct rw_snapshot {
  char name[RW_MAX_NAME + 1];
  /* Of the last version. The number is 0 while the name has only waiters. */
  uint64_t number;
  uint64_t size;
  rw_member *publisher;
  uint64_t unpublished; /* the versions up to this one are */
  int32_t shards; /* if a group has published the last version, how many snapshots hold it; or 0 */
  bool transient; /* it ends with its publisher, and its name is never used again */
  bool retired;   /* only its number is left, so it is on the job's list of those */
  LIST_HEAD(, rw_snapshot_version) versions; /* the newest first */
  TAILQ_HEAD(rw_version_waiters, rw_version_waiter) waiters;
  TAILQ_ENTRY(rw_snapshot) order;
} rw_snapshot;

/* It exists while it has a replica. */
typedef struct rw_snapshot_version {
  rw_snapshot *snapshot;
  uint64_t number;
  uint64_t id; /* the publisher's random name for it, which workers use */
  rw_relay_tree tree;
  LIST_ENTRY(rw_snapshot_version) versions;
} rw_snapshot_version;

/* A version that a member holds or is fetching. */
typedef struct rw_replica {
  rw_relay relay;
  rw_snapshot_version *version;
  rw_member *member;
  bool shares_memory;
  struct rw_replica *older; /* the member's next replica of the same name */
  LIST_ENTRY(rw_replica) of_member;
} rw_replica;

typedef struct rw_version_waiter {
  rw_waiter base;
  rw_snapshot *snapshot;
  uint64_t newer_than;
  TAILQ_ENTRY(rw_version_waiter) order;
} rw_version_waiter;

static inline rw_replica *rw_replica_of(rw_relay *relay) {
  return relay == NULL ? NULL : RW_CONTAINER(relay, rw_replica, relay);
}

static inline bool rw_snapshot_is_published(const rw_snapshot *snapshot) {
  return snapshot != NULL && snapshot->number > snapshot->unpublished;
}

/* snapshot_entries.c. These keep the quota's count right, and record each change for a save. */

rw_snapshot *rw_snapshot_find(const rw_job *job, upb_StringView name);
rw_snapshot *rw_snapshot_find_or_add(rw_job *job, upb_StringView name);
/* Makes `number` its last version. */
void rw_snapshot_set(rw_job *job, rw_snapshot *snapshot, uint64_t number, uint64_t size,
                     rw_member *publisher, uint64_t unpublished);
/* Call it after a request has changed the snapshot. It frees one that nothing is left of. */
void rw_snapshot_tidy(rw_job *job, rw_snapshot *snapshot);
void rw_snapshot_free(rw_job *job, rw_snapshot *snapshot);

/* That of one rank of the group that has published `snapshot`; or NULL. */
rw_snapshot *rw_snapshot_shard(const rw_job *job, const rw_snapshot *snapshot, rw_rank rank);

/* NULL if nobody has it. */
rw_snapshot_version *rw_snapshot_version_find(const rw_snapshot *snapshot, uint64_t number);
/* A replica must be added to it. */
rw_snapshot_version *rw_snapshot_version_add(rw_snapshot *snapshot, uint64_t number, uint64_t id,
                                             uint64_t size);

/* The first of the member's replicas of this name, or NULL. */
rw_replica *rw_replica_newest(const rw_job *job, const rw_snapshot *snapshot,
                              const rw_member *member);
/* `version` and `member` may be NULL. */
rw_replica *rw_replica_find(const rw_job *job, const rw_snapshot_version *version,
                            const rw_member *member);
rw_replica *rw_replica_add(rw_job *job, rw_snapshot_version *version, rw_member *member,
                           bool shares_memory);
void rw_replica_set_whole(rw_job *job, rw_replica *replica);
/* Returns false if that has freed its version too. */
bool rw_replica_remove(rw_job *job, rw_replica *replica);

/* snapshot_persistence.c. The first two do nothing unless the job is durable. */

void rw_snapshot_record(rw_job *job, const rw_snapshot *snapshot, bool removed);
void rw_replica_record(rw_job *job, const rw_replica *replica, bool removed);
void rw_snapshots_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena);
RW_MUST_USE rw_status rw_snapshots_restore(rw_job *job, const rankwire_storage_Job *saved,
                                           rw_error *error);
/* Ends a restore, once the waits have been served again. */
void rw_snapshots_resume(rw_job *job);
