/* Serves the requests about snapshots, and tells workers which versions they may let go. */
#include <inttypes.h>

#include "common/base/text.h"
#include "coordinator/core/collective_rounds.h"
#include "coordinator/core/snapshot_entries.h"

typedef struct task {
  rw_job *job;
  rw_member *member;
  const rankwire_v1_SnapshotRequest *request;
  rw_snapshot *snapshot;
  rankwire_v1_SnapshotVersion *answer;
  upb_Arena *arena; /* the answer's */
} task;

/* An old version that is still being fetched stays with so many holders, and with its relays. */
enum { OLD_HOLDERS = 2 };

/* Whether its member has no use for it. */
static bool is_superseded(const rw_job *job, const rw_replica *replica) {
  const rw_snapshot *snapshot = replica->version->snapshot;
  const rw_replica *newer = rw_replica_newest(job, snapshot, replica->member);
  while (newer != replica && !newer->relay.whole) {
    newer = newer->older;
  }
  return newer != replica || replica->version->number <= snapshot->unpublished;
}

static void send_release(rw_job *job, const rw_replica *replica) {
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Release *release = rankwire_v1_ToWorker_mutable_release(draft.message, draft.arena);
  rankwire_v1_Release_set_name(release, rw_view(replica->version->snapshot->name));
  rankwire_v1_Release_set_id(release, replica->version->id);
  rw_draft_send_main(job, replica->member, draft);
}

/* That may free its version too. */
static void release_if_unused(rw_job *job, rw_replica *replica) {
  const rw_relay_tree *tree = &replica->version->tree;
  bool needed = tree->fetching > 0 && (replica->relay.readers > 0 || tree->whole <= OLD_HOLDERS);
  if (!replica->relay.whole || needed || !is_superseded(job, replica)) {
    return;
  }
  /* One that is gone would never confirm the message. */
  if (!rw_worker_is_gone(replica->member->row.info.state)) {
    send_release(job, replica);
  }
  rw_replica_remove(job, replica);
}

static void release_all_unused(rw_job *job, rw_snapshot_version *version) {
  TAILQ_EACH_SAFE (relay, &version->tree.relays, relays) {
    release_if_unused(job, rw_replica_of(relay));
  }
}

/* A fetch of `version` from `source`, which may be NULL, has ended. */
static void review(rw_job *job, rw_snapshot_version *version, rw_relay *source) {
  const rw_snapshot *snapshot = version->snapshot;
  if (version->number == snapshot->number && rw_snapshot_is_published(snapshot)) {
    return;
  }
  if (version->tree.fetching == 0) {
    release_all_unused(job, version);
  } else if (source != NULL) {
    release_if_unused(job, rw_replica_of(source));
  }
}

static void drop(rw_job *job, rw_replica *replica) {
  rw_snapshot_version *version = replica->version;
  rw_relay *source = replica->relay.source;
  bool was_fetching = !replica->relay.whole;
  if (rw_replica_remove(job, replica) && was_fetching) {
    review(job, version, source);
  }
}

static void set_whole(rw_job *job, rw_replica *replica) {
  rw_snapshot_version *own = replica->version;
  rw_relay *source = replica->relay.source;
  rw_replica_set_whole(job, replica);
  RW_EACH_SAFE (older, replica->older, older->older) {
    release_if_unused(job, older);
  }
  review(job, own, source);
}

static bool has_newer(const rw_snapshot *snapshot, uint64_t than) {
  return rw_snapshot_is_published(snapshot) && snapshot->number > than;
}

static void unlink_waiter(rw_version_waiter *waiter) {
  TAILQ_REMOVE(&waiter->snapshot->waiters, waiter, order);
  rw_waiter_remove(&waiter->base);
  free(waiter);
}

static void drop_waiter(rw_job *job, rw_waiter *base) {
  rw_version_waiter *waiter = RW_CONTAINER(base, rw_version_waiter, base);
  rw_snapshot *snapshot = waiter->snapshot;
  unlink_waiter(waiter);
  rw_snapshot_tidy(job, snapshot);
}

static rw_status await(const task *to, uint64_t id, rw_error *error) {
  static const rw_waiter_kind first = {"publish", "published", drop_waiter};
  static const rw_waiter_kind newer = {"publish a newer version of", "published a newer version of",
                                       drop_waiter};
  const size_t footprint = RW_MESSAGE_FOOTPRINT + RW_SNAPSHOT_FOOTPRINT;
  uint64_t newer_than = rankwire_v1_SnapshotRequest_newer_than(to->request);
  if (has_newer(to->snapshot, newer_than)) {
    rw_member_respond(to->job, to->member, id, NULL);
    return RW_OK;
  }
  RW_TRY(rw_waiters_check_room(to->job, footprint, error));
  rw_version_waiter *waiter = RW_NEW(rw_version_waiter);
  *waiter = (rw_version_waiter){
      {rw_snapshot_is_published(to->snapshot) ? &newer : &first, to->member, id,
       rw_view(to->snapshot->name), footprint, rankwire_v1_SnapshotRequest_main_thread(to->request),
       rankwire_v1_SnapshotRequest_no_timeout(to->request),
       .timeout = rankwire_v1_SnapshotRequest_timeout(to->request)},
      to->snapshot,
      .newer_than = newer_than};
  rw_waiter_add(to->job, &waiter->base);
  TAILQ_INSERT_TAIL(&to->snapshot->waiters, waiter, order);
  return RW_OK;
}

static rw_replica *add_replica(const task *to, rw_snapshot_version *version) {
  return rw_replica_add(to->job, version, to->member,
                        rankwire_v1_SnapshotRequest_shares_memory(to->request));
}

static void withdraw_versions(rw_job *job, rw_snapshot *snapshot, uint64_t up_to) {
  rw_snapshot_set(job, snapshot, snapshot->number, snapshot->size, snapshot->publisher, up_to);
  LIST_EACH_SAFE (version, &snapshot->versions, versions) {
    release_all_unused(job, version);
  }
}

/* The snapshot is to have `count` shards from now on. Those beyond are unpublished. */
static void set_shard_count(rw_job *job, rw_snapshot *snapshot, int32_t count) {
  for (rw_rank rank = count; rank < snapshot->shards; rank++) {
    rw_snapshot *shard = rw_snapshot_shard(job, snapshot, rank);
    if (rw_snapshot_is_published(shard) && shard != snapshot) {
      withdraw_versions(job, shard, shard->number);
      rw_snapshot_tidy(job, shard);
    }
  }
  snapshot->shards = count;
}

static void wake_waiters(rw_job *job, rw_snapshot *snapshot) {
  TAILQ_EACH_SAFE (waiter, &snapshot->waiters, order) {
    if (snapshot->number > waiter->newer_than) {
      rw_member_respond(job, waiter->base.member, waiter->base.id, NULL);
      unlink_waiter(waiter);
    }
  }
}

static size_t cost_of_version(const rw_snapshot *snapshot) {
  return RW_REPLICA_FOOTPRINT +
         (snapshot == NULL || snapshot->number == 0 ? RW_SNAPSHOT_FOOTPRINT : 0);
}

static void add_version(const task *to, uint64_t number) {
  rw_snapshot *snapshot = to->snapshot;
  const rw_snapshot_version *before = rw_snapshot_version_find(snapshot, snapshot->number);
  uint64_t size = rankwire_v1_SnapshotRequest_size(to->request);
  snapshot->transient = rankwire_v1_SnapshotRequest_transient(to->request);
  set_shard_count(to->job, snapshot, 0);
  rw_snapshot_set(to->job, snapshot, number, size, to->member, snapshot->unpublished);
  rw_snapshot_version *version =
      rw_snapshot_version_add(snapshot, number, rankwire_v1_SnapshotRequest_id(to->request), size);
  version->tree.expected_hosts = before == NULL ? 0 : before->tree.host_count;
  set_whole(to->job, add_replica(to, version));
  wake_waiters(to->job, snapshot);
}

static rw_status publish(const task *to, rw_error *error) {
  RW_TRY(rw_usage_check(to->job->config.usage, RW_QUOTA_STORE_BYTES, cost_of_version(to->snapshot),
                        error));
  add_version(to, to->snapshot->number + 1);
  rankwire_v1_SnapshotVersion_set_number(to->answer, to->snapshot->number);
  return RW_OK;
}

/* Parses each rank's request into `requests`, and finds a number that is new to every shard. */
static rw_status check_shards(rw_job *job, const rw_round *round, upb_Arena *arena,
                              const rankwire_v1_SnapshotRequest **requests, uint64_t *number,
                              rw_error *error) {
  upb_StringView name = rw_view(round->name);
  RW_TRY(rw_name_check("snapshot", name.data, name.size, error));
  const rw_snapshot *whole = rw_snapshot_find(job, name);
  size_t cost = cost_of_version(whole);
  *number = whole == NULL ? 1 : whole->number + 1;
  for (rw_rank rank = 0; rank < round->group->size; rank++) {
    rw_bytes bytes = rw_buffer_segment(round->by_rank[rank].value, 0);
    rw_shard_name expected = rw_name_shard(round->name, rank);
    requests[rank] = bytes.size > RW_KIB
                         ? NULL
                         : rankwire_v1_SnapshotRequest_parse(bytes.data, bytes.size, arena);
    if (requests[rank] == NULL || strncmp(round->name, "rankwire.", strlen("rankwire.")) == 0 ||
        !rw_view_equals(rankwire_v1_SnapshotRequest_name(requests[rank]), expected.text)) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "rank %d has sent no shard of its own", rank);
    }
    const rw_snapshot *shard = rw_snapshot_find(job, rw_view(expected.text));
    cost += cost_of_version(shard);
    *number = RW_MAX(*number, shard == NULL ? 1 : shard->number + 1);
  }
  return rw_usage_check(job->config.usage, RW_QUOTA_STORE_BYTES, cost, error);
}

rw_status rw_snapshots_publish_shards(rw_job *job, const rw_round *round, uint64_t *number,
                                      rw_error *error) {
  const rw_group *group = round->group;
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_SnapshotRequest **requests =
      (const rankwire_v1_SnapshotRequest **)upb_Arena_Malloc(
          arena, (size_t)group->size * sizeof(rankwire_v1_SnapshotRequest *));
  rw_status status = check_shards(job, round, arena, requests, number, error);
  uint64_t size = 0;
  for (rw_rank rank = 0; status == RW_OK && rank < group->size; rank++) {
    rw_snapshot *shard =
        rw_snapshot_find_or_add(job, rankwire_v1_SnapshotRequest_name(requests[rank]));
    const rw_member *former = shard->publisher;
    add_version(&(task){job, group->members[rank], requests[rank], .snapshot = shard}, *number);
    /* One that has another rank now gets no later version of this shard in place of its own. */
    if (former != NULL && former != shard->publisher &&
        !rw_worker_is_gone(former->row.info.state)) {
      withdraw_versions(job, shard, *number - 1);
    }
    size += shard->size;
  }
  upb_Arena_Free(arena);
  RW_TRY(status);
  rw_snapshot *snapshot = rw_snapshot_find_or_add(job, rw_view(round->name));
  snapshot->transient = false;
  set_shard_count(job, snapshot, group->size);
  rw_snapshot_set(job, snapshot, *number, size, group->members[0], snapshot->unpublished);
  /* No later replica of this name would take the place of those that one worker has published. */
  if (!LIST_EMPTY(&snapshot->versions)) {
    withdraw_versions(job, snapshot, *number - 1);
  }
  wake_waiters(job, snapshot);
  return RW_OK;
}

static rw_status unpublish(const task *to, rw_error *error) {
  if (to->snapshot->number == 0) {
    return rw_fail(error, RW_NOT_FOUND, "nobody has published it: check the name");
  }
  set_shard_count(to->job, to->snapshot, 0);
  withdraw_versions(to->job, to->snapshot, to->snapshot->number);
  return RW_OK;
}

/* No worker can supply version `number`. RW_ABORTED tells the fetcher to start again. */
static rw_status fail_gone(const rw_snapshot *snapshot, uint64_t number, rw_error *error) {
  const rw_worker_row *publisher = &snapshot->publisher->row;
  if (number < snapshot->number || !rw_worker_is_gone(publisher->info.state) ||
      (!rw_snapshot_is_published(snapshot) && !snapshot->transient)) {
    return rw_fail(error, RW_ABORTED, "version %" PRIu64 " is gone", number);
  }
  bool lost = publisher->info.state == RW_LOST;
  rw_error failure =
      rw_error_of(lost ? RW_WORKER_LOST : RW_UNAVAILABLE,
                  "no live worker holds version %" PRIu64 ", and its publisher \"%s\" %s%s", number,
                  publisher->info.name, lost ? "is lost: " : "has left the job", publisher->cause);
  if (!snapshot->transient) {
    rw_fail(&failure, failure.code,
            "%s; publish it again, or wait for the next with newer_than=%" PRIu64, failure.message,
            number);
  }
  if (publisher->info.rank != RW_NO_RANK) {
    rw_error_blame(&failure, publisher->info.rank);
  }
  return rw_fail_with(error, &failure);
}

static rw_status route(const task *to, rw_replica *replica, rw_replica *wanted, rw_error *error) {
  rw_snapshot_version *version = replica->version;
  rw_relay *sources[RW_MAX_RELAY_SOURCES];
  size_t count = rw_relay_route(&version->tree, &replica->relay,
                                wanted == NULL ? NULL : &wanted->relay, sources);
  for (size_t i = 0; i < count; i++) {
    rankwire_v1_SnapshotSource *source =
        rankwire_v1_SnapshotVersion_add_sources(to->answer, to->arena);
    rankwire_v1_SnapshotSource_set_worker(
        source, rw_view(rw_replica_of(sources[i])->member->row.info.name));
    rankwire_v1_SnapshotSource_set_same_host(source, sources[i]->host == replica->relay.host);
  }
  return count > 0 ? RW_OK : fail_gone(to->snapshot, version->number, error);
}

/* A worker fetches one version of a name at a time. */
static rw_replica *find_unfinished(const task *to) {
  rw_replica *replica = rw_replica_newest(to->job, to->snapshot, to->member);
  while (replica != NULL && replica->relay.whole) {
    replica = replica->older;
  }
  return replica;
}

static void drop_unfinished(const task *to) {
  rw_replica *replica = find_unfinished(to);
  if (replica != NULL) {
    drop(to->job, replica);
  }
}

/* The fetch may have begun when the snapshot had more shards than it has now. */
static rw_status abandon(const task *to, rw_error *error RW_UNUSED) {
  drop_unfinished(to);
  task part = *to;
  for (rw_rank rank = 0;; rank++) {
    part.snapshot = rw_snapshot_shard(to->job, to->snapshot, rank);
    if (part.snapshot != NULL && part.snapshot != to->snapshot) {
      drop_unfinished(&part);
      rw_snapshot_tidy(to->job, part.snapshot);
    } else if (rank >= to->snapshot->shards) {
      return RW_OK;
    }
  }
}

static rw_status begin_replica(const task *to, rw_error *error) {
  const rw_snapshot *snapshot = to->snapshot;
  rw_snapshot_version *version = rw_snapshot_version_find(snapshot, snapshot->number);
  if (version == NULL) {
    return fail_gone(snapshot, snapshot->number, error);
  }
  rankwire_v1_SnapshotVersion_set_number(to->answer, version->number);
  rankwire_v1_SnapshotVersion_set_id(to->answer, version->id);
  rankwire_v1_SnapshotVersion_set_size(to->answer, version->tree.size);
  if (rw_replica_find(to->job, version, to->member) != NULL) {
    return RW_OK;
  }
  RW_TRY(rw_usage_check(to->job->config.usage, RW_QUOTA_STORE_BYTES, RW_REPLICA_FOOTPRINT, error));
  return route(to, add_replica(to, version), NULL, error);
}

static rw_status fetch(const task *to, rw_error *error) {
  const rw_snapshot *snapshot = to->snapshot;
  RW_TRY(abandon(to, error));
  if (!has_newer(snapshot, rankwire_v1_SnapshotRequest_newer_than(to->request))) {
    return rw_fail(error, RW_ABORTED, "it has been unpublished");
  }
  if (snapshot->shards == 0) {
    return begin_replica(to, error);
  }
  rankwire_v1_SnapshotVersion_set_number(to->answer, snapshot->number);
  task part = *to;
  for (rw_rank rank = 0; rank < snapshot->shards; rank++) {
    part.snapshot = rw_snapshot_shard(to->job, snapshot, rank);
    if (!rw_snapshot_is_published(part.snapshot) || part.snapshot->number != snapshot->number) {
      return rw_fail(error, RW_DATA_LOSS, "the shard of rank %d has been replaced", rank);
    }
    part.answer = rankwire_v1_SnapshotVersion_add_shards(to->answer, to->arena);
    RW_TRY(begin_replica(&part, error));
  }
  return RW_OK;
}

static rw_status fail_not_fetching(rw_error *error) {
  return rw_fail(error, RW_FAILED_PRECONDITION, "this worker is not fetching it");
}

static rw_status reroute(const task *to, rw_error *error) {
  rw_replica *replica = find_unfinished(to);
  if (replica == NULL) {
    return fail_not_fetching(error);
  }
  char name[RW_MAX_NAME + 1];
  rw_view_to_string(name, sizeof name, rankwire_v1_SnapshotRequest_source(to->request));
  return route(to, replica,
               rw_replica_find(to->job, replica->version, rw_member_named(to->job, name)), error);
}

static rw_status finish(const task *to, rw_error *error) {
  rw_replica *replica = find_unfinished(to);
  if (replica == NULL) {
    return fail_not_fetching(error);
  }
  set_whole(to->job, replica);
  return RW_OK;
}

static rw_status (*const operations[])(const task *, rw_error *) = {
    [rankwire_v1_SnapshotRequest_PUBLISH] = publish,
    [rankwire_v1_SnapshotRequest_UNPUBLISH] = unpublish,
    [rankwire_v1_SnapshotRequest_AWAIT] = NULL,
    [rankwire_v1_SnapshotRequest_FETCH] = fetch,
    [rankwire_v1_SnapshotRequest_REROUTE] = reroute,
    [rankwire_v1_SnapshotRequest_FINISH] = finish,
    [rankwire_v1_SnapshotRequest_ABANDON] = abandon,
};

static rw_status answer_at_once(task *to, uint64_t id, int32_t operation, rw_error *error) {
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(id, &response);
  to->arena = draft.arena;
  to->answer = rankwire_v1_Response_mutable_snapshot(response, draft.arena);
  rw_status status = operations[operation](to, error);
  if (status == RW_OK) {
    rw_draft_send(to->job, to->member, draft);
  } else {
    upb_Arena_Free(draft.arena);
  }
  return status;
}

rw_status rw_snapshots_serve(rw_job *job, rw_member *member, uint64_t id,
                             const rankwire_v1_SnapshotRequest *request, rw_error *error) {
  int32_t operation = rankwire_v1_SnapshotRequest_operation(request);
  upb_StringView name = rankwire_v1_SnapshotRequest_name(request);
  if (operation < 0 || (size_t)operation >= RW_COUNT(operations)) {
    return rw_fail(error, RW_UNIMPLEMENTED,
                   "the coordinator does not know this operation: upgrade it");
  }
  RW_TRY(rw_name_check("snapshot", name.data, name.size, error));
  /* A request that waits is saved whole, so none of its fields may be large. */
  upb_StringView source = rankwire_v1_SnapshotRequest_source(request);
  if (source.size > 0) {
    RW_TRY(rw_name_check("worker", source.data, source.size, error));
  }
  task to = {job, member, request, .snapshot = rw_snapshot_find_or_add(job, name)};
  rw_status status = operation == rankwire_v1_SnapshotRequest_AWAIT
                         ? await(&to, id, error)
                         : answer_at_once(&to, id, operation, error);
  rw_snapshot_tidy(job, to.snapshot);
  return status;
}

void rw_snapshots_member_gone(rw_job *job, rw_member *member) {
  while (!LIST_EMPTY(&member->replicas)) {
    rw_replica *replica = LIST_FIRST(&member->replicas);
    rw_snapshot *snapshot = replica->version->snapshot;
    drop(job, replica);  // NOLINT(clang-analyzer-unix.Malloc): it leaves the list as it is freed
    if (snapshot->transient && snapshot->publisher == member) {
      withdraw_versions(job, snapshot, snapshot->number);
    }
    rw_snapshot_tidy(job, snapshot);
  }
}
