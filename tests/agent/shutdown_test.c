/* Leaving a job in good order. */
#include "tests/support/job.h"

PROCESS_TEST(shutdown, early_workers_serve_until_the_last_has_arrived) {
  test_job job = job_start(3, "close_wait=0.001");
  process_tell(job.workers[0], "shutdown");
  process_tell(job.workers[1], "shutdown");
  for (int i = 0; i < 50; i++) {
    ASSERT_ANSWER(ask(job.workers[2], text("call %d whoami", i % 2)), text("OK worker%d", i % 2));
  }
  cr_assert_not(process_has_output(job.workers[0]) || process_has_output(job.workers[1]));
  process_tell(job.workers[2], "shutdown");
  job_expect_all(&job, "OK");
}

PROCESS_TEST(shutdown, waits_for_chains_of_calls_that_are_still_going_on) {
  test_job job = job_start(3, "close_wait=0.001");
  for (int rank = 0; rank < job.size; rank++) {
    ASSERT_OK(ask(job.workers[rank], text("call %d chain 200", rank)));
  }
  job_tell_all(&job, "shutdown");
  job_expect_all(&job, "OK");
  long hops = 0;
  for (int rank = 0; rank < job.size; rank++) {
    hops += strtol(ask(job.workers[rank], "hops") + strlen("OK "), NULL, 10);
    ASSERT_QUIET(job.workers[rank]);
  }
  cr_assert_eq(hops, 600, "%ld of 600 calls ran", hops);
}

PROCESS_TEST(shutdown, a_timeout_names_the_workers_that_have_not_arrived) {
  test_job job = job_start(3, "");
  ASSERT_HAS(ask(job.workers[1], "shutdown 1"), "DEADLINE_EXCEEDED [0,2]");
}

PROCESS_TEST(shutdown, rank_zero_finishing_first_causes_no_warning) {
  test_job job = job_start(4, "");
  job_work_and_leave(&job);
  for (int rank = 0; rank < job.size; rank++) {
    cr_assert_eq(process_finish(job.workers[rank]), 0);
    ASSERT_QUIET(job.workers[rank]);
  }
}
