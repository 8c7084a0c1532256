/* That no wait succeeds on what a stopped kernel sent, and that a member's close or departure
 * spares the slower ones, on the test doubles. */
#include "tests/gpu/rings/comm_job.h"

/* Rank 2 gives up on an all-reduce that lacks rank 0, and stops its kernel. */
static void stop_a_kernel(const test_job *job) {
  ALL_ANSWER(job, "12", "launch 0 1", "OK");
  ALL_ANSWER(job, "2", "await 0 0.05", "DEADLINE_EXCEEDED");
  ALL_ANSWER(job, "1", "drain 0", "OK");
}

PROCESS_TEST(health, a_break_reaches_the_members_after_the_root_has_regrouped) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "012", "regroup", "OK 2");
  stop_a_kernel(&job);
  ALL_ANSWER(&job, "1", "await 0", "DEADLINE_EXCEEDED [2]", "rank 2");
  await_prefix(job.workers[0], "counts", "OK created=1 live=1 revoked=1");
  free_last(&job, "012", 0);
}

PROCESS_TEST(health, no_wait_succeeds_while_the_root_cannot_pass_a_break_on) {
  test_job job = comm_job(4, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "312", "0:3,1,2");
  assert_reduces(&job, "312", 0);
  process_suspend(job.workers[3]);
  stop_a_kernel(&job);
  ALL_ANSWER(&job, "1", "await 0 0.2", "DEADLINE_EXCEEDED", "had not confirmed");
  process_resume(job.workers[3]);
  free_last(&job, "123", 0);
}

PROCESS_TEST(health, no_check_succeeds_on_a_member_whose_handlers_are_busy) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT " threads=1");
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "2", "begin 1 spin", "OK");
  await_answer(job.workers[1], "holding", "OK 1");
  stop_a_kernel(&job);
  ALL_ANSWER(&job, "1", "check 0", "DEADLINE_EXCEEDED [2]", "rank 2");
  ALL_ANSWER(&job, "1", "release", "OK");
  free_last(&job, "012", 0);
}

PROCESS_TEST(health, a_wait_succeeds_while_every_members_handlers_are_busy) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT " threads=1");
  set_up(&job, "01", "0");
  for (int rank = 0; rank < job.size; rank++) {
    ASSERT_OK(ask(job.workers[1 - rank], text("begin %d spin", rank)));
    await_answer(job.workers[rank], "holding", "OK 1");
  }
  assert_reduces(&job, "01", 0);
  ALL_ANSWER(&job, "01", "release", "OK");
  free_last(&job, "01", 0);
}

PROCESS_TEST(health, a_member_that_wakes_after_its_loss_trusts_nothing) {
  test_job job = comm_job(3, WITH_REVOKE, SHORT_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "12", "launch 0 1", "OK");
  tell(&job, "1", "await 0");
  process_suspend(job.workers[1]);
  await_prefix(job.workers[2], "counts", "OK created=1 live=1 revoked=1");
  process_resume(job.workers[1]);
  EXPECT(&job, "1", "WORKER_LOST");
  free_last(&job, "012", 0);
}

PROCESS_TEST(health, no_wait_succeeds_once_the_agent_has_shut_down) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "012", "shutdown", "OK");
  ALL_ANSWER(&job, "12", "launch 0 1", "OK");
  ALL_ANSWER(&job, "2", "await 0 0.05", "ring 0");
  ALL_ANSWER(&job, "1", "drain 0", "OK nan");
  ALL_ANSWER(&job, "1", "await 0", "FAILED_PRECONDITION", "the agent has stopped");
  free_last(&job, "012", 0);
}

/* The sender's message needs no receiver yet, so it finishes first. */
static test_job send_first(const char *sender, int receiver, const char *settings) {
  test_job job = comm_job(2, WITH_REVOKE, settings);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, sender, text("transmit 0 7 %d", receiver), "OK");
  return job;
}

static void receive_after_a_close(const char *sender, const char *receiver) {
  test_job job = send_first(sender, *receiver - '0', LONG_TIMEOUT);
  free_last(&job, sender, 0);
  /* These follow the message about the close. */
  ALL_ANSWER(&job, sender, "call 0 echo x", "OK x");
  ALL_ANSWER(&job, "0", "call 1 echo x", "OK x");
  ALL_ANSWER(&job, receiver, text("receive 0 0 %s", sender), "OK 7");
  free_last(&job, receiver, 0);
}

PROCESS_TEST(health, a_receive_outlasts_the_roots_close) { receive_after_a_close("0", "1"); }
PROCESS_TEST(health, a_receive_outlasts_another_members_close) { receive_after_a_close("1", "0"); }

PROCESS_TEST(health, a_close_keeps_its_handle_for_a_member_slower_than_the_heartbeat_timeout) {
  test_job job = send_first("0", 1, SHORT_TIMEOUT);
  ALL_ANSWER(&job, "01", "fault one_host", "OK");
  ALL_ANSWER(&job, "0", "free 0", "OK");
  ALL_ANSWER(&job, "0", "counts", "live=1 revoked=0 aborted=0");
  ALL_ANSWER(&job, "1", "receive 0 0 0", "OK 7");
  free_last(&job, "1", 0);
  await_answer(job.workers[0], "counts", "OK created=1 live=0 revoked=0 aborted=0");
  ASSERT_QUIET(job.workers[0]);
}

PROCESS_TEST(health, a_receive_outlasts_the_departure_of_a_root_that_sent) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "120", "0:1,2,0");
  ALL_ANSWER(&job, "1", "transmit 0 7 1", "OK");
  ALL_ANSWER(&job, "1", "leave", "OK");
  ALL_ANSWER(&job, "1", "hold 0", "FAILED_PRECONDITION", "has left");
  free_last(&job, "1", 0);
  ALL_ANSWER(&job, "1", "destroy", "OK");
  await_answer(job.workers[2], "states", "OK RUNNING COMPLETED RUNNING");
  ALL_ANSWER(&job, "2", "receive 0 0 0", "OK 7");
  free_last(&job, "02", 0);
}

PROCESS_TEST(health, a_departure_that_has_to_abort_fails_the_receive) {
  test_job job = send_first("1", 0, SHORT_TIMEOUT);
  ALL_ANSWER(&job, "01", "fault one_host", "OK");
  ALL_ANSWER(&job, "1", "leave", "OK");
  ALL_ANSWER(&job, "0", "receive 0 0 1", "UNAVAILABLE");
  free_last(&job, "01", 0);
}
