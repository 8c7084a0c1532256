/* Saves and restores the snapshots of a durable job, as a list of changes in their order. Who reads
 * from whom is not saved: the fetchers that are under way keep their sources. */
#include <upb/message/copy.h>

#include "common/base/text.h"
#include "coordinator/core/snapshot_entries.h"
#include "coordinator/core/unsaved_changes.h"

static rankwire_storage_SnapshotChange *add_change(rankwire_storage_Job *to, upb_Arena *arena,
                                                   const rw_snapshot *snapshot, bool removed) {
  rankwire_storage_SnapshotChange *change = rankwire_storage_Job_add_snapshot_changes(to, arena);
  rankwire_storage_SnapshotChange_set_name(change, rw_view_copy(snapshot->name, arena));
  rankwire_storage_SnapshotChange_set_removed(change, removed);
  return change;
}

static void save_snapshot(rankwire_storage_Job *to, upb_Arena *arena, const rw_snapshot *snapshot,
                          bool removed) {
  rankwire_storage_Snapshot *saved = rankwire_storage_SnapshotChange_mutable_snapshot(
      add_change(to, arena, snapshot, removed), arena);
  rankwire_storage_Snapshot_set_number(saved, snapshot->number);
  rankwire_storage_Snapshot_set_size(saved, snapshot->size);
  rankwire_storage_Snapshot_set_publisher(saved, snapshot->publisher->serial);
  rankwire_storage_Snapshot_set_unpublished(saved, snapshot->unpublished);
  rankwire_storage_Snapshot_set_shards(saved, snapshot->shards);
  rankwire_storage_Snapshot_set_transient(saved, snapshot->transient);
}

static void save_replica(rankwire_storage_Job *to, upb_Arena *arena, const rw_replica *replica,
                         bool removed) {
  const rw_snapshot_version *version = replica->version;
  rankwire_storage_Replica *saved = rankwire_storage_SnapshotChange_mutable_replica(
      add_change(to, arena, version->snapshot, removed), arena);
  rankwire_storage_Replica_set_number(saved, version->number);
  rankwire_storage_Replica_set_id(saved, version->id);
  rankwire_storage_Replica_set_size(saved, version->tree.size);
  rankwire_storage_Replica_set_member(saved, replica->member->serial);
  rankwire_storage_Replica_set_shares_memory(saved, replica->shares_memory);
  rankwire_storage_Replica_set_whole(saved, replica->relay.whole);
}

/* NULL unless the job is durable. */
static rw_journal *open_changes(rw_job *job) {
  rw_journal *journal = job->journal;
  if (journal != NULL && journal->snapshot_arena == NULL) {
    journal->snapshot_arena = rw_arena_create();
    journal->snapshot_changes = rankwire_storage_Job_new(journal->snapshot_arena);
  }
  return journal;
}

void rw_snapshot_record(rw_job *job, const rw_snapshot *snapshot, bool removed) {
  const rw_journal *journal = open_changes(job);
  if (journal != NULL) {
    save_snapshot(journal->snapshot_changes, journal->snapshot_arena, snapshot, removed);
  }
}

void rw_replica_record(rw_job *job, const rw_replica *replica, bool removed) {
  const rw_journal *journal = open_changes(job);
  if (journal != NULL) {
    save_replica(journal->snapshot_changes, journal->snapshot_arena, replica, removed);
  }
}

/* The oldest version goes first, so that a restore adds each at the front of its list. */
static void save_replicas(const rw_snapshot *snapshot, rankwire_storage_Job *saved,
                          upb_Arena *arena) {
  size_t count = 0;
  LIST_EACH (version, &snapshot->versions, versions) {
    count++;
  }
  const rw_relay_tree **trees =
      (const rw_relay_tree **)upb_Arena_Malloc(arena, count * sizeof(rw_relay_tree *));
  size_t place = count;
  LIST_EACH (version, &snapshot->versions, versions) {
    trees[--place] = &version->tree;
  }
  for (size_t i = 0; i < count; i++) {
    TAILQ_EACH (relay, &trees[i]->relays, relays) {
      save_replica(saved, arena, rw_replica_of(relay), false);
    }
  }
}

static void save_all(const struct rw_snapshot_list *list, rankwire_storage_Job *saved,
                     upb_Arena *arena) {
  TAILQ_EACH (snapshot, list, order) {
    if (snapshot->number > 0) {
      save_snapshot(saved, arena, snapshot, false);
    }
    save_replicas(snapshot, saved, arena);
  }
}

void rw_snapshots_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena) {
  const rw_journal *journal = job->journal;
  if (whole) {
    save_all(&job->retired_snapshots, saved, arena);
    save_all(&job->snapshots, saved, arena);
  } else if (journal->snapshot_arena != NULL) {
    size_t count = 0;
    const rankwire_storage_SnapshotChange *const *changes =
        rankwire_storage_Job_snapshot_changes(journal->snapshot_changes, &count);
    rankwire_storage_SnapshotChange **copies =
        rankwire_storage_Job_resize_snapshot_changes(saved, count, arena);
    for (size_t i = 0; i < count; i++) {
      copies[i] = (rankwire_storage_SnapshotChange *)upb_Message_DeepClone(
          (const upb_Message *)changes[i], &rankwire__storage__SnapshotChange_msg_init, arena);
    }
  }
  rw_journal_forget_snapshot_changes(job->journal);
}

static rw_member *find_member(const rw_job *job, uint64_t serial) {
  return rw_map_get(&job->journal->by_serial, RW_ID_KEY(serial));
}

/* This and the next return false if the change does not fit what is there. */
static bool restore_snapshot(rw_job *job, rw_snapshot *snapshot,
                             const rankwire_storage_Snapshot *saved, bool removed) {
  if (removed && LIST_EMPTY(&snapshot->versions)) {
    rw_snapshot_free(job, snapshot);
    return true;
  }
  rw_member *publisher = find_member(job, rankwire_storage_Snapshot_publisher(saved));
  uint64_t number = rankwire_storage_Snapshot_number(saved);
  uint64_t unpublished = rankwire_storage_Snapshot_unpublished(saved);
  if (removed || publisher == NULL || number == 0 || number > INT64_MAX ||
      number < snapshot->number || unpublished > number) {
    return false;
  }
  snapshot->shards = RW_MIN(RW_MAX(rankwire_storage_Snapshot_shards(saved), 0), job->slot_count);
  snapshot->transient = rankwire_storage_Snapshot_transient(saved);
  rw_snapshot_set(job, snapshot, number, rankwire_storage_Snapshot_size(saved), publisher,
                  unpublished);
  return true;
}

static bool restore_replica(rw_job *job, rw_snapshot *snapshot,
                            const rankwire_storage_Replica *saved, bool removed) {
  uint64_t number = rankwire_storage_Replica_number(saved);
  rw_member *member = find_member(job, rankwire_storage_Replica_member(saved));
  rw_snapshot_version *version = rw_snapshot_version_find(snapshot, number);
  rw_replica *replica = rw_replica_find(job, version, member);
  if (member == NULL || number == 0 || number > snapshot->number || (removed && replica == NULL)) {
    return false;
  }
  if (removed) {
    rw_replica_remove(job, replica);
    return true;
  }
  if (version == NULL) {
    version = rw_snapshot_version_add(snapshot, number, rankwire_storage_Replica_id(saved),
                                      rankwire_storage_Replica_size(saved));
  }
  if (replica == NULL) {
    replica = rw_replica_add(job, version, member, rankwire_storage_Replica_shares_memory(saved));
  }
  if (rankwire_storage_Replica_whole(saved) && !replica->relay.whole) {
    rw_replica_set_whole(job, replica);
  }
  return true;
}

static bool restore_change(rw_job *job, const rankwire_storage_SnapshotChange *change) {
  upb_StringView name = rankwire_storage_SnapshotChange_name(change);
  if (rw_name_check("snapshot", name.data, name.size, NULL) != RW_OK) {
    return false;
  }
  rw_snapshot *snapshot = rw_snapshot_find_or_add(job, name);
  bool removed = rankwire_storage_SnapshotChange_removed(change);
  const rankwire_storage_Snapshot *newest = rankwire_storage_SnapshotChange_snapshot(change);
  const rankwire_storage_Replica *replica = rankwire_storage_SnapshotChange_replica(change);
  return newest != NULL ? restore_snapshot(job, snapshot, newest, removed)
                        : replica != NULL && restore_replica(job, snapshot, replica, removed);
}

rw_status rw_snapshots_restore(rw_job *job, const rankwire_storage_Job *saved, rw_error *error) {
  size_t count = 0;
  const rankwire_storage_SnapshotChange *const *changes =
      rankwire_storage_Job_snapshot_changes(saved, &count);
  bool sound = true;
  for (size_t i = 0; sound && i < count; i++) {
    sound = restore_change(job, changes[i]);
  }
  rw_journal_forget_snapshot_changes(job->journal);
  return sound ? RW_OK : rw_fail(error, RW_DATA_LOSS, "a snapshot is damaged");
}

void rw_snapshots_resume(rw_job *job) {
  /* A leader of the first release saves that a member is gone, and knows nothing of its replicas.
   */
  SLIST_EACH (member, &job->all_members, all_members) {
    if (rw_worker_is_gone(member->row.info.state)) {
      rw_snapshots_member_gone(job, member);
    }
  }
  TAILQ_EACH_SAFE (snapshot, &job->snapshots, order) {
    rw_snapshot_tidy(job, snapshot);
  }
}
