/* What the coordinator knows of snapshots: who is released, who waits, what it costs, and what a
 * takeover keeps. A version's id here is its place among all that a test publishes. */
#include <criterion/criterion.h>
#include <stdio.h>

#include "common/base/text.h"
#include "coordinator/core/persistence.h"
#include "coordinator/core/snapshot_entries.h"
#include "tests/coordinator/core/fixture.h"

typedef struct fields {
  int32_t operation;
  const char *name; /* "w" if it is NULL */
  uint64_t newer_than;
  const char *source;
  bool transient;
  bool main_thread;
} fields;

/* An operation, and then other fields. */
#define ASK(rank, ...) ask(rank, (fields){.operation = rankwire_v1_SnapshotRequest_##__VA_ARGS__})
#define MUST(rank, ...) \
  cr_assert_eq(ASK(rank, __VA_ARGS__), RW_OK, "%s", on->workers[rank].outcome.message)
#define EXPECT_TEXT(actual, expected) expect_text(__LINE__, actual, expected)
#define NO_ANSWER ((rw_status) - 1)

static const uint64_t value_size = 500 * RW_GIB;

static fixture *on;
static uint64_t last_id = 1;
static uint64_t published;

static void tear_down(void) {
  rw_usage *usage = rw_usage_ref(on->config.usage);
  fixture_destroy(on);
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    if (rw_usage_used(usage, quota) != 0) {
      abort();
    }
  }
  rw_usage_unref(usage);
}

TestSuite(snapshots, .fini = tear_down);

static void expect_text(int line, const char *actual, const char *expected) {
  cr_assert(strcmp(actual, expected) == 0, "line %d: expected \"%s\", and got \"%s\"", line,
            expected, actual);
}

static rankwire_v1_Request *request_in(rankwire_v1_FromWorker *message) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, ++last_id);
  return request;
}

static rw_status outcome_of(rw_rank rank, const rankwire_v1_FromWorker *message) {
  uint64_t answers = on->workers[rank].answers;
  fixture_send(on, rank, message);
  return on->workers[rank].answers == answers ? NO_ANSWER : on->workers[rank].outcome.code;
}

static rw_status ask(rw_rank rank, fields given) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_SnapshotRequest *body =
      rankwire_v1_Request_mutable_snapshot(request_in(message), on->arena);
  rankwire_v1_SnapshotRequest_set_operation(body, given.operation);
  rankwire_v1_SnapshotRequest_set_name(body, rw_view(given.name == NULL ? "w" : given.name));
  if (given.operation == rankwire_v1_SnapshotRequest_PUBLISH) {
    rankwire_v1_SnapshotRequest_set_id(body, ++published);
    rankwire_v1_SnapshotRequest_set_size(body, value_size);
  }
  rankwire_v1_SnapshotRequest_set_newer_than(body, given.newer_than);
  rankwire_v1_SnapshotRequest_set_source(body, rw_view(given.source == NULL ? "" : given.source));
  rankwire_v1_SnapshotRequest_set_transient(body, given.transient);
  rankwire_v1_SnapshotRequest_set_main_thread(body, given.main_thread);
  rankwire_v1_SnapshotRequest_set_no_timeout(body, true);
  return outcome_of(rank, message);
}

static rw_status withdraw_last(rw_rank rank) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request_set_withdraw(rankwire_v1_FromWorker_mutable_request(message, on->arena),
                                   last_id);
  return outcome_of(rank, message);
}

static void leave(rw_rank rank) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request_mutable_leave(request_in(message), on->arena);
  fixture_send(on, rank, message);
}

static void lose(rw_rank rank) {
  on->workers[rank].silent = true;
  rw_job_exited(on->job, rank, "was killed");
}

static void fetch_whole(rw_rank rank) {
  MUST(rank, FETCH);
  MUST(rank, FINISH);
}

static uint64_t number_given(rw_rank rank) {
  return rankwire_v1_SnapshotVersion_number(on->workers[rank].version);
}

/* "" if it was given none. */
static const char *source_given(rw_rank rank) {
  static char name[RW_MAX_NAME + 1];
  size_t count = 0;
  const rankwire_v1_SnapshotSource *const *sources =
      rankwire_v1_SnapshotVersion_sources(on->workers[rank].version, &count);
  rw_view_to_string(name, sizeof name,
                    count == 0 ? rw_view("") : rankwire_v1_SnapshotSource_worker(sources[0]));
  return name;
}

/* The Releases since the last call: "0:1 2 3:1 " if rank 0 got two, and rank 3 one. */
static const char *released(void) {
  static char all[512];
  char *end = all;
  *end = '\0';
  for (rw_rank rank = 0; rank < on->config.world_size; rank++) {
    char *ids = on->workers[rank].released;
    end += ids[0] == '\0' ? 0 : sprintf(end, "%d:%s", rank, ids);
    ids[0] = '\0';
  }
  return all;
}

static const rankwire_v1_JobStatus *status_now(void) {
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(on->arena);
  rw_job_describe(on->job, status, on->arena);
  return status;
}

static char *put_ranks(char *end, const int32_t *ranks, size_t count) {
  for (size_t i = 0; i < count; i++) {
    end += sprintf(end, "%d", ranks[i]);
  }
  return end;
}

/* For each name its version, holders and fetchers: "w=2:01/3 ". */
static const char *shown(void) {
  size_t count = 0;
  const rankwire_v1_SnapshotStatus *const *snapshots =
      rankwire_v1_JobStatus_snapshots(status_now(), &count);
  char *all = upb_Arena_Malloc(on->arena, (64 * count) + 1);
  char *end = all;
  for (size_t i = 0; i < count; i++) {
    size_t workers = 0;
    end += sprintf(end, "%.*s=%d:", RW_VIEW(rankwire_v1_SnapshotStatus_name(snapshots[i])),
                   (int)rankwire_v1_SnapshotStatus_version(snapshots[i]));
    const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(snapshots[i], &workers);
    end = stpcpy(put_ranks(end, ranks, workers), "/");
    ranks = rankwire_v1_SnapshotStatus_fetchers(snapshots[i], &workers);
    end = stpcpy(put_ranks(end, ranks, workers), " ");
  }
  *end = '\0';
  return all;
}

static uint64_t used(rw_quota quota) { return rw_usage_used(on->config.usage, quota); }

static void expect_charged(uint64_t names, uint64_t replicas) {
  cr_assert_eq(used(RW_QUOTA_STORE_BYTES),
               (names * RW_SNAPSHOT_FOOTPRINT) + (replicas * RW_REPLICA_FOOTPRINT),
               "not %d names and %d replicas", (int)names, (int)replicas);
}

static void expect_message(rw_rank rank, const char *piece) {
  const char *message = on->workers[rank].outcome.message;
  cr_assert_not_null(strstr(message, piece), "no \"%s\" in \"%s\"", piece, message);
}

static const char *numbered(int number) {
  static char name[16];
  snprintf(name, sizeof name, "n%d", number);
  return name;
}

Test(snapshots, a_holder_keeps_a_version_until_it_has_a_newer_one_whole) {
  on = fixture_create(3);
  MUST(0, PUBLISH);
  fetch_whole(1);
  MUST(1, FETCH);
  EXPECT_TEXT(source_given(1), "");
  EXPECT_TEXT(shown(), "w=1:01/ ");
  MUST(0, PUBLISH);
  EXPECT_TEXT(released(), "0:1 ");
  MUST(1, FETCH);
  cr_assert(number_given(1) == 2 && rankwire_v1_SnapshotVersion_id(on->workers[1].version) == 2 &&
            rankwire_v1_SnapshotVersion_size(on->workers[1].version) == value_size);
  EXPECT_TEXT(source_given(1), "worker0");
  EXPECT_TEXT(shown(), "w=2:0/1 ");
  MUST(1, ABANDON);
  EXPECT_TEXT(released(), "");
  fetch_whole(1);
  EXPECT_TEXT(released(), "1:1 ");
  MUST(2, PUBLISH);
  cr_assert_eq(number_given(2), 3);
  EXPECT_TEXT(released(), "");
  expect_charged(1, 3);
}

Test(snapshots, an_old_version_stays_until_its_last_fetch_ends_in_whatever_way) {
  on = fixture_create(5);
  for (rw_rank rank = 1; rank < 5; rank++) {
    MUST(0, PUBLISH);
    released();
    MUST(rank, FETCH);
    MUST(0, PUBLISH);
    MUST(0, PUBLISH);
    char expected[32];
    snprintf(expected, sizeof expected, "0:%d ", (int)published - 1);
    EXPECT_TEXT(released(), expected);
    if (rank == 1) {
      MUST(rank, FINISH);
    } else if (rank == 2) {
      MUST(rank, ABANDON);
    } else {
      (rank == 3 ? lose : leave)(rank);
    }
    snprintf(expected, sizeof expected, "0:%d ", (int)published - 2);
    EXPECT_TEXT(released(), expected);
  }
  expect_charged(1, 2);
}

Test(snapshots, one_slow_fetcher_keeps_an_old_version_in_two_holders_only) {
  on = fixture_create(5);
  MUST(0, PUBLISH);
  for (rw_rank rank = 1; rank < 4; rank++) {
    fetch_whole(rank);
  }
  MUST(4, FETCH);
  MUST(4, REROUTE, .source = "worker0");
  EXPECT_TEXT(source_given(4), "worker0");
  MUST(0, PUBLISH);
  for (rw_rank rank = 1; rank < 4; rank++) {
    fetch_whole(rank);
  }
  EXPECT_TEXT(released(), "1:1 2:1 ");
  lose(0);
  MUST(4, REROUTE);
  EXPECT_TEXT(source_given(4), "worker3");
  lose(3);
  cr_assert_eq(ASK(4, REROUTE), RW_ABORTED);
  MUST(4, FETCH);
  cr_assert_eq(number_given(4), 2);
}

Test(snapshots, unpublishing_releases_all_once_the_fetches_end_and_the_numbers_go_on) {
  on = fixture_create(3);
  cr_assert_eq(ASK(0, UNPUBLISH), RW_NOT_FOUND);
  MUST(0, PUBLISH);
  fetch_whole(1);
  MUST(2, FETCH);
  MUST(1, UNPUBLISH);
  EXPECT_TEXT(released(), "");
  EXPECT_TEXT(shown(), "");
  cr_assert_eq(ASK(1, FETCH), RW_ABORTED);
  MUST(2, FINISH);
  EXPECT_TEXT(released(), "0:1 1:1 2:1 ");
  expect_charged(1, 0);
  MUST(0, UNPUBLISH);
  cr_assert_eq(ASK(1, AWAIT), NO_ANSWER);
  MUST(2, PUBLISH);
  cr_assert_eq(number_given(2), 2);
  cr_assert_eq(used(RW_QUOTA_WAITING_REQUESTS), 0);
}

Test(snapshots, a_version_that_nobody_holds_fails_with_what_became_of_its_publisher) {
  on = fixture_create(4);
  MUST(0, PUBLISH);
  MUST(3, PUBLISH, .name = "other");
  fetch_whole(1);
  lose(0);
  MUST(2, FETCH);
  EXPECT_TEXT(source_given(2), "worker1");
  leave(1);
  cr_assert_eq(ASK(2, REROUTE), RW_WORKER_LOST);
  cr_assert_eq(ASK(2, FETCH), RW_WORKER_LOST);
  expect_message(2, "no live worker holds version 1, and its publisher \"worker0\" is lost: ");
  expect_message(2, "newer_than=1");
  cr_assert(on->workers[2].outcome.rank_count == 1 && on->workers[2].outcome.ranks[0] == 0);
  leave(3);
  cr_assert_eq(ASK(2, FETCH, .name = "other"), RW_UNAVAILABLE);
  expect_message(2, "\"worker3\" has left the job");
  EXPECT_TEXT(shown(), "w=1:/ other=1:/ ");
  expect_charged(2, 0);
}

Test(snapshots, a_wait_ends_with_a_newer_version_a_withdrawal_or_its_worker) {
  on = fixture_create(3);
  cr_assert_eq(ASK(1, AWAIT, .newer_than = 1), NO_ANSWER);
  uint64_t answers = on->workers[1].answers;
  cr_assert_eq(ASK(2, AWAIT), NO_ANSWER);
  cr_assert_eq(withdraw_last(2), RW_DEADLINE_EXCEEDED);
  expect_message(2, "nobody published \"w\"");
  MUST(0, PUBLISH);
  cr_assert_eq(on->workers[1].answers, answers);
  MUST(2, AWAIT);
  MUST(0, PUBLISH);
  cr_assert(on->workers[1].answers == answers + 1 && on->workers[1].outcome.code == RW_OK);
  cr_assert_eq(ASK(2, AWAIT, .newer_than = UINT64_MAX), NO_ANSWER);
  cr_assert_eq(withdraw_last(2), RW_DEADLINE_EXCEEDED);
  expect_message(2, "nobody published a newer version of \"w\"");
  cr_assert_eq(ASK(2, AWAIT, .name = "never"), NO_ANSWER);
  cr_assert_eq(used(RW_QUOTA_WAITING_REQUESTS), 1);
  lose(2);
  cr_assert_eq(used(RW_QUOTA_WAITING_REQUESTS), 0);
  cr_assert_null(rw_snapshot_find(on->job, rw_view("never")));
}

Test(snapshots, a_wait_fails_once_nobody_is_left_to_publish) {
  on = fixture_create(3);
  cr_assert_eq(ASK(1, AWAIT, .main_thread = true), NO_ANSWER);
  lose(0);
  fixture_run(on, 10 * RW_SECOND, 0);
  cr_assert_eq(on->workers[1].failure, RW_OK, "rank 2 may still publish");
  cr_assert_eq(ASK(2, AWAIT, .main_thread = true), NO_ANSWER);
  fixture_run(on, 3 * RW_SECOND, 0);
  for (rw_rank rank = 1; rank < 3; rank++) {
    cr_assert_eq(on->workers[rank].failure, RW_WORKER_LOST);
    expect_message(rank, "nobody is left to publish \"w\"");
  }
}

Test(snapshots, a_transient_one_is_not_shown_and_ends_with_its_publisher_leaving_nothing) {
  on = fixture_create(3);
  MUST(0, PUBLISH, .transient = true);
  MUST(0, PUBLISH, .name = "other", .transient = true);
  fetch_whole(1);
  EXPECT_TEXT(shown(), "");
  MUST(0, UNPUBLISH, .name = "other");
  EXPECT_TEXT(released(), "0:2 ");
  MUST(2, FETCH);
  fixture_take_over(on);
  lose(0);
  EXPECT_TEXT(released(), "");
  MUST(2, FINISH);
  EXPECT_TEXT(released(), "1:1 2:1 ");
  expect_charged(0, 0);
}

Test(snapshots, requests_out_of_turn_or_with_bad_fields_are_refused_and_leave_nothing) {
  static char long_text[100000];
  memset(long_text, 'x', sizeof long_text - 1);
  on = fixture_create(1);
  cr_assert_eq(ASK(0, FINISH), RW_FAILED_PRECONDITION);
  cr_assert_eq(ASK(0, REROUTE), RW_FAILED_PRECONDITION);
  cr_assert_eq(ASK(0, FETCH), RW_ABORTED);
  MUST(0, ABANDON);
  cr_assert_eq(ask(0, (fields){.operation = 7}), RW_UNIMPLEMENTED);
  cr_assert_eq(ask(0, (fields){.operation = -1}), RW_UNIMPLEMENTED);
  const char *names[] = {"", "two\nlines", long_text};
  for (size_t i = 0; i < RW_COUNT(names); i++) {
    cr_assert_eq(ASK(0, PUBLISH, .name = names[i]), RW_INVALID_ARGUMENT);
  }
  cr_assert_eq(ASK(0, AWAIT, .source = long_text), RW_INVALID_ARGUMENT);
  cr_assert_lt(fixture_save(on, true), sizeof long_text / 10);
  cr_assert_null(rw_snapshot_find(on->job, rw_view("w")));
  expect_charged(0, 0);
}

Test(snapshots, the_quotas_count_names_replicas_and_waits_and_never_the_value) {
  on = fixture_create(3);
  rw_usage *usage = on->config.usage;
  int64_t ballast = (int64_t)rw_usage_limit(usage, RW_QUOTA_STORE_BYTES) - RW_SNAPSHOT_FOOTPRINT -
                    (2 * (int64_t)RW_REPLICA_FOOTPRINT);
  rw_usage_add(usage, RW_QUOTA_STORE_BYTES, ballast);
  MUST(0, PUBLISH);
  cr_assert_eq(ASK(0, PUBLISH, .name = "other"), RW_RESOURCE_EXHAUSTED);
  expect_message(0, "store_bytes");
  for (int i = 0; i < 3; i++) {
    MUST(0, PUBLISH);
  }
  fetch_whole(1);
  cr_assert_eq(ASK(2, FETCH), RW_RESOURCE_EXHAUSTED);
  cr_assert_eq(ASK(0, PUBLISH), RW_RESOURCE_EXHAUSTED);
  MUST(1, FETCH);
  EXPECT_TEXT(shown(), "w=4:01/ ");
  leave(1);
  fetch_whole(2);
  rw_usage_add(usage, RW_QUOTA_STORE_BYTES, -ballast);
  expect_charged(1, 2);

  ballast = (int64_t)rw_usage_limit(usage, RW_QUOTA_WAITING_REQUESTS) - 1;
  rw_usage_add(usage, RW_QUOTA_WAITING_REQUESTS, ballast);
  cr_assert_eq(ASK(2, AWAIT, .name = "a"), NO_ANSWER);
  cr_assert_eq(ASK(2, AWAIT, .name = "b"), RW_RESOURCE_EXHAUSTED);
  expect_message(2, "waiting_requests");
  MUST(2, AWAIT);
  rw_usage_add(usage, RW_QUOTA_WAITING_REQUESTS, -ballast);
}

Test(snapshots, a_status_lists_a_bounded_number_of_names_and_counts_the_others) {
  on = fixture_create(1);
  for (int i = 0; i < RW_MAX_LISTED_SNAPSHOTS + 3; i++) {
    MUST(0, PUBLISH, .name = numbered(i));
  }
  size_t count = 0;
  const rankwire_v1_JobStatus *status = status_now();
  rankwire_v1_JobStatus_snapshots(status, &count);
  cr_assert(count == RW_MAX_LISTED_SNAPSHOTS && rankwire_v1_JobStatus_more_snapshots(status) == 3);
}

static uint64_t publish_and_unpublish(int name) {
  MUST(0, PUBLISH, .name = numbered(name));
  uint64_t number = number_given(0);
  MUST(0, UNPUBLISH, .name = numbered(name));
  return number;
}

/* Name 0 is used last, and name 1 is awaited, so name 2 is the one to be forgotten. */
static void fill_the_unpublished_names(bool whole) {
  on = fixture_create(2);
  for (int i = 0; i < 1024; i++) {
    publish_and_unpublish(i);
  }
  cr_assert_eq(publish_and_unpublish(0), 2);
  cr_assert_eq(ASK(1, AWAIT, .name = numbered(1)), NO_ANSWER);
  publish_and_unpublish(1024);
  fixture_save(on, whole);
  fixture_take_over(on);
  expect_charged(1025, 0);
  publish_and_unpublish(1025);
  expect_charged(1025, 0);
  fixture_take_over(on);
  const uint64_t names[][2] = {{3, 2}, {0, 3}, {2, 1}, {1, 2}};
  for (size_t i = 0; i < RW_COUNT(names); i++) {
    MUST(0, PUBLISH, .name = numbered((int)names[i][0]));
    cr_assert_eq(number_given(0), names[i][1], "name %d", (int)names[i][0]);
  }
}

Test(snapshots, the_last_1024_unpublished_names_keep_their_number_through_a_whole_save) {
  fill_the_unpublished_names(true);
}

Test(snapshots, the_last_1024_unpublished_names_keep_their_number_through_saved_changes) {
  fill_the_unpublished_names(false);
}

static uint32_t draw(uint64_t *state, uint32_t limit) {
  *state = (*state * 6364136223846793005U) + 1442695040888963407U;
  return (uint32_t)(*state >> 33U) % limit;
}

static void take_over_and_compare(bool whole) {
  const char *before = shown();
  uint64_t stored = used(RW_QUOTA_STORE_BYTES);
  uint64_t waiting = used(RW_QUOTA_WAITING_REQUESTS);
  fixture_save(on, whole);
  fixture_take_over(on);
  EXPECT_TEXT(shown(), before);
  cr_assert(stored == used(RW_QUOTA_STORE_BYTES) && waiting == used(RW_QUOTA_WAITING_REQUESTS));
}

/* Who reads from whom is not saved, and a loss releases names in no set order. */
static uint64_t digest_step(uint64_t digest) {
  for (rw_rank rank = 0; rank < on->config.world_size; rank++) {
    const fake_worker *each = &on->workers[rank];
    digest = rw_text_digest(digest + each->answers, each->outcome.message);
    digest += each->version == NULL ? 0 : rw_text_digest(number_given(rank), source_given(rank));
  }
  for (const char *at = released(); *at != '\0'; at++) {
    digest += (uint64_t)*at;
  }
  return rw_text_digest(digest + used(RW_QUOTA_STORE_BYTES), shown());
}

/* Returns a digest of what the workers were told, and of the job after each step. */
static uint64_t play(uint64_t random, bool whole) {
  static const int32_t operations[] = {0, 0, 1, 2, 3, 3, 3, 4, 5, 5, 6};
  on = fixture_create(5);
  last_id = 1;
  published = 0;
  uint64_t digest = 0;
  for (int step = 0; step < 300; step++) {
    rw_rank rank = (rw_rank)draw(&random, 5);
    uint32_t name = draw(&random, 3);
    uint32_t action = draw(&random, 200);
    if (action < 8) {
      take_over_and_compare(whole);
    } else if (action == 8) {
      lose(rank);
    } else {
      ask(rank, (fields){operations[action % RW_COUNT(operations)], numbered((int)name),
                         .transient = name == 2});
    }
    digest = digest_step(digest);
  }
  return digest;
}

Test(snapshots, a_whole_save_and_saved_changes_give_the_same_job) {
  for (uint64_t seed = 1; seed <= 40; seed++) {
    uint64_t digest = play(seed, true);
    tear_down();
    cr_assert_eq(play(seed, false), digest, "seed %d", (int)seed);
    tear_down();
  }
  on = fixture_create(1);
}

Test(snapshots, what_an_empty_job_has_freed_does_not_come_back_with_a_takeover) {
  on = fixture_create(1);
  MUST(0, PUBLISH);
  fixture_save(on, false);
  lose(0);
  rw_job_clear_store(on->job);
  fixture_take_over(on);
  EXPECT_TEXT(shown(), "");
  expect_charged(0, 0);
}

/* Gives the log's last save, for replace_last_save. */
static rankwire_storage_Job *last_save(void) {
  upb_StringView bytes = on->log[on->saves - 1];
  return rankwire_storage_Job_parse(bytes.data, bytes.size, on->arena);
}

static void replace_last_save(const rankwire_storage_Job *saved) {
  upb_StringView *bytes = &on->log[on->saves - 1];
  bytes->data = rankwire_storage_Job_serialize(saved, on->arena, &bytes->size);
}

Test(snapshots, a_loss_that_a_leader_without_snapshots_has_saved_removes_the_holder) {
  on = fixture_create(2);
  MUST(0, PUBLISH);
  fetch_whole(1);
  fixture_save(on, false);
  lose(0);
  fixture_save(on, false);
  rankwire_storage_Job *saved = last_save();
  rankwire_storage_Job_clear_snapshot_changes(saved);
  replace_last_save(saved);
  for (int i = 0; i < 2; i++) {
    fixture_take_over(on);
    EXPECT_TEXT(shown(), "w=1:1/ ");
  }
}

/* The changes are those of a PUBLISH of version 3. Returns false if there is no such kind. */
static bool damage(rankwire_storage_SnapshotChange *const *changes, int kind) {
  rankwire_storage_Snapshot *snapshot =
      rankwire_storage_SnapshotChange_mutable_snapshot(changes[0], on->arena);
  rankwire_storage_Replica *replica =
      rankwire_storage_SnapshotChange_mutable_replica(changes[1], on->arena);
  const uint64_t numbers[] = {0, 1, UINT64_MAX};
  switch (kind) {
    case 0:
    case 1:
    case 2:
      rankwire_storage_Snapshot_set_number(snapshot, numbers[kind]);
      break;
    case 3:
      rankwire_storage_Snapshot_set_publisher(snapshot, 99);
      break;
    case 4:
      rankwire_storage_Snapshot_set_unpublished(snapshot, 4);
      break;
    case 5:
      rankwire_storage_SnapshotChange_set_name(changes[0], rw_view(""));
      break;
    case 6:
      rankwire_storage_SnapshotChange_set_removed(changes[0], true);
      break;
    case 7:
      rankwire_storage_SnapshotChange_clear_snapshot(changes[0]);
      break;
    case 8:
      rankwire_storage_Replica_set_member(replica, 99);
      break;
    case 9:
      rankwire_storage_Replica_set_number(replica, 4);
      break;
    case 10:
      rankwire_storage_SnapshotChange_set_name(changes[1], rw_view("unknown"));
      break;
    case 11:
      rankwire_storage_SnapshotChange_set_removed(changes[1], true);
      break;
    default:
      return false;
  }
  return true;
}

Test(snapshots, a_damaged_record_is_refused) {
  on = fixture_create(1);
  for (int i = 0; i < 3; i++) {
    MUST(0, PUBLISH);
    fixture_save(on, false);
  }
  upb_StringView sound = on->log[on->saves - 1];
  rw_error error;
  for (int kind = 0;; kind++) {
    on->log[on->saves - 1] = sound;
    rankwire_storage_Job *saved = last_save();
    size_t count = 0;
    if (!damage(rankwire_storage_Job_mutable_snapshot_changes(saved, &count), kind)) {
      break;
    }
    replace_last_save(saved);
    cr_assert_eq(fixture_restore(on, &error), RW_DATA_LOSS, "kind %d", kind);
    EXPECT_TEXT(error.message, "a snapshot is damaged");
  }
  cr_assert_eq(fixture_restore(on, &error), RW_OK);
  EXPECT_TEXT(shown(), "w=3:0/ ");
}
