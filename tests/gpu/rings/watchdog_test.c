/* What breaks a communicator, and that threads blocked on it return, on the test doubles. */
#include "tests/gpu/rings/comm_job.h"

/* Rank 0 blocks in rw_comm_wait and rank 1 in the driver, for an all-reduce that lacks rank 2. */
static test_job blocked_job(nccl_kind kind, const char *settings) {
  test_job job = comm_job(3, kind, settings);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "01", "launch 0 1", "OK");
  ALL_ANSWER(&job, "0", "aside await 0", "OK");
  ALL_ANSWER(&job, "1", "aside synchronize 0", "OK");
  ALL_ANSWER(&job, "01", "call 2 echo x", "OK x");
  ALL_ANSWER(&job, "01", "busy", "OK yes");
  return job;
}

static void assert_freed_by_the_loss(const test_job *job, nccl_kind kind) {
  ALL_ANSWER(job, "01", "outcome", "WORKER_LOST [2]", "worker2", "ring 0");
  ALL_ANSWER(job, "01", "synchronize 0", "WORKER_LOST [2]");
  ALL_ANSWER(job, "01", "hold 0", "WORKER_LOST [2]");
  for (int rank = 0; rank < 2; rank++) {
    await_answer(job->workers[rank], "counts",
                 kind == WITH_REVOKE ? "OK created=1 live=1 revoked=1 aborted=0"
                                     : "OK created=1 live=0 revoked=0 aborted=1");
  }
  free_last(job, "01", 0);
}

static void lose_by_a_kill(nccl_kind kind) {
  test_job job = blocked_job(kind, LONG_TIMEOUT);
  process_kill(job.workers[2]);
  assert_freed_by_the_loss(&job, kind);
}

static void lose_by_a_freeze(nccl_kind kind) {
  test_job job = blocked_job(kind, SHORT_TIMEOUT);
  process_suspend(job.workers[2]);
  assert_freed_by_the_loss(&job, kind);
  process_kill(job.workers[2]);
}

PROCESS_TEST(watchdog, a_kill_frees_blocked_threads) { lose_by_a_kill(WITH_REVOKE); }
PROCESS_TEST(watchdog, a_kill_frees_them_without_revoke) { lose_by_a_kill(WITHOUT_REVOKE); }
PROCESS_TEST(watchdog, a_freeze_frees_blocked_threads) { lose_by_a_freeze(WITH_REVOKE); }
PROCESS_TEST(watchdog, a_freeze_frees_them_without_revoke) { lose_by_a_freeze(WITHOUT_REVOKE); }

PROCESS_TEST(watchdog, a_slow_member_is_waited_for) {
  test_job job = blocked_job(WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "2", "reduce 0 5", "OK 7");
  ALL_ANSWER(&job, "01", "outcome", "OK 7");
  free_last(&job, "012", 0);
}

PROCESS_TEST(watchdog, the_death_of_the_coordinators_host_frees_blocked_threads) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "12", "launch 0 1", "OK");
  tell(&job, "12", "synchronize 0");
  process_kill(job.workers[0]);
  EXPECT(&job, "12", "WORKER_LOST [0]", "worker0");
  free_last(&job, "12", 0);
}

PROCESS_TEST(watchdog, a_member_that_leaves_frees_blocked_threads) {
  test_job job = blocked_job(WITH_REVOKE, SHORT_TIMEOUT);
  ALL_ANSWER(&job, "2", "leave", "OK");
  ALL_ANSWER(&job, "01", "outcome", "UNAVAILABLE [2]", "worker2", "left");
  free_last(&job, "012", 0);
}

static test_job lose_while_held(nccl_kind kind) {
  test_job job = comm_job(2, kind, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "launch 0 1", "OK");
  ALL_ANSWER(&job, "0", "hold 0", "OK");
  ALL_ANSWER(&job, "0", "aside synchronize 0", "OK");
  ALL_ANSWER(&job, "0", "aside hold 0", "OK");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "0", "outcome", "WORKER_LOST [1]");
  return job;
}

PROCESS_TEST(watchdog, a_held_handle_is_revoked_and_not_aborted) {
  test_job job = lose_while_held(WITH_REVOKE);
  ALL_ANSWER(&job, "0", "outcome", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "0", "counts", "live=1 revoked=1 aborted=0");
  ALL_ANSWER(&job, "0", "give-back 0", "WORKER_LOST [1]");
  free_last(&job, "0", 0);
}

PROCESS_TEST(watchdog, without_revoke_the_abort_waits_for_the_release) {
  test_job job = lose_while_held(WITHOUT_REVOKE);
  for (int i = 0; i < 50; i++) {
    ALL_ANSWER(&job, "0", "counts", "live=1 revoked=0 aborted=0");
  }
  ALL_ANSWER(&job, "0", "give-back 0", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "0", "outcome", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "0", "counts", "aborted=1");
  free_last(&job, "0", 0);
}

PROCESS_TEST(watchdog, a_release_that_waits_for_nccl_returns_on_a_loss) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "fault launch_hangs", "OK");
  ALL_ANSWER(&job, "0", "aside launch 0 1", "OK");
  ALL_ANSWER(&job, "0", "call 1 echo x", "OK x");
  ALL_ANSWER(&job, "0", "busy", "OK yes");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "0", "outcome", "WORKER_LOST [1]");
  free_last(&job, "0", 0);
}

PROCESS_TEST(watchdog, a_handle_that_was_revoked_in_a_call_is_never_touched_again) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "fault launch_hangs", "OK");
  ALL_ANSWER(&job, "0", "launch-and-hold 0 1", "OK");
  process_kill(job.workers[1]);
  await_answer(job.workers[0], "counts", "OK created=1 live=1 revoked=1 aborted=0");
  ALL_ANSWER(&job, "0", "give-back 0", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "0", "free 0", "OK");
  ALL_ANSWER(&job, "0", "counts", "live=1");
}

PROCESS_TEST(watchdog, a_member_that_destroys_its_communicator_frees_blocked_threads) {
  test_job job = blocked_job(WITH_REVOKE, SHORT_TIMEOUT);
  free_last(&job, "2", 0);
  ALL_ANSWER(&job, "01", "outcome", "UNAVAILABLE [2]", "rank 2", "destroyed");
  free_last(&job, "01", 0);
}

static void assert_renews(const test_job *job) {
  ALL_ANSWER(job, "012", "fault none", "OK");
  ALL_ANSWER(job, "012", "renew 0", "OK ", " of 3");
  assert_reduces(job, "012", 0);
  free_last(job, "012", 0);
}

PROCESS_TEST(watchdog, an_asynchronous_error_on_an_idle_member_breaks_the_ring_for_all) {
  test_job job = blocked_job(WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "2", "fault async_error", "OK");
  ALL_ANSWER(&job, "01", "outcome", "UNAVAILABLE [2]", "rank 2", "network error");
  ALL_ANSWER(&job, "2", "check 0", "UNAVAILABLE", "network error");
  assert_renews(&job);
}

PROCESS_TEST(watchdog, a_wait_that_times_out_on_one_member_breaks_the_ring_for_all) {
  test_job job = comm_job(3, WITHOUT_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "12", "launch 0 1", "OK");
  tell(&job, "1", "synchronize 0");
  ALL_ANSWER(&job, "2", "await 0 0.05", "DEADLINE_EXCEEDED");
  EXPECT(&job, "1", "DEADLINE_EXCEEDED [2]", "rank 2");
  await_prefix(job.workers[0], "check 0", "DEADLINE_EXCEEDED");
  assert_renews(&job);
}

PROCESS_TEST(watchdog, no_member_trusts_what_a_stopped_kernel_sent) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "12", "launch 0 1", "OK");
  tell(&job, "1", "synchronize 0");
  tell(&job, "2", "await 0 0.05");
  EXPECT(&job, "12", "DEADLINE_EXCEEDED");
  free_last(&job, "012", 0);
}

PROCESS_TEST(watchdog, a_release_that_times_out_breaks_the_ring_for_all) {
  test_job job = blocked_job(WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "2", "fault launch_hangs", "OK");
  ALL_ANSWER(&job, "2", "launch 0 1 0.05", "DEADLINE_EXCEEDED");
  ALL_ANSWER(&job, "01", "outcome", "DEADLINE_EXCEEDED [2]", "rank 2");
  assert_renews(&job);
}

PROCESS_TEST(watchdog, a_ring_outlives_the_loss_of_another_worker_and_the_regroup) {
  test_job job = comm_job(4, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "23", "0:2,3");
  set_up(&job, "12", "1:1,2");
  process_kill(job.workers[1]);
  await_prefix(job.workers[2], "check 1", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "2", "free 1", "OK");
  assert_reduces(&job, "23", 0);
  ALL_ANSWER(&job, "023", "regroup", "OK 2");
  assert_reduces(&job, "23", 0);

  ALL_ANSWER(&job, "2", "launch 0 1", "OK");
  tell(&job, "2", "synchronize 0");
  process_kill(job.workers[3]);
  EXPECT(&job, "2", "WORKER_LOST", "worker3");
  free_last(&job, "2", 0);
}
