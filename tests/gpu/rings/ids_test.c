/* The id exchange between processes, with the real NCCL. */
#include "tests/gpu/rings/real_nccl.h"

/* Each of the ranks, given as digits, must give one answer, which holds ids. */
static const char *same_answer(const test_job *job, const char *ranks) {
  const char *first = process_read(job->workers[ranks[0] - '0']);
  ASSERT_HAS(first, "OK 128:");
  for (const char *rank = ranks + 1; *rank != '\0'; rank++) {
    ASSERT_ANSWER(process_read(job->workers[*rank - '0']), first);
  }
  return first + strlen("OK ");
}

static const char *exchange(const test_job *job, const char *ranks, const char *command) {
  for (const char *rank = ranks; *rank != '\0'; rank++) {
    process_tell(job->workers[*rank - '0'], command);
  }
  return same_answer(job, ranks);
}

static void assert_distinct(const char *ids, int expected) {
  int count = 0;
  for (const char *id = ids; (id = strstr(id, "128:")) != NULL; id++, count++) {
    cr_assert_null(strstr(id + 1, text("%.*s", (int)strcspn(id, " "), id)), "repeated: %s", ids);
  }
  cr_assert_eq(count, expected, "%s", ids);
}

/* A later call to the root has been answered, and this one has not. */
static void begin_waiting(test_process *member, int root, const char *command) {
  ASSERT_OK(ask(member, text("aside %s", command)));
  ASSERT_ANSWER(ask(member, text("call %d echo x", root)), "OK x");
  ASSERT_ANSWER(ask(member, "busy"), "OK yes");
}

REAL_NCCL_TEST(ids, members_get_the_same_ids_and_each_exchange_gives_new_ones) {
  test_job job = job_start(3, LONG_TIMEOUT);
  const char *ids = exchange(&job, "012", "ids 0 1");
  ids = text("%s %s", ids, exchange(&job, "012", "ids 0 1"));
  ids = text("%s %s", ids, exchange(&job, "210", "ids 0 5"));
  job_tell_all(&job, "regroup");
  job_expect_all(&job, "OK 2");
  assert_distinct(text("%s %s", ids, exchange(&job, "012", "ids 0 1")), 8);
  job_work_and_leave(&job);
}

REAL_NCCL_TEST(ids, a_ring_may_be_any_subset_with_any_root) {
  test_job job = job_start(4, LONG_TIMEOUT);
  const char *ids = exchange(&job, "31", "ids 1:3,1 1");
  ids = text("%s %s", ids, exchange(&job, "0123", "ids 1@2 1"));
  ids = text("%s %s", ids, exchange(&job, "2", "ids -5:2 1"));
  assert_distinct(ids, 3);
  for (int rank = 1; rank < 4; rank++) {
    process_tell(job.workers[rank], text("share 2:3,1,2@2 9%c", 'a' + rank));
  }
  for (int rank = 1; rank < 4; rank++) {
    ASSERT_ANSWER(process_read(job.workers[rank]), "OK 9c");
  }
  ASSERT_ANSWER(ask(job.workers[3], "share 2:3,1 9d"), "OK 9d");
  ASSERT_ANSWER(ask(job.workers[1], "share 2:3,1 9b"), "OK 9d");
}

REAL_NCCL_TEST(ids, groups_that_share_no_member_may_use_one_ring_id) {
  test_job job = job_start(4, LONG_TIMEOUT);
  for (int rank = 0; rank < 4; rank++) {
    process_tell(job.workers[rank], rank % 2 == 0 ? "ids 7:0,2 2" : "ids 7:1,3 2");
  }
  assert_distinct(text("%s %s", same_answer(&job, "02"), same_answer(&job, "13")), 4);
}

REAL_NCCL_TEST(ids, threads_set_up_rings_at_once) {
  enum { RINGS = 9 };
  test_job job = job_start(3, LONG_TIMEOUT);
  for (int ring = 0; ring < RINGS; ring++) {
    job_tell_all(&job, text("aside ids %d@%d 1", ring, ring % 3));
  }
  for (int ring = 0; ring < RINGS; ring++) {
    job_expect_all(&job, "OK");
  }
  const char *ids = "";
  for (int ring = 0; ring < RINGS; ring++) {
    ids = text("%s %s", ids, exchange(&job, "012", "outcome"));
  }
  assert_distinct(ids, RINGS);
}

static void exchange_in_opposite_orders(const char *first, const char *second) {
  test_job job = job_start(2, LONG_TIMEOUT);
  process_tell(job.workers[0], text("%s\n%s", first, second));
  process_tell(job.workers[1], text("%s\n%s", second, first));
  const char *of_first = process_read(job.workers[0]);
  const char *of_second = process_read(job.workers[0]);
  ASSERT_ANSWER(process_read(job.workers[1]), of_second);
  ASSERT_ANSWER(process_read(job.workers[1]), of_first);
  assert_distinct(text("%s %s", of_first, of_second), 3);
}

REAL_NCCL_TEST(ids, rings_set_up_in_different_orders_get_their_own_ids) {
  exchange_in_opposite_orders("ids 1 1", "ids 2 2");
}

REAL_NCCL_TEST(ids, roots_that_each_begin_with_the_others_ring_do_not_deadlock) {
  exchange_in_opposite_orders("ids 1@1 1", "ids 2@0 2");
}

REAL_NCCL_TEST(ids, a_root_that_runs_ahead_is_met_in_order) {
  test_job job = job_start(2, LONG_TIMEOUT);
  for (int letter = 'a'; letter < 'e'; letter++) {
    ASSERT_ANSWER(ask(job.workers[0], text("share 0 4%c", letter)), text("OK 4%c", letter));
  }
  for (int letter = 'a'; letter < 'e'; letter++) {
    ASSERT_ANSWER(ask(job.workers[1], "share 0 -"), text("OK 4%c", letter));
  }
}

REAL_NCCL_TEST(ids, ids_of_any_size_arrive_whole) {
  test_job job = job_start(2, LONG_TIMEOUT);
  process_tell(job.workers[0], "share 0 0,1a,127b,0,4099c\nshare 0 1048576d");
  process_tell(job.workers[1], "share 0 3z\nshare 0 -");
  job_expect_all(&job, "OK 0,1a,127b,0,4099c");
  job_expect_all(&job, "OK 1048576d");
  ASSERT_HAS(ask(job.workers[0], "share 0 -"), "INVALID_ARGUMENT", "1 to 1024 ids");
  ASSERT_HAS(ask(job.workers[0], "share 0 70000000e"), "RESOURCE_EXHAUSTED", "max_value");
}

REAL_NCCL_TEST(ids, a_job_from_a_table_needs_no_rank_zero_and_its_root_may_start_late) {
  test_job job = {.size = 3};
  const char *addresses[] = {port_reserve(), port_reserve(), port_reserve()};
  for (int rank = 0; rank < 3; rank++) {
    job.workers[rank] = worker_new(text(LONG_TIMEOUT " rank=%d", rank));
    for (int peer = 0; peer < 3; peer++) {
      ASSERT_OK(ask(job.workers[rank], text("peer w%d %d %s", peer, peer, addresses[peer])));
    }
  }
  ASSERT_OK(ask(job.workers[1], "start"));
  ASSERT_HAS(ask(job.workers[1], "ids 0:2,1 2 0.05"), "DEADLINE_EXCEEDED [2]", "rank 2");
  process_tell(job.workers[1], "ids 0:2,1 2");
  ASSERT_OK(ask(job.workers[2], "start"));
  process_tell(job.workers[2], "ids 0:2,1 2");
  const char *ids = same_answer(&job, "12");
  ASSERT_OK(ask(job.workers[0], "start"));
  assert_distinct(text("%s %s", ids, exchange(&job, "012", "ids 0@1 1")), 3);
  job_work_and_leave(&job);
}

REAL_NCCL_TEST(ids, a_job_restarted_at_the_same_address_reads_no_old_id) {
  test_job job = job_start(2, LONG_TIMEOUT);
  const char *unread = ask(job.workers[0], "ids 0 1");
  job_work_and_leave(&job);
  job_tell_all(&job, "destroy\nstart");
  job_expect_all(&job, "OK");
  job_expect_all(&job, "OK");
  ASSERT_HAS(ask(job.workers[1], "ids 0 1 0.05"), "DEADLINE_EXCEEDED [0]");
  assert_distinct(text("%s %s", unread, exchange(&job, "10", "ids 0 1")), 2);
}

REAL_NCCL_TEST(ids, a_new_generation_reads_no_id_of_the_last) {
  test_job job = job_start(2, LONG_TIMEOUT);
  ASSERT_ANSWER(ask(job.workers[0], "share 0 4a"), "OK 4a");
  job_tell_all(&job, "regroup");
  job_expect_all(&job, "OK 2");
  job_tell_all(&job, "share 0 4b");
  job_expect_all(&job, "OK 4b");
}

REAL_NCCL_TEST(ids, a_root_that_regroups_ends_the_wait_for_it) {
  test_job job = job_start(2, LONG_TIMEOUT);
  begin_waiting(job.workers[1], 0, "share 0 -");
  process_tell(job.workers[0], "regroup");
  ASSERT_HAS(ask(job.workers[1], "outcome"), "ABORTED", "regroup");
  process_tell(job.workers[1], "regroup");
  job_expect_all(&job, "OK 2");
}

REAL_NCCL_TEST(ids, the_death_of_the_root_is_named) {
  test_job job = job_start(3, LONG_TIMEOUT);
  begin_waiting(job.workers[1], 2, "ids 0@2 1");
  process_kill(job.workers[2]);
  ASSERT_HAS(ask(job.workers[1], "outcome"), "WORKER_LOST [2]", "worker2");
  ASSERT_HAS(ask(job.workers[0], "ids 0@2 1"), "WORKER_LOST [2]", "worker2");
}

REAL_NCCL_TEST(ids, the_death_of_a_member_is_named_and_that_of_another_worker_is_not) {
  test_job job = job_start(3, LONG_TIMEOUT);
  begin_waiting(job.workers[1], 0, "ids 1:0,1 1");
  begin_waiting(job.workers[1], 0, "ids 0 1");
  process_kill(job.workers[2]);
  ASSERT_HAS(ask(job.workers[1], "outcome"), "WORKER_LOST [2]", "worker2");
  await_answer(job.workers[0], "states", "OK RUNNING RUNNING LOST");
  ASSERT_HAS(ask(job.workers[0], "ids 0 1"), "WORKER_LOST [2]", "worker2");
  process_tell(job.workers[0], "ids 1:0,1 1");
  process_tell(job.workers[1], "outcome");
  assert_distinct(same_answer(&job, "01"), 1);
}

REAL_NCCL_TEST(ids, a_root_that_leaves_is_named) {
  test_job job = job_start(2, LONG_TIMEOUT);
  begin_waiting(job.workers[0], 1, "share 0@1 -");
  ASSERT_OK(ask(job.workers[1], "leave"));
  ASSERT_HAS(ask(job.workers[0], "outcome"), "UNAVAILABLE", "worker1", "left");
}

REAL_NCCL_TEST(ids, a_timeout_names_the_root_and_a_retry_meets_the_same_exchange) {
  test_job job = job_start(2, LONG_TIMEOUT);
  for (int i = 0; i < 2; i++) {
    ASSERT_HAS(ask(job.workers[0], "ids 3@1 1 0.05"), "DEADLINE_EXCEEDED [1]", "rank 1", "ring 3");
  }
  assert_distinct(exchange(&job, "10", "ids 3@1 1"), 1);
}

REAL_NCCL_TEST(ids, a_count_that_is_not_the_roots_is_refused) {
  test_job job = job_start(2, LONG_TIMEOUT);
  assert_distinct(ask(job.workers[0], "ids 0 2"), 2);
  ASSERT_HAS(ask(job.workers[1], "ids 0 3"), "FAILED_PRECONDITION", "for 3 ids", "for 2");
  ASSERT_HAS(ask(job.workers[0], "ids 1 0"), "INVALID_ARGUMENT", "1024");
  ASSERT_HAS(ask(job.workers[0], "ids 1 1025"), "INVALID_ARGUMENT", "1024");
}

REAL_NCCL_TEST(ids, a_bad_ring_is_refused_with_its_fault) {
  static const char *const cases[][2] = {
      {"0:0,1,0", "twice"}, {"0:0,3", "have 3"}, {"0:0,-2", "have -2"}, {"0:1,2", "only members"},
      {"0:0,1@2", "root"},  {"0@7", "root"},     {"0:", "0 ranks"},
  };
  test_job job = job_start(3, LONG_TIMEOUT);
  for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
    ASSERT_HAS(ask(job.workers[0], text("ids %s 1", cases[i][0])), "INVALID_ARGUMENT", cases[i][1]);
    ASSERT_HAS(ask(job.workers[0], text("share %s 1a", cases[i][0])), "INVALID_ARGUMENT");
  }
  assert_distinct(exchange(&job, "012", "ids 0 1"), 1);
}

REAL_NCCL_TEST(ids, an_agent_that_has_not_started_or_has_stopped_refuses) {
  test_process *worker = worker_new(text("rank=0 world_size=1 master=%s", port_reserve()));
  ASSERT_OK(ask(worker, "create"));
  ASSERT_HAS(ask(worker, "share 0 1a"), "FAILED_PRECONDITION");
  ASSERT_OK(ask(worker, "start"));
  ASSERT_OK(ask(worker, "shutdown"));
  ASSERT_HAS(ask(worker, "share 0 1a"), "FAILED_PRECONDITION");
}

REAL_NCCL_TEST(ids, a_client_and_junk_are_refused_and_take_nothing) {
  issue_worker_certificate("acme", "train", "worker");
  cr_assert_eq(process_finish(RANKWIRE("certs", "issue", "--ca", "ca", "--role", "client",
                                       "--tenant", "acme", "--job", "train", "--out", "client")),
               0);
  test_job job = job_start(2, LONG_TIMEOUT " certs=worker job=train");
  ASSERT_ANSWER(ask(job.workers[0], "share 0 8a"), "OK 8a");
  test_process *client = worker_new("certs=client job=train");
  ASSERT_OK(ask(client, text("peer worker0 0 %s", worker_address(job.workers[0]))));
  ASSERT_HAS(ask(client, "client-call rankwire.ring"), "PERMISSION_DENIED",
             "only the job's workers");
  static const char *const junk[] = {"", "x", "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"};
  for (size_t i = 0; i < sizeof junk / sizeof junk[0]; i++) {
    ASSERT_HAS(ask(job.workers[1], text("call 0 rankwire.ring %s", junk[i])), "INVALID_ARGUMENT");
  }
  ASSERT_ANSWER(ask(job.workers[1], "share 0 -"), "OK 8a");
}
