/* Named groups: their workers' names, the shutdown, shards, limits and deadlocks. A worker is its
 * place in the fixture, and a shard's id is its place among all that a test publishes. */
#include <criterion/criterion.h>
#include <stdio.h>

#include "common/membership/proto_conversions.h"
#include "coordinator/core/persistence.h"
#include "coordinator/core/snapshot_entries.h"
#include "tests/coordinator/core/fixture.h"

/* The fixture's heartbeat timeout is 2 s, and so is the grace period. */
#define PAST_GRACE (3 * RW_SECOND)
#define AGES (30 * RW_SECOND)
#define WAITS ((rw_status) - 1)
/* Each argument is a worker's group, or NULL. */
#define START(elastic, ...) \
  start(elastic, (const char *[]){__VA_ARGS__}, RW_COUNT(((const char *[]){__VA_ARGS__})))
#define EXPECT(worker, code) expect(__LINE__, worker, code, "")
#define EXPECT_SAYS(worker, code, words) expect(__LINE__, worker, code, words)
#define SNAPSHOT(worker, operation) snapshot(worker, rankwire_v1_SnapshotRequest_##operation, "w")

enum { PROCESSES = 300 };
typedef enum scope { WHOLE, OWN } scope;

static fixture *on;
static uint64_t last_id = 1;
static uint64_t published;
static uint64_t answers_before[PROCESSES];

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

TestSuite(groups, .fini = tear_down);

static void start(bool elastic, const char *const *groups, size_t count) {
  on = fixture_create_empty((int32_t)count, PROCESSES, elastic);
  for (rw_rank rank = 0; rank < (rw_rank)count; rank++) {
    fixture_start(on, (fake_worker){.group = groups[rank], .rank = rank});
  }
  cr_assert_eq(rw_job_generation(on->job), 1);
}

static int32_t add(const char *group) {
  return fixture_start(
      on, (fake_worker){
              .group = group, .rank = RW_NO_RANK, .join_running = true, .may_be_refused = true});
}

static int32_t replace(rw_rank rank) {
  return fixture_start(on, (fake_worker){.group = on->workers[rank].group, .rank = rank});
}

static void lose(int32_t worker) {
  fixture_tick(on); /* so that its port has answered */
  rw_job_disconnected(on->job, &on->workers[worker].stream);
  rw_job_probed(on->job, (uint64_t)worker + 1, RW_PROBE_REFUSED);
}

static const char *name_of(int32_t worker) { return on->workers[worker].row.info.name; }

static uint64_t used(rw_quota quota) { return rw_usage_used(on->config.usage, quota); }

/* Of its last request. */
static void expect(int line, int32_t worker, rw_status code, const char *words) {
  const rw_error *outcome = &on->workers[worker].outcome;
  bool waits = on->workers[worker].answers == answers_before[worker];
  cr_assert((waits ? WAITS : outcome->code) == code && strstr(outcome->message, words) != NULL,
            "line %d: %s %s", line, waits ? "it waits, after" : "it got", outcome->message);
}

static rankwire_v1_Request *request_in(rankwire_v1_FromWorker *message) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, ++last_id);
  return request;
}

static void send_request(int32_t worker, const rankwire_v1_FromWorker *message) {
  answers_before[worker] = on->workers[worker].answers;
  fixture_send(on, worker, message);
}

static uint64_t generation_of(int32_t worker, scope in) {
  return in == OWN ? on->workers[worker].group_generation : rw_job_generation(on->job);
}

static void arrive(int32_t worker, scope in, int32_t round, const char *name,
                   upb_StringView value) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Arrival *body = rankwire_v1_Request_mutable_arrival(request_in(message), on->arena);
  rankwire_v1_Arrival_set_round(body, round);
  rankwire_v1_Arrival_set_name(body, rw_view(name));
  rankwire_v1_Arrival_set_value(body, value);
  rankwire_v1_Arrival_set_own_group(body, in == OWN);
  rankwire_v1_Arrival_set_generation(body, generation_of(worker, in));
  rankwire_v1_Arrival_set_main_thread(body, true);
  send_request(worker, message);
}

static void barrier(int32_t worker, scope in) {
  arrive(worker, in, rankwire_v1_Arrival_BARRIER, "", rw_view(""));
}

static void shut_down(int32_t worker) {
  arrive(worker, WHOLE, rankwire_v1_Arrival_SETTLE, "", rw_view(""));
}

static void regroup(int32_t worker, scope in, int32_t min_workers) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Regroup *body = rankwire_v1_Request_mutable_regroup(request_in(message), on->arena);
  rankwire_v1_Regroup_set_own_group(body, in == OWN);
  rankwire_v1_Regroup_set_generation(body, generation_of(worker, in));
  rankwire_v1_Regroup_set_min_workers(body, min_workers);
  rankwire_v1_Regroup_set_main_thread(body, true);
  send_request(worker, message);
}

static void withdraw(int32_t worker, uint64_t id) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request_set_withdraw(request_in(message), id);
  fixture_send(on, worker, message);
}

static void leave(int32_t worker) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request_mutable_leave(request_in(message), on->arena);
  send_request(worker, message);
}

static void fill_snapshot(rankwire_v1_SnapshotRequest *body, int32_t operation, const char *name) {
  rankwire_v1_SnapshotRequest_set_operation(body, operation);
  rankwire_v1_SnapshotRequest_set_name(body, rw_view(name));
  rankwire_v1_SnapshotRequest_set_id(
      body, operation == rankwire_v1_SnapshotRequest_PUBLISH ? ++published : 0);
  rankwire_v1_SnapshotRequest_set_size(body, 100);
  rankwire_v1_SnapshotRequest_set_main_thread(body, true);
  rankwire_v1_SnapshotRequest_set_timeout(body, 500);
}

static void snapshot(int32_t worker, int32_t operation, const char *name) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  fill_snapshot(rankwire_v1_Request_mutable_snapshot(request_in(message), on->arena), operation,
                name);
  send_request(worker, message);
}

static void publish_shard(int32_t worker, rw_rank rank) {
  rw_shard_name name = rw_name_shard("w", rank);
  rankwire_v1_SnapshotRequest *shard = rankwire_v1_SnapshotRequest_new(on->arena);
  fill_snapshot(shard, rankwire_v1_SnapshotRequest_PUBLISH, name.text);
  upb_StringView value;
  value.data = rankwire_v1_SnapshotRequest_serialize(shard, on->arena, &value.size);
  arrive(worker, OWN, rankwire_v1_Arrival_PUBLISH, "w", value);
}

static void publish_both_shards(void) {
  publish_shard(0, 0);
  publish_shard(1, 1);
  EXPECT(0, RW_OK);
}

static void finish_shards(int32_t worker) {
  for (rw_rank rank = 0; rank < 2; rank++) {
    rw_shard_name name = rw_name_shard("w", rank);
    snapshot(worker, rankwire_v1_SnapshotRequest_FINISH, name.text);
    EXPECT(worker, RW_OK);
  }
}

/* Begins a fetch. "v2: 3 from a0, 4 from a1" gives each shard's id and source. */
static const char *fetch(int32_t worker) {
  static char text[256];
  SNAPSHOT(worker, FETCH);
  EXPECT(worker, RW_OK);
  const rankwire_v1_SnapshotVersion *version = on->workers[worker].version;
  int size = snprintf(text, sizeof text, "v%d", (int)rankwire_v1_SnapshotVersion_number(version));
  size_t count = 0;
  const rankwire_v1_SnapshotVersion *const *shards =
      rankwire_v1_SnapshotVersion_shards(version, &count);
  for (size_t i = 0; i < count; i++) {
    upb_StringView source =
        rankwire_v1_SnapshotSource_worker(rankwire_v1_SnapshotVersion_sources(shards[i], NULL)[0]);
    size += snprintf(text + size, sizeof text - (size_t)size, "%s %d from %.*s", i == 0 ? ":" : ",",
                     (int)rankwire_v1_SnapshotVersion_id(shards[i]), RW_VIEW(source));
  }
  return text;
}

/* Names. */

Test(groups, workers_are_named_after_their_ranks_in_their_groups_and_stay_so_after_a_takeover) {
  on = fixture_create_empty(4, PROCESSES, false);
  fixture_start(on, (fake_worker){.group = "worker", .rank = 3});
  fixture_start(on, (fake_worker){.group = "trainer", .rank = 1});
  fixture_start(on, (fake_worker){.group = "worker", .rank = 2});
  fixture_take_over(on);
  fixture_start(on, (fake_worker){.group = "trainer", .rank = 0});
  const char *const names[] = {"worker1", "trainer1", "worker0", "trainer0"};
  for (int32_t worker = 0; worker < 4; worker++) {
    cr_assert_str_eq(name_of(worker), names[worker]);
  }
  fixture_take_over(on);
  cr_assert_str_eq(name_of(add("worker")), "worker2");
  cr_assert_str_eq(name_of(add("trainer")), "trainer2");
}

Test(groups, a_name_of_ones_own_is_kept_and_the_worker_that_would_have_had_it_gets_a_free_one) {
  on = fixture_create_empty(3, PROCESSES, false);
  fixture_start(on, (fake_worker){.group = "a", .rank = 0});
  fixture_start(on, (fake_worker){.group = "a", .rank = 1});
  fixture_start(on, (fake_worker){.group = "b", .name = "a0", .rank = 2});
  cr_assert_str_eq(name_of(0), "a2");
  cr_assert_str_eq(name_of(1), "a1");
  cr_assert_str_eq(name_of(2), "a0");
}

Test(groups, a_replacement_has_the_name_and_the_ranks_and_a_newcomer_the_first_free_number) {
  START(true, "a", "b", "b", "b");
  lose(2);
  leave(3);
  cr_assert_str_eq(name_of(add("b")), "b2", "b1 is kept for the launcher");
  cr_assert_str_eq(name_of(add("b")), "b3");
  int32_t next = replace(2);
  EXPECT(next, RW_OK);
  const rw_worker_row *row = &on->workers[next].row;
  cr_assert(strcmp(row->info.name, "b1") == 0 && row->inherited && row->info.rank == 2 &&
            row->group_rank == 1);
  const int32_t live[] = {4, 5, next, 0, 1};
  for (size_t i = 0; i < RW_COUNT(live); i++) {
    regroup(live[i], WHOLE, 0);
  }
  EXPECT(next, RW_OK);
  cr_assert(!row->inherited && row->group_rank == 1, "its place in its group is as it was");
}

Test(groups, a_job_forms_after_the_only_worker_of_a_group_has_given_way_to_one_of_another) {
  on = fixture_create_empty(2, PROCESSES, true);
  lose(fixture_start(on, (fake_worker){.group = "a", .rank = 0}));
  fixture_start(on, (fake_worker){.group = "b", .rank = 0});
  fixture_start(on, (fake_worker){.group = "b", .rank = 1});
  cr_assert_str_eq(name_of(2), "b1");
  fixture_take_over(on);
  int32_t guest = add("a");
  regroup(guest, OWN, 0);
  cr_assert_eq(on->workers[guest].group_generation, 1);
}

/* Regroups. */

Test(groups, a_guest_that_wanted_more_workers_holds_the_others_up_only_while_it_waits) {
  START(false, "a", "a");
  int32_t guest = add("notebook");
  regroup(guest, WHOLE, 9);
  uint64_t id = last_id;
  regroup(0, WHOLE, 0);
  regroup(1, WHOLE, 0);
  withdraw(guest, id);
  EXPECT(0, RW_OK);
}

Test(groups, newcomers_that_have_outlived_every_member_can_regroup_the_job) {
  START(false, "a", NULL);
  int32_t first = add("a");
  int32_t second = add("a");
  lose(0);
  lose(1);
  regroup(first, WHOLE, 0);
  EXPECT(first, WAITS);
  regroup(second, WHOLE, 0);
  EXPECT(first, RW_OK);
  cr_assert_eq(on->workers[second].row.info.rank, 1);
}

/* The shutdown. */

Test(groups, a_loss_fails_the_shutdown_only_outside_the_named_groups) {
  START(false, "a", "b", "b", NULL);
  shut_down(0);
  lose(1);
  EXPECT(0, WAITS);
  lose(3);
  EXPECT(0, RW_WORKER_LOST);
}

Test(groups, the_shutdown_waits_for_newcomers_and_ends_with_the_loss_of_the_last_worker) {
  START(false, "a", "b", "b");
  int32_t newcomer = add("b");
  shut_down(0);
  uint64_t id = last_id;
  shut_down(1);
  withdraw(0, id);
  EXPECT_SAYS(0, RW_DEADLINE_EXCEEDED, "missing rank 2, and \"b2\"");
  shut_down(0);
  shut_down(newcomer);
  fixture_take_over(on);
  EXPECT(0, WAITS);
  lose(2);
  EXPECT(0, RW_OK);
  EXPECT(newcomer, RW_OK);
  cr_assert(rw_job_has_completed(on->job));
}

Test(groups, a_job_that_has_lost_a_whole_group_shuts_down_and_has_not_completed) {
  START(false, "a", "b");
  lose(1);
  shut_down(0);
  EXPECT(0, RW_OK);
  cr_assert(rw_job_has_ended(on->job) && !rw_job_has_completed(on->job));
}

Test(groups, the_shutdown_waits_for_a_replacement_until_the_launcher_gives_up) {
  START(true, "a", "b", "b");
  lose(1);
  lose(2);
  shut_down(0);
  int32_t next = replace(1);
  shut_down(next);
  fixture_run(on, AGES, 0);
  EXPECT(0, WAITS);
  rw_job_abandon(on->job, 2);
  EXPECT(0, RW_OK);
  EXPECT(next, RW_OK);
}

Test(groups, the_launcher_neither_ends_nor_replaces_a_newcomer_that_has_a_former_workers_name) {
  START(true, "a", "b");
  leave(1);
  int32_t newcomer = add("b");
  cr_assert_str_eq(name_of(newcomer), "b0");
  rw_job_exited(on->job, 1, "exited with status 1");
  cr_assert(rw_job_has_left(on->job, 1) && !on->workers[newcomer].stream.hung_up);
  shut_down(0);
  lose(newcomer);
  EXPECT(0, RW_OK);
}

Test(groups, guests_disturb_nothing_and_are_sent_away_at_the_end) {
  START(true, "a", "a");
  lose(fixture_start(
      on,
      (fake_worker){
          .group = "notebook", .rank = RW_NO_RANK, .join_running = true, .heartbeat_timeout = 60}));
  int32_t guests[] = {add("notebook"), add("notebook"), add("notebook")};
  cr_assert_eq(rw_job_limits(on->job).heartbeat_timeout, 2 * RW_SECOND);
  barrier(0, WHOLE);
  barrier(1, WHOLE);
  EXPECT(0, RW_OK);
  SNAPSHOT(guests[1], AWAIT);
  rw_job_disconnected(on->job, &on->workers[guests[1]].stream);
  shut_down(guests[2]);
  shut_down(0);
  shut_down(1);
  EXPECT(0, RW_OK);
  EXPECT(guests[2], RW_OK);
  cr_assert(rw_job_has_completed(on->job) && rw_job_is_empty(on->job));
  fixture_connect(on, guests[1]);
  for (int i = 0; i < 2; i++) {
    cr_assert_eq(on->workers[guests[i]].refusal.code, RW_ABORTED, "guest %d", i);
    cr_assert_str_eq(on->workers[guests[i]].refusal.message, "the job has ended");
  }
}

/* Shards. */

Test(groups, the_shards_become_one_version_when_the_last_arrives_even_at_another_coordinator) {
  START(false, "a", "a", "b");
  SNAPSHOT(2, AWAIT);
  publish_shard(0, 0);
  fixture_take_over(on);
  EXPECT(0, WAITS);
  EXPECT(2, WAITS);
  publish_shard(1, 1);
  EXPECT(2, RW_OK);
  fixture_take_over(on);
  cr_assert_str_eq(fetch(2), "v1: 1 from a0, 2 from a1");
  finish_shards(2);
  publish_both_shards();
  cr_assert_str_eq(on->workers[0].released, "1 ");
  cr_assert_str_eq(on->workers[2].released, "");
  cr_assert_str_eq(fetch(2), "v2: 3 from a0, 4 from a1");
  finish_shards(2);
  cr_assert_str_eq(on->workers[2].released, "1 2 ");
}

Test(groups, a_publish_that_fails_leaves_no_version_and_no_charge) {
  START(false, "a", "a", "b");
  uint64_t stored = used(RW_QUOTA_STORE_BYTES);
  publish_shard(0, 0);
  publish_shard(1, 0);
  EXPECT_SAYS(0, RW_INVALID_ARGUMENT, "rank 1 has sent no shard");
  publish_shard(0, 0);
  lose(1);
  EXPECT(0, RW_WORKER_LOST);
  SNAPSHOT(2, FETCH);
  EXPECT(2, RW_ABORTED);
  cr_assert(used(RW_QUOTA_STORE_BYTES) == stored && used(RW_QUOTA_WAITING_REQUESTS) == 0);
}

Test(groups, a_version_lives_while_each_shard_has_a_live_holder) {
  START(false, "a", "a", "b", "b", "b");
  publish_both_shards();
  fetch(2);
  finish_shards(2);
  lose(0);
  lose(1);
  cr_assert_str_eq(fetch(3), "v1: 1 from b0, 2 from b0");
  SNAPSHOT(3, ABANDON);
  lose(2);
  SNAPSHOT(4, FETCH);
  EXPECT_SAYS(4, RW_WORKER_LOST, "its publisher \"a0\" is lost");
}

Test(groups, an_unpublish_frees_every_shard_once_the_last_fetch_is_given_up) {
  START(false, "a", "a", "b");
  uint64_t stored = used(RW_QUOTA_STORE_BYTES);
  publish_both_shards();
  fetch(2);
  SNAPSHOT(0, UNPUBLISH);
  cr_assert_str_eq(on->workers[1].released, "");
  fixture_take_over(on);
  SNAPSHOT(2, ABANDON);
  cr_assert_str_eq(on->workers[0].released, "1 ");
  cr_assert_str_eq(on->workers[1].released, "2 ");
  cr_assert_eq(used(RW_QUOTA_STORE_BYTES), stored + (3 * RW_SNAPSHOT_FOOTPRINT),
               "only the names keep their numbers");
}

Test(groups, plain_and_sharded_versions_take_each_others_place) {
  START(false, "a", "a", "b", "b");
  publish_both_shards();
  SNAPSHOT(2, PUBLISH);
  cr_assert_str_eq(on->workers[0].released, "1 ");
  cr_assert_str_eq(on->workers[1].released, "2 ");
  cr_assert_str_eq(fetch(3), "v2");
  SNAPSHOT(3, FINISH);
  publish_both_shards();
  cr_assert_str_eq(on->workers[2].released, "3 ");
  cr_assert_str_eq(on->workers[3].released, "3 ");
  cr_assert_str_eq(fetch(3), "v3: 4 from a0, 5 from a1");
}

Test(groups, a_member_whose_rank_has_changed_frees_the_shard_of_its_old_rank) {
  START(false, "a", "a", "a");
  for (rw_rank rank = 0; rank < 3; rank++) {
    publish_shard(rank, rank);
  }
  lose(0);
  regroup(1, OWN, 0);
  regroup(2, OWN, 0);
  publish_shard(1, 0);
  publish_shard(2, 1);
  cr_assert_str_eq(on->workers[1].released, "2 ");
  cr_assert_str_eq(on->workers[2].released, "3 ");
}

/* Limits, and saving. */

Test(groups, a_job_has_256_at_most) {
  static char names[256][16];
  START(false, "a");
  for (int i = 1; i < 256; i++) {
    snprintf(names[i], sizeof names[i], "g%d_", i);
    EXPECT(add(names[i]), RW_OK);
  }
  fixture_take_over(on);
  const rw_error *refusal = &on->workers[add("more")].refusal;
  cr_assert(refusal->code == RW_RESOURCE_EXHAUSTED && strstr(refusal->message, "256 groups"));
  cr_assert_str_eq(name_of(add("g255_")), "g255_1");
}

Test(groups, a_guest_and_its_new_group_must_fit_the_quota_together) {
  START(false, "a");
  uint64_t room =
      rw_usage_limit(on->config.usage, RW_QUOTA_STORE_BYTES) - used(RW_QUOTA_STORE_BYTES);
  uint64_t cost = RW_MEMBER_FOOTPRINT + sizeof(rw_group);
  rw_usage_add(on->config.usage, RW_QUOTA_STORE_BYTES, (int64_t)(room - cost + 1));
  cr_assert_eq(on->workers[add("notebook")].refusal.code, RW_RESOURCE_EXHAUSTED);
  EXPECT(add("a"), RW_OK);
}

Test(groups, they_outlast_a_save_by_a_leader_that_knows_of_none) {
  START(false, "a", "a");
  fixture_save(on, false);
  lose(1);
  fixture_save(on, false);
  rankwire_storage_Job *saved =
      rankwire_storage_Job_parse(on->log[1].data, on->log[1].size, on->arena);
  rankwire_storage_Job_clear_groups(saved);
  size_t count = 0;
  rankwire_storage_Member **members = rankwire_storage_Job_mutable_members(saved, &count);
  for (size_t i = 0; i < count; i++) {
    rankwire_storage_Member_clear_group(members[i]);
    rankwire_storage_Member_clear_group_rank(members[i]);
  }
  on->log[1].data = rankwire_storage_Job_serialize(saved, on->arena, &on->log[1].size);
  fixture_take_over(on);
  barrier(0, OWN);
  EXPECT_SAYS(0, RW_WORKER_LOST, "\"a1\" (rank 1)");
}

/* Deadlocks. */

Test(groups, one_may_wait_in_its_barrier_while_others_wait_for_a_snapshot_or_the_shutdown) {
  START(false, "a", "a", "b", "b", "b", NULL);
  lose(4);
  barrier(0, OWN);
  SNAPSHOT(2, AWAIT);
  shut_down(3);
  shut_down(5);
  fixture_run(on, AGES, 0);
  EXPECT(0, WAITS);
  EXPECT(2, WAITS);
  EXPECT(3, WAITS);
  barrier(1, OWN);
  EXPECT(0, RW_OK);
  shut_down(0);
  shut_down(1);
  fixture_run(on, PAST_GRACE, 0);
  EXPECT_SAYS(2, RW_DEADLINE_EXCEEDED, "nobody is left to publish");
}

Test(groups, one_whose_members_wait_in_different_places_fails_alone) {
  START(false, "a", "a", "b", "b");
  barrier(0, OWN);
  shut_down(1);
  barrier(2, OWN);
  fixture_run(on, PAST_GRACE, 0);
  EXPECT_SAYS(0, RW_FAILED_PRECONDITION, "rank 0 is in barrier, but rank 1 is in shutdown");
  EXPECT(1, WAITS);
  EXPECT(2, WAITS);
}

Test(groups, others_may_wait_for_the_snapshot_of_one_that_waits_for_a_replacement) {
  START(false, "a", "a", "b");
  lose(1);
  regroup(0, OWN, 2);
  SNAPSHOT(2, AWAIT);
  fixture_run(on, AGES, 0);
  EXPECT(2, WAITS);
  regroup(replace(1), OWN, 0);
  EXPECT(0, RW_OK);
}

Test(groups, a_regroup_and_a_shutdown_that_wait_for_each_other_fail_the_regroup) {
  START(false, "a", "a", "b");
  int32_t newcomer = add("b");
  regroup(0, OWN, 0);
  regroup(newcomer, WHOLE, 0);
  shut_down(2);
  fixture_run(on, AGES, 0);
  EXPECT_SAYS(newcomer, RW_FAILED_PRECONDITION, "\"b0\" has called shutdown, so the job");
  EXPECT(0, WAITS);
  shut_down(1);
  fixture_run(on, PAST_GRACE, 0);
  EXPECT_SAYS(0, RW_FAILED_PRECONDITION, "\"a1\" has called shutdown, so the group");
  shut_down(0);
  shut_down(newcomer);
  EXPECT(1, RW_OK);
}
