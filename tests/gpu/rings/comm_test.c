/* Setting up, using, renewing and destroying communicators, on the test doubles. */
#include "tests/gpu/rings/comm_job.h"

PROCESS_TEST(comm, a_ring_is_ready_on_all_reduces_and_ends_without_an_abort) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  assert_reduces(&job, "012", 0);
  assert_reduces(&job, "210", 0);
  ALL_ANSWER(&job, "012", "free 0", "OK");
  ALL_ANSWER(&job, "012", "counts", "created=1 live=0 revoked=0 aborted=0");
  job_work_and_leave(&job);
  for (int rank = 0; rank < job.size; rank++) {
    ASSERT_QUIET(job.workers[rank]);
  }
}

PROCESS_TEST(comm, places_follow_the_rings_order_and_a_ring_may_have_one_member) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "20", "1:2,0@0");
  set_up(&job, "1", "1:1");
  assert_reduces(&job, "20", 1);
  assert_reduces(&job, "1", 1);
  free_last(&job, "012", 1);
}

PROCESS_TEST(comm, the_default_device_is_paddles_or_the_local_rank_modulo_the_devices) {
  static const char *const cases[][2] = {{"", "0"},
                                         {"RANKWIRE_LOCAL_RANK=3 CUDA_DOUBLE_DEVICES=4", "3"},
                                         {"RANKWIRE_LOCAL_RANK=5", "1"},
                                         {"FLAGS_selected_gpus=2,3 CUDA_DOUBLE_DEVICES=4", "2"},
                                         {"FLAGS_selected_gpus=0 RANKWIRE_LOCAL_RANK=1", "1"}};
  for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
    test_job job = comm_job(1, WITH_REVOKE, cases[i][0]);
    ASSERT_ANSWER(ask(job.workers[0], "comm 0 -1"), text("OK 0 of 1 on %s", cases[i][1]));
    free_last(&job, "0", 0);
  }
}

PROCESS_TEST(comm, the_default_device_stays_through_a_regroup_that_changes_the_rank) {
  test_job job = job_plan(3, LONG_TIMEOUT " CUDA_DOUBLE_DEVICES=4");
  worker_use_binary("tests/gpu/rings/comm_worker_on_doubles");
  job.workers[1] = job_candidate(&job, 1, "");
  job.workers[2] = job_candidate(&job, 2, "RANKWIRE_LOCAL_RANK=2");
  job_complete(&job);
  ALL_ANSWER(&job, "1", "comm 0:1 -1", "OK 0 of 1 on 0");
  ALL_ANSWER(&job, "2", "comm 0:2 -1", "OK 0 of 1 on 2");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "02", "regroup", "OK 2");
  ALL_ANSWER(&job, "2", "renew 0", "OK 0 of 1 on 2");
  ALL_ANSWER(&job, "2", "comm 1:1 -1", "OK 0 of 1 on 2");
  ALL_ANSWER(&job, "2", "free 1", "OK");
  free_last(&job, "2", 0);
}

PROCESS_TEST(comm, an_nccl_that_cannot_abort_safely_is_refused_on_all) {
  test_job job = job_plan(2, LONG_TIMEOUT);
  worker_use_binary("tests/gpu/rings/comm_worker_on_doubles");
  job.workers[1] = job_candidate(&job, 1, "NCCL_DOUBLE_VERSION=22606");
  job_complete(&job);
  ALL_ANSWER(&job, "01", "comm 0 0", "FAILED_PRECONDITION", "NCCL 2.26.6", "2.27 or later");
  ALL_ANSWER(&job, "01", "counts", "created=0");
}

PROCESS_TEST(comm, threads_set_up_rings_in_different_orders) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  for (int ring = 0; ring < 3; ring++) {
    ASSERT_OK(ask(job.workers[0], text("aside comm %d@%d 0", ring, ring % 2)));
    ASSERT_OK(ask(job.workers[1], text("aside comm %d@%d 0", 2 - ring, ring % 2)));
  }
  for (int ring = 0; ring < 3; ring++) {
    ALL_ANSWER(&job, "01", "outcome", "OK ", " of 2");
  }
  for (int ring = 0; ring < 3; ring++) {
    assert_reduces(&job, "01", ring);
    ALL_ANSWER(&job, "01", text("free %d", ring), "OK");
  }
}

PROCESS_TEST(comm, threads_take_turns_with_the_handle) {
  enum { THREADS = 8 };
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "01", "hold 0", "OK");
  for (int i = 0; i < THREADS; i++) {
    ALL_ANSWER(&job, "01", "aside launch 0 3", "OK");
  }
  ALL_ANSWER(&job, "01", "busy", "OK yes");
  ALL_ANSWER(&job, "01", "give-back 0", "OK");
  for (int i = 0; i < THREADS; i++) {
    ALL_ANSWER(&job, "01", "outcome", "OK");
  }
  ALL_ANSWER(&job, "01", "await 0", "OK 6");
  free_last(&job, "01", 0);
}

static void assert_can_try_again(const test_job *job) {
  ALL_ANSWER(job, "012", "fault none", "OK");
  set_up(job, "012", "0");
  assert_reduces(job, "012", 0);
  free_last(job, "012", 0);
}

PROCESS_TEST(comm, one_bad_device_fails_all_by_name) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  tell(&job, "01", "comm 0 0");
  ALL_ANSWER(&job, "2", "comm 0 9", "INVALID_ARGUMENT", "no CUDA device 9");
  EXPECT(&job, "01", "[2]", "rank 2", "no CUDA device 9");
  tell(&job, "12", "comm 0 0");
  ALL_ANSWER(&job, "0", "comm 0 9", "INVALID_ARGUMENT", "no CUDA device 9");
  EXPECT(&job, "12", "[0]", "rank 0", "no CUDA device 9");
  assert_can_try_again(&job);
}

PROCESS_TEST(comm, one_failed_initialization_fails_all_by_name) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "1", "fault init_fails", "OK");
  tell(&job, "012", "comm 0 0");
  EXPECT(&job, "1", "UNAVAILABLE", "NCCL");
  EXPECT(&job, "02", "[1]", "rank 1", "NCCL");
  assert_can_try_again(&job);
}

/* Until the root has heard from the patient member, the timeout rightly names that one too. */
static void time_out_beside(const char *patient, int impatient, const char *absent) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  tell(&job, patient, "comm 0 0");
  await_prefix(job.workers[impatient], "comm 0 0 0.2", text("DEADLINE_EXCEEDED [%s]", absent));
  tell(&job, text("%d%s", impatient, absent), "comm 0 0");
  EXPECT(&job, "012", "OK ", " of 3");
  assert_reduces(&job, "012", 0);
  free_last(&job, "012", 0);
}

PROCESS_TEST(comm, an_absent_member_is_named_by_the_roots_timeout) { time_out_beside("1", 0, "2"); }
PROCESS_TEST(comm, an_absent_member_is_named_by_anothers_timeout) { time_out_beside("0", 1, "2"); }
PROCESS_TEST(comm, an_absent_root_is_named_by_the_timeout) { time_out_beside("1", 2, "0"); }

static void time_out_together(const char *present, const char *absent) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, present, "comm 0 0 0.2", "DEADLINE_EXCEEDED [");
  for (; *present != '\0'; present++) {
    await_prefix(job.workers[*present - '0'], "comm 0 0 0.2",
                 text("DEADLINE_EXCEEDED [%s]", absent));
  }
  assert_can_try_again(&job);
}

PROCESS_TEST(comm, members_that_gave_up_are_not_named) { time_out_together("01", "2"); }
PROCESS_TEST(comm, members_that_gave_up_on_the_root_are_not_named) { time_out_together("12", "0"); }

PROCESS_TEST(comm, one_timeout_in_an_initialization_that_hangs_ends_it_for_all) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "2", "fault init_hangs", "OK");
  tell(&job, "01", "comm 0 0");
  const char *answer = NULL;
  WAIT_UNTIL(strstr(answer = ask(job.workers[2], "comm 0 0 1"), "had not begun") == NULL,
             "the other members to begin") {}
  ASSERT_HAS(answer, "DEADLINE_EXCEEDED");
  EXPECT(&job, "01", "DEADLINE_EXCEEDED", "initialization; run with NCCL_DEBUG=INFO");
  assert_can_try_again(&job);
}

static void kill_in_initialization(const char *ring) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  ALL_ANSWER(&job, "2", "fault init_hangs", "OK");
  ALL_ANSWER(&job, "012", text("aside comm %s 0", ring), "OK");
  for (int rank = 0; rank < job.size; rank++) {
    await_prefix(job.workers[rank], "counts", "OK created=1");
  }
  process_kill(job.workers[2]);
  ALL_ANSWER(&job, "01", "outcome", "WORKER_LOST [2]", "worker2");
  ALL_ANSWER(&job, "01", "regroup", "OK 2");
  set_up(&job, "01", "0");
  assert_reduces(&job, "01", 0);
  free_last(&job, "01", 0);
}

PROCESS_TEST(comm, a_death_in_initialization_is_named) { kill_in_initialization("0"); }
PROCESS_TEST(comm, the_roots_death_in_initialization_is_named) { kill_in_initialization("0@2"); }

PROCESS_TEST(comm, a_death_before_initialization_is_named) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  tell(&job, "01", "comm 0 0");
  process_kill(job.workers[2]);
  EXPECT(&job, "01", "WORKER_LOST [2]", "worker2");
  ALL_ANSWER(&job, "01", "counts", "live=0");
}

static bool regroups_to_three(const test_job *job) {
  ALL_ANSWER(job, "02", "regroup", "OK");
  return strcmp(ask(job->workers[0], "states"), "OK RUNNING RUNNING RUNNING") == 0;
}

PROCESS_TEST(comm, a_ring_of_the_whole_job_renews_without_the_lost_and_with_the_new) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "02", "reduce 0 1", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "02", "renew 0", "WORKER_LOST [1]");
  ALL_ANSWER(&job, "02", "regroup", "OK 2");
  ALL_ANSWER(&job, "02", "check 0", "WORKER_LOST");
  tell(&job, "02", "renew 0");
  EXPECT(&job, "0", "OK 0 of 2");
  EXPECT(&job, "2", "OK 1 of 2");
  assert_reduces(&job, "02", 0);

  job.workers[1] = worker_new(text(LONG_TIMEOUT " name=spare coordinator=%s", job.master));
  tell(&job, "1", "join-running");
  WAIT_UNTIL(regroups_to_three(&job), "the spare to be let in") {}
  EXPECT(&job, "1", "OK");
  tell(&job, "02", "renew 0");
  tell(&job, "1", "comm 0 0");
  EXPECT(&job, "012", "OK ", " of 3");
  assert_reduces(&job, "012", 0);
  free_last(&job, "012", 0);
}

PROCESS_TEST(comm, a_subset_renews_by_name_though_its_root_is_lost_and_ranks_shift) {
  test_job job = comm_job(4, WITHOUT_REVOKE, LONG_TIMEOUT);
  set_up(&job, "312", "0:3,1,2@1");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "023", "regroup", "OK 2");
  tell(&job, "32", "renew 0");
  EXPECT(&job, "3", "OK 0 of 2");
  EXPECT(&job, "2", "OK 1 of 2");
  assert_reduces(&job, "23", 0);
  process_kill(job.workers[3]);
  await_prefix(job.workers[2], "check 0", "WORKER_LOST");
  ALL_ANSWER(&job, "2", "check 0", "[2]", "worker3");
  free_last(&job, "2", 0);
}

PROCESS_TEST(comm, a_sound_ring_renews_again_and_again) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  for (int i = 0; i < 5; i++) {
    ALL_ANSWER(&job, "012", "renew 0", "OK ", " of 3");
    assert_reduces(&job, "012", 0);
  }
  free_last(&job, "012", 0);
}

PROCESS_TEST(comm, members_meet_again_after_a_renewal_that_one_tried_alone) {
  test_job job = comm_job(3, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "012", "0");
  ALL_ANSWER(&job, "0", "renew 0 0.1", "DEADLINE_EXCEEDED [1,2]");
  ALL_ANSWER(&job, "2", "renew 0 0.1", "DEADLINE_EXCEEDED [");
  ALL_ANSWER(&job, "012", "renew 0", "OK ", " of 3");
  assert_reduces(&job, "012", 0);
  free_last(&job, "012", 0);
}

PROCESS_TEST(comm, destroy_gives_up_on_a_finalization_that_hangs) {
  test_job job = comm_job(1, WITH_REVOKE, SHORT_TIMEOUT);
  set_up(&job, "0", "0");
  ALL_ANSWER(&job, "0", "fault finalize_hangs", "OK");
  free_last(&job, "0", 0);
}

PROCESS_TEST(comm, destroy_lets_started_work_finish) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "launch 0 1", "OK");
  tell(&job, "0", "free 0");
  ALL_ANSWER(&job, "1", "reduce 0 2", "OK 3");
  EXPECT(&job, "0", "OK");
  free_last(&job, "1", 0);
}

PROCESS_TEST(comm, destroy_gives_up_on_work_that_no_peer_joins) {
  test_job job = comm_job(2, WITH_REVOKE, SHORT_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "launch 0 1", "OK");
  free_last(&job, "0", 0);
  free_last(&job, "1", 0);
}

PROCESS_TEST(comm, destroy_returns_when_the_peer_that_it_waits_for_dies) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "0", "launch 0 1", "OK");
  ALL_ANSWER(&job, "0", "aside free 0", "OK");
  ALL_ANSWER(&job, "0", "call 1 echo x", "OK x");
  ALL_ANSWER(&job, "0", "busy", "OK yes");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "0", "outcome", "OK");
  ALL_ANSWER(&job, "0", "counts", "live=0");
}

PROCESS_TEST(comm, a_sum_still_on_its_stream_makes_a_round_trip_in_a_call) {
  test_job job = comm_job(2, WITH_REVOKE, LONG_TIMEOUT);
  set_up(&job, "01", "0");
  ALL_ANSWER(&job, "01", "comm 1 1", "OK ", "on 1");
  ALL_ANSWER(&job, "01", "launch 0 21", "OK");
  ALL_ANSWER(&job, "01", "sum 0", "OK 0");
  tell(&job, "0", "echo-output 0 1 1");
  tell(&job, "1", "echo-output 0 1 0");
  EXPECT(&job, "01", "OK");
  ALL_ANSWER(&job, "01", "sum 1", "OK 42");
  ALL_ANSWER(&job, "01", "free 1", "OK");
  free_last(&job, "01", 0);
}
