/* A worker that is gone fails what waits for it, by name, and the others can exit. */
#include <signal.h>

#include "tests/support/job.h"
#include "tests/support/transport.h"

static void begin_held_call(const test_job *job, int from, int to) {
  ASSERT_OK(ask(job->workers[from], text("begin %d hold", to)));
  await_answer(job->workers[from], text("call %d held", to), "OK 1");
  cr_assert_eq(transport_count_segments(process_id(job->workers[to])), transport_is_shared());
}

PROCESS_TEST(loss, a_death_during_the_join_fails_it) {
  test_job job = job_plan(4, LONG_TIMEOUT);
  for (int rank = 0; rank < 3; rank++) {
    job_add(&job, rank);
    job_await_state(&job, rank, "RUNNING");
  }
  process_kill(job.workers[2]);
  ASSERT_HAS(process_read(job.workers[0]), "WORKER_LOST [2]", "worker2");
  ASSERT_HAS(process_read(job.workers[1]), "WORKER_LOST [2", "worker2");
}

PROCESS_TEST(loss, a_death_during_a_call_fails_it_and_the_survivors_go_on) {
  test_job job = job_start(3, LONG_TIMEOUT);
  begin_held_call(&job, 1, 2);
  process_kill(job.workers[2]);
  ASSERT_HAS(ask(job.workers[1], "result"), "WORKER_LOST [2]", "worker2");
  await_answer(job.workers[0], "states", "OK RUNNING RUNNING LOST");
  ASSERT_HAS(ask(job.workers[0], "call worker2 echo"), "WORKER_LOST [2]", "worker2");
  ASSERT_ANSWER(ask(job.workers[0], "call 1 whoami"), "OK worker1");
  ASSERT_ANSWER(ask(job.workers[1], "call 0 whoami"), "OK worker0");
}

PROCESS_TEST(loss, the_death_of_a_caller_cancels_its_call) {
  test_job job = job_start(2, LONG_TIMEOUT);
  begin_held_call(&job, 1, 0);
  process_kill(job.workers[1]);
  await_answer(job.workers[0], "call 0 held", "OK 0");
}

PROCESS_TEST(loss, a_death_during_shutdown_fails_it) {
  test_job job = job_start(3, LONG_TIMEOUT);
  process_tell(job.workers[0], "shutdown");
  process_tell(job.workers[1], "shutdown");
  ASSERT_ANSWER(ask(job.workers[2], "call 1 whoami"), "OK worker1");
  process_kill(job.workers[2]);
  ASSERT_HAS(process_read(job.workers[0]), "WORKER_LOST [2]", "worker2");
  ASSERT_HAS(process_read(job.workers[1]), "WORKER_LOST [2", "worker2");
}

PROCESS_TEST(loss, without_rank_zero_calls_go_on_and_shutdown_names_it) {
  test_job job = job_start(3, LONG_TIMEOUT);
  begin_held_call(&job, 1, 0);
  process_kill(job.workers[0]);
  ASSERT_HAS(ask(job.workers[1], "result"), "WORKER_LOST [0]", "worker0");
  await_answer(job.workers[2], "states", "OK LOST RUNNING RUNNING");
  ASSERT_ANSWER(ask(job.workers[1], "call 2 whoami"), "OK worker2");
  for (int rank = 1; rank < job.size; rank++) {
    ASSERT_HAS(ask(job.workers[rank], "shutdown"), "WORKER_LOST [0", "rank 0");
    cr_assert_eq(process_finish(job.workers[rank]), 0);
    const char *log = warnings(job.workers[rank]);
    cr_assert_lt(strlen(log), 500, "a stream of warnings:\n%s", log);
  }
}

PROCESS_TEST(loss, the_death_of_rank_zero_during_the_join_fails_it) {
  test_job job = job_plan(3, LONG_TIMEOUT);
  job_add(&job, 0);
  job_add(&job, 1);
  job_await_state(&job, 1, "RUNNING");
  process_kill(job.workers[0]);
  ASSERT_HAS(process_read(job.workers[1]), "WORKER_LOST [0]", "rank 0");
}

PROCESS_TEST(loss, under_the_launcher_rank_zero_is_lost_like_any_other) {
  test_process *launcher =
      RANKWIRE("run", "-n", "2", "--", worker_binary(), text("set %s", LONG_TIMEOUT), "start",
               "on 0 call 1 echo", "on 0 die", "shutdown");
  cr_assert_eq(process_finish(launcher), 128 + SIGKILL);
  ASSERT_HAS(process_output(launcher), "[1] WORKER_LOST [0]", "worker0");
  ASSERT_HAS(process_log(launcher), "rank 0 failed first: it was killed by signal 9");
}

PROCESS_TEST(loss, a_silent_worker_is_lost_and_learns_it_when_it_wakes) {
  test_job job = job_start(2, "heartbeat_timeout=1.5");
  begin_held_call(&job, 0, 1);
  process_suspend(job.workers[1]);
  ASSERT_HAS(ask(job.workers[0], "result"), "WORKER_LOST [1]", "worker1", "silent");
  process_resume(job.workers[1]);
  ASSERT_HAS(ask(job.workers[1], "shutdown"), "lost");
  ASSERT_ANSWER(ask(job.workers[0], "states"), "OK RUNNING LOST");
}

PROCESS_TEST(loss, an_exit_without_shutdown_is_clean_and_the_peers_hear_of_it) {
  test_job job = job_start(3, LONG_TIMEOUT);
  begin_held_call(&job, 0, 1);
  process_tell(job.workers[1], "exit 7");
  cr_assert_eq(process_finish(job.workers[1]), 7);
  ASSERT_HAS(ask(job.workers[0], "result"), "WORKER_LOST [1]", "worker1");

  ASSERT_OK(ask(job.workers[2], "destroy"));
  await_answer(job.workers[0], "states", "OK RUNNING LOST LOST");
  ASSERT_HAS(ask(job.workers[0], "shutdown"), "WORKER_LOST [1,2]");
}

PROCESS_TEST(loss, a_forked_child_does_not_hide_the_death_of_its_parent) {
  test_job job = job_start(2, LONG_TIMEOUT);
  begin_held_call(&job, 0, 1);
  pid_t child = (pid_t)strtol(ask(job.workers[1], "fork-and-linger") + strlen("OK "), NULL, 10);
  cr_assert_gt(child, 0);
  process_kill(job.workers[1]);
  ASSERT_HAS(ask(job.workers[0], "result"), "WORKER_LOST [1]", "worker1");
  await_answer(job.workers[0], "states", "OK RUNNING LOST");
  cr_assert_eq(kill(child, 0), 0, "the child should still be alive");
}
