/* Jobs that start from a table that the user supplies, with no coordinator of their own. */
#include "tests/support/job.h"

static const char *const names[] = {"server", "left", "right"};
static const char *addresses[3];

static test_process *worker_with_table(const char *settings) {
  test_process *worker = worker_new(settings);
  for (int rank = 2; rank >= 0; rank--) {
    if (addresses[rank] == NULL) {
      addresses[rank] = port_reserve();
    }
    ASSERT_OK(ask(worker, text("peer %s %d %s", names[rank], rank, addresses[rank])));
  }
  return worker;
}

static test_process *started(const char *settings) {
  test_process *worker = worker_with_table(text(LONG_TIMEOUT " %s", settings));
  ASSERT_OK(ask(worker, "start"));
  return worker;
}

static test_job start_all(void) {
  return (test_job){.size = 3,
                    .workers = {started("rank=0"), started("rank=1"), started("rank=2")}};
}

PROCESS_TEST(table, start_waits_for_nobody_and_states_follow_as_workers_appear) {
  test_process *left = started("name=left");
  ASSERT_ANSWER(worker_address(left), addresses[1]);
  test_process *server = started("rank=0");
  await_answer(server, "states", "OK RUNNING RUNNING UNINITED");
  test_process *right = started("name=right");
  await_answer(server, "states", "OK RUNNING RUNNING RUNNING");
  await_answer(left, "states", "OK RUNNING RUNNING RUNNING");
  job_work_and_leave(&(test_job){.size = 3, .workers = {server, left, right}});
}

PROCESS_TEST(table, workers_call_each_other_before_rank_zero_exists) {
  test_process *left = started("rank=1");
  test_process *right = started("rank=2");
  ASSERT_ANSWER(ask(left, "call right caller"), "OK default/default/worker/left");
  ASSERT_ANSWER(ask(right, "call 1 whoami"), "OK left");
  job_work_and_leave(&(test_job){.size = 3, .workers = {started("rank=0"), left, right}});
}

PROCESS_TEST(table, rank_zero_gathers_the_shutdown) {
  test_job job = start_all();
  process_tell(job.workers[0], "shutdown");
  process_tell(job.workers[1], "shutdown");
  for (int i = 0; i < 50; i++) {
    ASSERT_ANSWER(ask(job.workers[2], text("call %d whoami", i % 2)), text("OK %s", names[i % 2]));
  }
  cr_assert_not(process_has_output(job.workers[0]) || process_has_output(job.workers[1]));
  process_tell(job.workers[2], "shutdown");
  job_expect_all(&job, "OK");
}

PROCESS_TEST(table, a_death_fails_the_shutdown_by_name) {
  test_job job = start_all();
  await_answer(job.workers[1], "states", "OK RUNNING RUNNING RUNNING");
  ASSERT_ANSWER(ask(job.workers[0], "call right whoami"), "OK right");
  process_tell(job.workers[0], "shutdown");
  process_tell(job.workers[1], "shutdown");
  process_kill(job.workers[2]);
  ASSERT_HAS(process_read(job.workers[0]), "WORKER_LOST [2]", "right");
  ASSERT_HAS(process_read(job.workers[1]), "WORKER_LOST [2", "right");
}

PROCESS_TEST(table, a_worker_that_the_table_lacks_is_refused) {
  ASSERT_HAS(ask(worker_with_table("name=middle"), "start"), "middle", "table");
  ASSERT_HAS(ask(worker_with_table("rank=3"), "start"), "rank is 3", "table");
}
