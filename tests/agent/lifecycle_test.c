/* Forking, and starting again. */
#include "tests/support/job.h"

/* A fork while another thread allocates can deadlock the child inside the sanitizer's allocator,
 * so under it the calls in flight are only those that wait. It also makes a cycle several times
 * slower, and needs only one to find a leak of memory. */
#ifdef __SANITIZE_ADDRESS__
enum { BUSY_FORKS = 0, CYCLES = 100 };
#else
enum { BUSY_FORKS = 20, CYCLES = 1000 };
#endif

PROCESS_TEST(lifecycle, a_fork_with_calls_in_flight_harms_neither_parent_nor_child) {
  test_job job = job_start(2, LONG_TIMEOUT);
  for (int rank = 0; rank < job.size; rank++) {
    ASSERT_OK(ask(job.workers[rank], text("begin %d hold", 1 - rank)));
    await_answer(job.workers[rank], text("call %d held", 1 - rank), "OK 1");
  }
  job_tell_all(&job, "fork-and-use");
  job_expect_all(&job, "OK");

  ASSERT_OK(ask(job.workers[0], "traffic 1"));
  for (int i = 0; i < BUSY_FORKS; i++) {
    job_tell_all(&job, "fork-and-use");
    job_expect_all(&job, "OK");
  }
  ASSERT_OK(ask(job.workers[0], "quiet"));

  job_tell_all(&job, "release");
  job_expect_all(&job, "OK");
  job_tell_all(&job, "result");
  job_expect_all(&job, "OK released");
  job_work_and_leave(&job);
}

PROCESS_TEST(lifecycle, a_job_starts_again_at_one_address_and_then_in_forked_children) {
  const char *master = port_reserve();
  test_job job = {.size = 2};
  for (int rank = 0; rank < job.size; rank++) {
    job.workers[rank] = worker_new(text("rank=%d world_size=2 master=%s", rank, master));
  }
  job_tell_all(&job, "cycles 10");
  job_tell_all(&job, "fork-and-cycle");
  job_tell_all(&job, "cycles 1");
  for (int i = 0; i < 3; i++) {
    job_expect_all(&job, "OK");
  }
}

PROCESS_TEST(lifecycle, a_job_starts_again_under_the_launcher) {
  test_process *launcher = RANKWIRE("run", "-n", "3", "--", worker_binary(), "cycles 5");
  cr_assert_eq(process_finish(launcher), 0, "%s", process_output(launcher));
}

PROCESS_TEST(lifecycle, a_thousand_cycles_leak_no_thread_or_descriptor) {
  test_process *worker = worker_new("listen=127.0.0.1");
  /* gRPC keeps a few descriptors for good, and its threads linger for a moment. */
  ASSERT_OK(ask(worker, "cycles 1"));
  int threads = process_count(worker, "task");
  int descriptors = process_count(worker, "fd");
  for (int i = 0; i < 10; i++) {
    ASSERT_OK(ask(worker, text("cycles %d", CYCLES / 10)));
  }
  WAIT_UNTIL(process_count(worker, "task") <= threads && process_count(worker, "fd") <= descriptors,
             text("%d threads and %d descriptors, not %d and %d", threads, descriptors,
                  process_count(worker, "task"), process_count(worker, "fd"))) {}
  ASSERT_QUIET(worker);
}
