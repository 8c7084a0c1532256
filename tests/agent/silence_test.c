/* Silence is a loss, and nothing else is taken for silence. */
#include <unistd.h>

#include "tests/support/job.h"

/* Here the passing of time is the condition. */
static void outlast_timeouts(double count) {
  usleep((useconds_t)(count * SHORT_TIMEOUT_SECONDS * 1e6));
}

static void expect_nobody_lost(const test_job *job) {
  job_tell_all(job, "barrier");
  job_expect_all(job, "OK");
  job_tell_all(job, "states");
  job_expect_all(job, "OK RUNNING RUNNING RUNNING");
  job_work_and_leave(job);
  for (int rank = 0; rank < job->size; rank++) {
    ASSERT_QUIET(job->workers[rank]);
  }
}

/* Leaves a call from each worker waiting in the next: it would fail if its connection broke. */
static void begin_held_calls(const test_job *job) {
  for (int rank = 0; rank < job->size; rank++) {
    int next = (rank + 1) % job->size;
    ASSERT_OK(ask(job->workers[rank], text("begin %d hold", next)));
    await_answer(job->workers[next], "holding", "OK 1");
  }
}

static void end_held_calls(const test_job *job) {
  job_tell_all(job, "release");
  job_expect_all(job, "OK");
  job_tell_all(job, "result");
  job_expect_all(job, "OK released");
}

PROCESS_TEST(silence, a_job_that_is_suspended_whole_wakes_up_whole) {
  test_job job = job_start(3, SHORT_TIMEOUT);
  begin_held_calls(&job);
  for (int rank = job.size - 1; rank >= 0; rank--) {
    process_suspend(job.workers[rank]);
  }
  outlast_timeouts(1.5);
  /* The coordinator wakes first, and has time to look at the clock before it hears anyone. */
  process_resume(job.workers[0]);
  outlast_timeouts(0.1);
  process_resume(job.workers[1]);
  process_resume(job.workers[2]);
  end_held_calls(&job);
  expect_nobody_lost(&job);
}

PROCESS_TEST(silence, workers_whose_handlers_take_every_thread_stay_running) {
  test_job job = job_start(3, SHORT_TIMEOUT " threads=2");
  /* Rank 0, which also hosts the coordinator, and rank 1. */
  for (int i = 0; i < 4; i++) {
    ASSERT_OK(ask(job.workers[2], text("begin %d spin", i % 2)));
  }
  await_answer(job.workers[0], "holding", "OK 2");
  await_answer(job.workers[1], "holding", "OK 2");
  outlast_timeouts(1.5);
  job_tell_all(&job, "release");
  job_expect_all(&job, "OK");
  for (int i = 0; i < 4; i++) {
    ASSERT_ANSWER(ask(job.workers[2], "result"), "OK released");
  }
  expect_nobody_lost(&job);
}

PROCESS_TEST(silence, an_idle_job_stays_up_and_keeps_its_connections) {
  test_job job = job_start(3, SHORT_TIMEOUT);
  begin_held_calls(&job);
  outlast_timeouts(4);
  end_held_calls(&job);
  expect_nobody_lost(&job);
}

/* Rank 2 is slow for longer than the timeout, which is no loss, and then silent, which is one. */
static void expect_silent_peer_lost(const test_job *job) {
  process_tell(job->workers[1], "call 2 hold");
  await_answer(job->workers[2], "holding", "OK 1");
  outlast_timeouts(1.25);
  cr_assert_not(process_has_output(job->workers[1]), "%s", process_output(job->workers[1]));
  process_suspend(job->workers[2]);
  ASSERT_HAS(process_read(job->workers[1]), "WORKER_LOST [2]", "worker2", "silent");
  process_kill(job->workers[2]);
}

PROCESS_TEST(silence, a_job_from_a_table_detects_a_silent_peer_before_rank_zero_exists) {
  const char *addresses[] = {port_reserve(), port_reserve(), port_reserve()};
  test_job job = {.size = 3};
  for (int rank = 1; rank < job.size; rank++) {
    job.workers[rank] = worker_new(text(SHORT_TIMEOUT " rank=%d", rank));
    for (int peer = 0; peer < job.size; peer++) {
      ASSERT_OK(ask(job.workers[rank], text("peer worker%d %d %s", peer, peer, addresses[peer])));
    }
    ASSERT_OK(ask(job.workers[rank], "start"));
  }
  expect_silent_peer_lost(&job);
}

PROCESS_TEST(silence, a_job_whose_coordinator_has_gone_detects_a_silent_peer) {
  test_job job = job_start(3, SHORT_TIMEOUT);
  process_kill(job.workers[0]);
  await_answer(job.workers[1], "states", "OK LOST RUNNING RUNNING");
  expect_silent_peer_lost(&job);
}
