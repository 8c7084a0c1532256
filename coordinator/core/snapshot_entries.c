/* Adds, finds, removes and describes a job's snapshots, their versions and their replicas. */
#include "coordinator/core/snapshot_entries.h"

#include "common/base/text.h"

#define REPLICA_KEY(snapshot, member) \
  ((rw_key){(uint64_t[]){(uintptr_t)(snapshot), (member)->serial}, 2 * sizeof(uint64_t)})

/* So many unpublished names keep their number, and go on from it if they are published again. */
enum { MAX_RETIRED = 1024 };

static void charge(rw_job *job, int64_t bytes) {
  rw_usage_add(job->config.usage, RW_QUOTA_STORE_BYTES, bytes);
}

rw_snapshot *rw_snapshot_find(const rw_job *job, upb_StringView name) {
  return rw_map_get(&job->snapshots_by_name, (rw_key){name.data, name.size});
}

rw_snapshot *rw_snapshot_find_or_add(rw_job *job, upb_StringView name) {
  rw_snapshot *snapshot = rw_snapshot_find(job, name);
  if (snapshot == NULL) {
    snapshot = RW_NEW(rw_snapshot);
    rw_view_to_string(snapshot->name, sizeof snapshot->name, name);
    TAILQ_INIT(&snapshot->waiters);
    TAILQ_INSERT_TAIL(&job->snapshots, snapshot, order);
    rw_map_put(&job->snapshots_by_name, RW_TEXT_KEY(snapshot->name), snapshot);
  } else if (snapshot->retired) {
    snapshot->retired = false;
    job->retired_snapshot_count--;
    TAILQ_REMOVE(&job->retired_snapshots, snapshot, order);
    TAILQ_INSERT_TAIL(&job->snapshots, snapshot, order);
  }
  return snapshot;
}

void rw_snapshot_set(rw_job *job, rw_snapshot *snapshot, uint64_t number, uint64_t size,
                     rw_member *publisher, uint64_t unpublished) {
  RW_ASSERT(number > 0 && !snapshot->retired);
  charge(job, snapshot->number == 0 ? RW_SNAPSHOT_FOOTPRINT : 0);
  /* A restore comes through here too, and so finds the same order of published and retired names.
   */
  if (!rw_snapshot_is_published(snapshot) || number == unpublished) {
    TAILQ_REMOVE(&job->snapshots, snapshot, order);
    TAILQ_INSERT_TAIL(&job->snapshots, snapshot, order);
  }
  snapshot->number = number;
  snapshot->size = size;
  snapshot->publisher = publisher;
  snapshot->unpublished = unpublished;
  rw_snapshot_record(job, snapshot, false);
}

void rw_snapshot_free(rw_job *job, rw_snapshot *snapshot) {
  RW_ASSERT(LIST_EMPTY(&snapshot->versions) && TAILQ_EMPTY(&snapshot->waiters));
  if (snapshot->number > 0) {
    charge(job, -RW_SNAPSHOT_FOOTPRINT);
    rw_snapshot_record(job, snapshot, true);
  }
  job->retired_snapshot_count -= snapshot->retired;
  TAILQ_REMOVE(snapshot->retired ? &job->retired_snapshots : &job->snapshots, snapshot, order);
  rw_map_remove(&job->snapshots_by_name, RW_TEXT_KEY(snapshot->name));
  free(snapshot);
}

void rw_snapshot_tidy(rw_job *job, rw_snapshot *snapshot) {
  if (snapshot->retired || rw_snapshot_is_published(snapshot) || !LIST_EMPTY(&snapshot->versions) ||
      !TAILQ_EMPTY(&snapshot->waiters)) {
    return;
  }
  if (snapshot->number == 0 || snapshot->transient) {
    rw_snapshot_free(job, snapshot);
    return;
  }
  if (job->retired_snapshot_count == MAX_RETIRED) {
    rw_snapshot_free(job, TAILQ_FIRST(&job->retired_snapshots));
  }
  snapshot->retired = true;
  job->retired_snapshot_count++;
  TAILQ_REMOVE(&job->snapshots, snapshot, order);
  TAILQ_INSERT_TAIL(&job->retired_snapshots, snapshot, order);
  rw_snapshot_record(job, snapshot, false);
}

rw_snapshot *rw_snapshot_shard(const rw_job *job, const rw_snapshot *snapshot, rw_rank rank) {
  rw_shard_name name = rw_name_shard(snapshot->name, rank);
  return rw_snapshot_find(job, rw_view(name.text));
}

rw_snapshot_version *rw_snapshot_version_find(const rw_snapshot *snapshot, uint64_t number) {
  rw_snapshot_version *version = LIST_FIRST(&snapshot->versions);
  while (version != NULL && version->number > number) {
    version = LIST_NEXT(version, versions);
  }
  return version != NULL && version->number == number ? version : NULL;
}

rw_snapshot_version *rw_snapshot_version_add(rw_snapshot *snapshot, uint64_t number, uint64_t id,
                                             uint64_t size) {
  rw_snapshot_version *version = RW_NEW(rw_snapshot_version);
  *version = (rw_snapshot_version){snapshot, number, .id = id};
  rw_relay_tree_init(&version->tree, size);
  rw_snapshot_version *newer = NULL;
  for (rw_snapshot_version *each = LIST_FIRST(&snapshot->versions);
       each != NULL && each->number > number; each = LIST_NEXT(each, versions)) {
    newer = each;
  }
  if (newer == NULL) {
    LIST_INSERT_HEAD(&snapshot->versions, version, versions);
  } else {
    LIST_INSERT_AFTER(newer, version, versions);
  }
  return version;
}

rw_replica *rw_replica_newest(const rw_job *job, const rw_snapshot *snapshot,
                              const rw_member *member) {
  return rw_map_get(&job->replicas, REPLICA_KEY(snapshot, member));
}

rw_replica *rw_replica_find(const rw_job *job, const rw_snapshot_version *version,
                            const rw_member *member) {
  rw_replica *replica =
      version == NULL || member == NULL ? NULL : rw_replica_newest(job, version->snapshot, member);
  while (replica != NULL && replica->version != version) {
    replica = replica->older;
  }
  return replica;
}

/* Puts `replica` among its member's replicas of the same name, or takes it out. */
static void set_listed(rw_job *job, rw_replica *replica, bool listed) {
  const rw_snapshot_version *version = replica->version;
  rw_replica *newest = rw_replica_newest(job, version->snapshot, replica->member);
  rw_replica **place = &newest;
  while (*place != NULL && (*place)->version->number > version->number) {
    place = &(*place)->older;
  }
  if (listed) {
    replica->older = *place;
  }
  *place = listed ? replica : replica->older;
  if (newest != NULL) {
    rw_map_put(&job->replicas, REPLICA_KEY(version->snapshot, replica->member), newest);
  } else {
    rw_map_remove(&job->replicas, REPLICA_KEY(version->snapshot, replica->member));
  }
}

rw_replica *rw_replica_add(rw_job *job, rw_snapshot_version *version, rw_member *member,
                           bool shares_memory) {
  rw_replica *replica = RW_NEW(rw_replica);
  *replica = (rw_replica){.version = version, .member = member, .shares_memory = shares_memory};
  replica->relay.host = shares_memory ? rw_text_digest(0, member->row.info.ip) : member->serial;
  rw_relay_add(&version->tree, &replica->relay);
  LIST_INSERT_HEAD(&member->replicas, replica, of_member);
  set_listed(job, replica, true);
  charge(job, RW_REPLICA_FOOTPRINT);
  rw_replica_record(job, replica, false);
  return replica;
}

void rw_replica_set_whole(rw_job *job, rw_replica *replica) {
  rw_relay_set_whole(&replica->version->tree, &replica->relay);
  rw_replica_record(job, replica, false);
}

bool rw_replica_remove(rw_job *job, rw_replica *replica) {
  rw_snapshot_version *version = replica->version;
  rw_replica_record(job, replica, true);
  charge(job, -RW_REPLICA_FOOTPRINT);
  set_listed(job, replica, false);
  LIST_REMOVE(replica, of_member);
  rw_relay_remove(&version->tree, &replica->relay);
  free(replica);
  if (!TAILQ_EMPTY(&version->tree.relays)) {
    return true;
  }
  LIST_REMOVE(version, versions);
  free(version);
  return false;
}

void rw_snapshots_clear(rw_job *job) {
  SLIST_EACH (member, &job->all_members, all_members) {
    LIST_EACH_SAFE (replica, &member->replicas, of_member) {
      rw_replica_remove(job, replica);
    }
  }
  TAILQ_EACH_SAFE (snapshot, &job->snapshots, order) {
    TAILQ_EACH_SAFE (waiter, &snapshot->waiters, order) {
      rw_waiter_remove(&waiter->base);
      free(waiter);
    }
    TAILQ_INIT(&snapshot->waiters);
    rw_snapshot_free(job, snapshot);
  }
  TAILQ_EACH_SAFE (snapshot, &job->retired_snapshots, order) {
    rw_snapshot_free(job, snapshot);
  }
}

/* The next that `status` and the metrics show, from `snapshot` on. */
static const rw_snapshot *next_shown(const rw_snapshot *snapshot) {
  while (snapshot != NULL &&
         (snapshot->transient || !rw_snapshot_is_published(snapshot) ||
          strncmp(snapshot->name, RW_SHARD_PREFIX, strlen(RW_SHARD_PREFIX)) == 0)) {
    snapshot = TAILQ_NEXT(snapshot, order);
  }
  return snapshot;
}

#define EACH_SHOWN(snapshot, job)                               \
  RW_EACH(snapshot, next_shown(TAILQ_FIRST(&(job)->snapshots)), \
          next_shown(TAILQ_NEXT(snapshot, order)))

static int by_rank(const void *left, const void *right) {
  return *(const rw_rank *)left - *(const rw_rank *)right;
}

/* Every fetcher of a group's version has a replica of each shard, so one shard's tree has them all.
 */
static const rw_snapshot_version *find_newest(const rw_job *job, const rw_snapshot *snapshot,
                                              rw_rank shard) {
  const rw_snapshot *part =
      snapshot->shards == 0 ? snapshot : rw_snapshot_shard(job, snapshot, shard);
  return part == NULL ? NULL : rw_snapshot_version_find(part, snapshot->number);
}

typedef enum share { SHARE_FETCHING, SHARE_WHOLE, SHARE_OWN_SHARD } share;

/* How much of the newest version the worker of a replica in the last shard's tree has. Shards are
 * fetched in order. */
static share share_of(const rw_job *job, const rw_snapshot *snapshot, rw_relay *relay) {
  if (!relay->whole) {
    return SHARE_FETCHING;
  }
  if (snapshot->shards < 2) {
    return SHARE_WHOLE;
  }
  const rw_replica *other = rw_replica_find(job, find_newest(job, snapshot, snapshot->shards - 2),
                                            rw_replica_of(relay)->member);
  if (other == NULL) {
    return SHARE_OWN_SHARD;
  }
  return other->relay.whole ? SHARE_WHOLE : SHARE_FETCHING;
}

static void describe_replicas(const rw_job *job, const rw_snapshot *snapshot,
                              const rw_relay_tree *tree, rankwire_v1_SnapshotStatus *shown,
                              upb_Arena *arena) {
  size_t most = (size_t)tree->fetching + tree->whole;
  rw_rank *ranks[] = {rankwire_v1_SnapshotStatus_resize_fetchers(shown, most, arena),
                      rankwire_v1_SnapshotStatus_resize_holders(shown, most, arena)};
  size_t counts[] = {0, 0};
  TAILQ_EACH (relay, &tree->relays, relays) {
    rw_rank rank = rw_member_shown_row(job, rw_replica_of(relay)->member).info.rank;
    share has = share_of(job, snapshot, relay);
    if (rank != RW_NO_RANK && has != SHARE_OWN_SHARD) {
      ranks[has][counts[has]++] = rank;
    } else if (has == SHARE_WHOLE) {
      rankwire_v1_SnapshotStatus_set_more_holders(
          shown, rankwire_v1_SnapshotStatus_more_holders(shown) + 1);
    }
  }
  for (size_t list = 0; list < RW_COUNT(ranks); list++) {
    qsort(ranks[list], counts[list], sizeof(rw_rank), by_rank);
  }
  rankwire_v1_SnapshotStatus_resize_fetchers(shown, counts[SHARE_FETCHING], arena);
  rankwire_v1_SnapshotStatus_resize_holders(shown, counts[SHARE_WHOLE], arena);
}

void rw_snapshots_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena) {
  uint64_t count = 0;
  EACH_SHOWN(snapshot, job) {
    if (++count > RW_MAX_LISTED_SNAPSHOTS) {
      rankwire_v1_JobStatus_set_more_snapshots(status, count - RW_MAX_LISTED_SNAPSHOTS);
      continue;
    }
    rankwire_v1_SnapshotStatus *shown = rankwire_v1_JobStatus_add_snapshots(status, arena);
    rankwire_v1_SnapshotStatus_set_name(shown, rw_view_copy(snapshot->name, arena));
    rankwire_v1_SnapshotStatus_set_version(shown, snapshot->number);
    rankwire_v1_SnapshotStatus_set_size(shown, snapshot->size);
    rankwire_v1_SnapshotStatus_set_shards(shown, snapshot->shards);
    const rw_snapshot_version *newest = find_newest(job, snapshot, snapshot->shards - 1);
    if (newest != NULL) {
      describe_replicas(job, snapshot, &newest->tree, shown, arena);
    }
  }
}

void rw_job_report_snapshots(const rw_job *job, rw_scrape *scrape, const char *tenant,
                             const char *name) {
  EACH_SHOWN(snapshot, job) {
    const rw_snapshot_version *newest = find_newest(job, snapshot, snapshot->shards - 1);
    rw_snapshot_gauges gauges = {snapshot->number, .bytes = snapshot->size};
    RW_EACH(relay, newest == NULL ? NULL : TAILQ_FIRST(&newest->tree.relays),
            TAILQ_NEXT(relay, relays)) {
      gauges.holders += share_of(job, snapshot, relay) == SHARE_WHOLE;
    }
    if (!rw_scrape_snapshot(scrape, tenant, name, snapshot->name, gauges)) {
      return;
    }
  }
}
