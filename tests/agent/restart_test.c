/* A job that starts again at the same address inherits nothing. */
#include "tests/support/job.h"

PROCESS_TEST(restart, after_a_crash_there_is_no_old_key_or_arrival) {
  test_job old = job_start(3, LONG_TIMEOUT);
  ASSERT_ANSWER(ask(old.workers[1], "add steps 5"), "OK 5");
  process_tell(old.workers[1], "barrier");
  await_prefix(old.workers[0], "barrier 0.05", "DEADLINE_EXCEEDED [2]");
  /* Rank 1 sleeps through the restart, and wakes with its arrival still unanswered. */
  process_suspend(old.workers[1]);
  process_kill(old.workers[0]);
  process_kill(old.workers[2]);

  test_job job = {.size = 3, .master = old.master, .settings = LONG_TIMEOUT};
  job_complete(&job);
  process_resume(old.workers[1]);
  cr_assert_str_neq(process_read(old.workers[1]), "OK");
  ASSERT_HAS(ask(old.workers[1], "fails add steps 5"), "OK ");

  ASSERT_ANSWER(ask(job.workers[1], "keys"), "OK 0");
  ASSERT_HAS(ask(job.workers[0], "barrier 0.05"), "DEADLINE_EXCEEDED [1,2]");
  job_tell_all(&job, "barrier");
  job_expect_all(&job, "OK");
  job_work_and_leave(&job);
}

PROCESS_TEST(restart, a_coordinator_that_outlives_the_job_keeps_no_key) {
  test_process *launcher =
      RANKWIRE("run", "-n", "2", "--", worker_binary(), "start", "on 1 add steps 50", "barrier",
               "shutdown", "destroy", "start", "on 0 add steps 1", "barrier", "shutdown");
  cr_assert_eq(process_finish(launcher), 0, "%s", process_output(launcher));
  ASSERT_HAS(process_output(launcher), "[1] OK 50\n", "[0] OK 1\n");
}
