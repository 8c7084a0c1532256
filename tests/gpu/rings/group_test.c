/* Communicators of named groups, on the test doubles. */
#include "tests/gpu/rings/comm_job.h"

PROCESS_TEST(group, a_ring_breaks_only_at_a_loss_in_its_group_and_is_renewed_with_that) {
  static const char *const groups[] = {"a", "b", "a", "b"};
  test_job job = job_plan(4, LONG_TIMEOUT);
  worker_use_binary("tests/gpu/rings/comm_worker_on_doubles");
  for (int rank = 0; rank < job.size; rank++) {
    job.workers[rank] = job_candidate(&job, rank, text("RANKWIRE_GROUP=%s", groups[rank]));
  }
  job_complete(&job);
  /* Rings of the job and of the groups may have the same id. */
  set_up(&job, "02", "0:0,2");
  free_last(&job, "02", 0);
  ALL_ANSWER(&job, "0123", "use-group", "OK");
  set_up(&job, "02", "0");
  set_up(&job, "13", "0");
  set_up(&job, "20", "1:1,0@1");
  assert_reduces(&job, "13", 0);

  ALL_ANSWER(&job, "3", "launch 0 1", "OK");
  process_kill(job.workers[1]);
  ALL_ANSWER(&job, "3", "await 0", "WORKER_LOST [0]", "worker \"b0\" (rank 0)");
  await_prefix(job.workers[0], "call b0 echo", "WORKER_LOST");
  assert_reduces(&job, "02", 0);
  set_up(&job, "02", "2");

  /* The replacement has no rank in its group until that regroups. */
  job.workers[1] =
      worker_new(text("rank=1 world_size=4 master=%s RANKWIRE_GROUP=b " LONG_TIMEOUT, job.master));
  ALL_ANSWER(&job, "1", "join-running", "OK");
  ALL_ANSWER(&job, "1", "use-group", "OK");
  ALL_ANSWER(&job, "1", "comm 0 0 0.05", "DEADLINE_EXCEEDED",
             "waiting for a regroup in group \"b\"");
  ALL_ANSWER(&job, "3", "renew 0", "WORKER_LOST [0]", "in group \"b\"");
  tell(&job, "1", "comm 0 0");
  ALL_ANSWER(&job, "3", "regroup", "OK 2");
  ALL_ANSWER(&job, "3", "renew 0", "OK 1 of 2");
  EXPECT(&job, "1", "OK 0 of 2");
  assert_reduces(&job, "13", 0);

  process_kill(job.workers[1]);
  await_prefix(job.workers[3], "check 0", "WORKER_LOST");
  ALL_ANSWER(&job, "3", "regroup", "OK 3");
  ALL_ANSWER(&job, "3", "renew 0", "OK 0 of 1");
  assert_reduces(&job, "3", 0);
  assert_reduces(&job, "20", 1);
  ALL_ANSWER(&job, "02", "counts", "revoked=0 aborted=0");
  ALL_ANSWER(&job, "02", "free 1", "OK");
  ALL_ANSWER(&job, "02", "free 2", "OK");
  free_last(&job, "023", 0);
  ALL_ANSWER(&job, "023", "shutdown", "OK");
}
