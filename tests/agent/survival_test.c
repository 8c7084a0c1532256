/* The survivors of a loss name the victim, and go on without it. */
#include <signal.h>

#include "tests/support/job.h"

/* When the victim is struck, ranks 0 and 1 are waiting, and the latecomer is not yet. */
enum { VICTIM = 2, LATECOMER = 3 };

static test_job job_for(int signal) {
  return job_start(4, signal == SIGKILL ? LONG_TIMEOUT : SHORT_TIMEOUT);
}

static void strike(const test_job *job, int signal) {
  if (signal == SIGKILL) {
    process_kill(job->workers[VICTIM]);
  } else {
    process_suspend(job->workers[VICTIM]);
  }
}

/* The victim's own attempts time out, and say who else has not arrived. */
static void strike_during(const test_job *job, const char *command, int signal) {
  process_tell(job->workers[0], command);
  process_tell(job->workers[1], command);
  await_prefix(job->workers[VICTIM], text("%s 0.05", command), "DEADLINE_EXCEEDED [3]");
  strike(job, signal);
  process_tell(job->workers[LATECOMER], command);
}

static void expect_to_go_on(const test_job *job, int signal) {
  test_job rest = job_without(job, VICTIM);
  job_expect_all(&rest, "OK 2");
  job_tell_all(&rest, "gather");
  job_expect_all(&rest, "OK worker0 worker1 worker3");
  ASSERT_ANSWER(ask(rest.workers[0], "call 2 whoami"), "OK worker3");
  job_work_and_leave(&rest);
  for (int rank = 0; rank < rest.size; rank++) {
    ASSERT_ONE_WARNING(rest.workers[rank], "worker2");
  }
  if (signal == SIGSTOP) {
    process_kill(job->workers[VICTIM]);
  }
}

static void expect_errors_and_regroup(const test_job *job, int signal) {
  test_job rest = job_without(job, VICTIM);
  for (int rank = 0; rank < rest.size; rank++) {
    ASSERT_HAS(process_read(rest.workers[rank]), "WORKER_LOST [2]", "worker2",
               signal == SIGKILL ? "ended" : "silent");
  }
  job_tell_all(&rest, "regroup");
  expect_to_go_on(job, signal);
}

static void lose_during_collective(const char *command, int signal) {
  test_job job = job_for(signal);
  strike_during(&job, command, signal);
  expect_errors_and_regroup(&job, signal);
}

static void lose_during_calls(int signal) {
  test_job job = job_for(signal);
  test_job rest = job_without(&job, VICTIM);
  job_tell_all(&rest, "call 2 hold");
  await_answer(job.workers[VICTIM], "holding", "OK 3");
  strike(&job, signal);
  expect_errors_and_regroup(&job, signal);
}

/* A regroup waits only for the living, so it ends well, and the log names the victim. */
static void lose_during_regroup(int signal) {
  test_job job = job_for(signal);
  strike_during(&job, "regroup", signal);
  expect_to_go_on(&job, signal);
}

PROCESS_TEST(survival, a_kill_during_a_barrier) { lose_during_collective("barrier", SIGKILL); }
PROCESS_TEST(survival, a_stop_during_a_barrier) { lose_during_collective("barrier", SIGSTOP); }
PROCESS_TEST(survival, a_kill_during_a_gather) { lose_during_collective("gather", SIGKILL); }
PROCESS_TEST(survival, a_stop_during_a_gather) { lose_during_collective("gather", SIGSTOP); }
PROCESS_TEST(survival, a_kill_during_calls) { lose_during_calls(SIGKILL); }
PROCESS_TEST(survival, a_stop_during_calls) { lose_during_calls(SIGSTOP); }
PROCESS_TEST(survival, a_kill_during_a_regroup) { lose_during_regroup(SIGKILL); }
PROCESS_TEST(survival, a_stop_during_a_regroup) { lose_during_regroup(SIGSTOP); }

/* The command waits in its input, so it runs before the worker can hear that it is lost. */
static void wake_with(test_process *worker, const char *command) {
  process_tell(worker, command);
  process_resume(worker);
}

PROCESS_TEST(survival, stopped_workers_that_come_back_are_refused) {
  test_job job = job_start(4, SHORT_TIMEOUT);
  ASSERT_ANSWER(ask(job.workers[2], "call 1 count_runs"), "OK 1");
  process_suspend(job.workers[2]);
  process_suspend(job.workers[3]);
  await_answer(job.workers[1], "states", "OK RUNNING RUNNING LOST LOST");

  wake_with(job.workers[2], "fails call 1 count_runs");
  ASSERT_HAS(process_read(job.workers[2]), "OK ");
  ASSERT_HAS(ask(job.workers[2], "fails add ghost 1"), "OK ", "lost");
  ASSERT_HAS(ask(job.workers[2], "fails regroup"), "OK ", "lost");

  test_job rest = {.size = 2, .workers = {job.workers[0], job.workers[1]}};
  job_tell_all(&rest, "regroup");
  job_expect_all(&rest, "OK 2");
  wake_with(job.workers[3], "fails add ghost 1");
  ASSERT_HAS(process_read(job.workers[3]), "OK ", "lost");
  ASSERT_HAS(ask(job.workers[3], "fails call 1 count_runs"), "OK ", "lost");

  ASSERT_ANSWER(ask(job.workers[0], "call 1 count_runs"), "OK 2");
  ASSERT_ANSWER(ask(job.workers[0], "keys"), "OK 0");
  job_work_and_leave(&rest);
}

PROCESS_TEST(survival, each_loss_is_one_warning) {
  test_job job = job_start(3, LONG_TIMEOUT);
  process_kill(job.workers[2]);
  ASSERT_HAS(ask(job.workers[0], "barrier"), "WORKER_LOST [2]");
  ASSERT_ONE_WARNING(job.workers[0], "worker2");
  size_t first = strlen(warnings(job.workers[0]));
  process_kill(job.workers[1]);
  await_prefix(job.workers[0], "barrier", "WORKER_LOST [1,2]");
  ASSERT_ANSWER(ask(job.workers[0], "regroup"), "OK 2");
  ASSERT_OK(ask(job.workers[0], "shutdown"));
  const char *second = warnings(job.workers[0]) + first;
  ASSERT_HAS(second, "worker1", "\n");
  ASSERT_ANSWER(strchr(second, '\n'), "\n");
}

PROCESS_TEST(survival, without_rank_zero_coordination_fails_at_once_and_calls_go_on) {
  test_job job = job_start(4, LONG_TIMEOUT);
  process_tell(job.workers[1], "barrier");
  process_tell(job.workers[2], "barrier");
  await_prefix(job.workers[0], "barrier 0.05", "DEADLINE_EXCEEDED [3]");
  process_kill(job.workers[0]);
  process_tell(job.workers[3], "barrier");
  for (int rank = 1; rank < job.size; rank++) {
    test_process *worker = job.workers[rank];
    ASSERT_HAS(process_read(worker), "WORKER_LOST [0]", "rank 0");
    ASSERT_HAS(ask(worker, "gather"), "WORKER_LOST [0]", "rank 0");
    ASSERT_HAS(ask(worker, "add steps 1"), "WORKER_LOST [0]", "rank 0");
    ASSERT_HAS(ask(worker, "regroup"), "WORKER_LOST [0]", "rank 0");
    int next = (rank % 3) + 1;
    ASSERT_ANSWER(ask(worker, text("call %d whoami", next)), text("OK worker%d", next));
  }
  for (int rank = 1; rank < job.size; rank++) {
    ASSERT_ONE_WARNING(job.workers[rank], "rank 0");
  }
}

PROCESS_TEST(survival, under_the_launcher_the_rest_regroup_without_rank_zero) {
  test_process *launcher =
      RANKWIRE("run", "-n", "3", "--elastic", "--max-restarts", "0", "--", worker_binary(),
               text("set %s", LONG_TIMEOUT), "start", "on 0 add kept 7", "on 0 die",
               "fails barrier", "regroup", "gather", "add kept 0", "shutdown");
  cr_assert_eq(process_finish(launcher), 0, "%s", process_output(launcher));
  for (int rank = 1; rank < 3; rank++) {
    ASSERT_HAS(process_output(launcher), text("[%d] OK WORKER_LOST [0]", rank),
               text("[%d] OK 2\n", rank), text("[%d] OK worker1 worker2\n", rank),
               text("[%d] OK 7\n", rank));
  }
}
