/* Each mistake gets an error that names its cause, and the job goes on. */
#include "tests/support/job.h"

/* Ranks 0 and 1 have joined, and wait for rank 2. */
static test_job forming_job(void) {
  test_job job = job_plan(3, "");
  job_add(&job, 0);
  job_add(&job, 1);
  job_await_state(&job, 1, "RUNNING");
  return job;
}

static void complete_and_leave(test_job *job) {
  job_complete(job);
  job_work_and_leave(job);
}

PROCESS_TEST(bad_input, a_duplicate_rank_is_refused_with_both_names) {
  test_job job = forming_job();
  ASSERT_HAS(process_read(job_candidate(&job, 1, "name=twin")), "ALREADY_EXISTS", "rank 1",
             "worker1", "twin");
  complete_and_leave(&job);
}

PROCESS_TEST(bad_input, a_second_copy_of_a_running_worker_is_refused) {
  test_job job = job_start(2, "");
  ASSERT_HAS(process_read(job_candidate(&job, 1, "")), "ALREADY_EXISTS", "rank 1");
  job_work_and_leave(&job);
}

PROCESS_TEST(bad_input, a_duplicate_name_is_refused_with_both_ranks) {
  test_job job = forming_job();
  ASSERT_HAS(process_read(job_candidate(&job, 2, "name=worker1")), "ALREADY_EXISTS", "worker1",
             "rank 1", "rank 2");
  complete_and_leave(&job);
}

PROCESS_TEST(bad_input, a_wrong_world_size_is_refused_with_both_values) {
  test_job job = forming_job();
  ASSERT_HAS(process_read(job_candidate(&job, 2, "world_size=777777")), "world size", " 777777",
             " 3");
  complete_and_leave(&job);
}

PROCESS_TEST(bad_input, a_rank_outside_the_world_is_refused) {
  test_job job = job_plan(2, "");
  ASSERT_HAS(process_read(job_candidate(&job, 5, "")), "INVALID_ARGUMENT", "5", "2");
}

PROCESS_TEST(bad_input, a_taken_port_is_named) {
  int listener = -1;
  const char *taken = port_occupy(&listener);
  test_job job = job_plan(2, "");
  ASSERT_HAS(process_read(job_candidate(&job, 0, text("master=%s", taken))), "ALREADY_EXISTS",
             taken);
  job_add(&job, 0);
  ASSERT_HAS(process_read(job_candidate(&job, 1, text("listen=%s", taken))), "ALREADY_EXISTS",
             taken);
  complete_and_leave(&job);
}

PROCESS_TEST(bad_input, two_jobs_on_one_port_never_mix) {
  test_job first = job_plan(2, "");
  job_add(&first, 0);
  job_await_state(&first, 0, "RUNNING");
  ASSERT_HAS(process_read(job_candidate(&first, 0, "job=second")), "ALREADY_EXISTS", first.master);
  ASSERT_HAS(process_read(job_candidate(&first, 1, "job=second")), "PERMISSION_DENIED", "second",
             "default");
  complete_and_leave(&first);
}

PROCESS_TEST(bad_input, a_malformed_address_is_quoted) {
  static const char *const malformed[] = {"127.0.0.1",     "127.0.0.1:",    "127.0.0.1:65536",
                                          "127.0.0.1:80x", "[::1:29000",    "::1:29000",
                                          ":29000",        "tcp://[::1]:29"};
  test_process *worker = worker_new("rank=1 world_size=2");
  for (size_t i = 0; i < sizeof malformed / sizeof malformed[0]; i++) {
    ASSERT_OK(ask(worker, text("set RANKWIRE_MASTER=%s", malformed[i])));
    ASSERT_HAS(ask(worker, "create"), "INVALID_ARGUMENT", "RANKWIRE_MASTER", malformed[i]);
  }
}

PROCESS_TEST(bad_input, an_unknown_worker_or_function_is_named) {
  test_job job = job_start(2, "");
  ASSERT_HAS(ask(job.workers[0], "call nobody echo"), "NOT_FOUND", "nobody");
  ASSERT_HAS(ask(job.workers[0], "call 2 echo"), "NOT_FOUND", "rank 2");
  ASSERT_HAS(ask(job.workers[0], "call 1 nothing"), "nothing", "worker1");
  job_work_and_leave(&job);
}

PROCESS_TEST(bad_input, an_oversized_payload_is_refused_at_either_end) {
  test_job job = job_plan(2, "");
  job.workers[1] = job_candidate(&job, 1, "max_payload=100000");
  job_complete(&job);
  ASSERT_HAS(ask(job.workers[0], "send 1 3000000"), "RESOURCE_EXHAUSTED", "3000000", "100000");
  ASSERT_HAS(ask(job.workers[1], "send 0 100001"), "RESOURCE_EXHAUSTED", "100001", "100000");
  ASSERT_ANSWER(ask(job.workers[0], "send 1 100000"), "OK 100000");
  job_work_and_leave(&job);
}
