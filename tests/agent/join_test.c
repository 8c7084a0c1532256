/* How workers find each other. */
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/job.h"

PROCESS_TEST(join, workers_share_one_table_and_call_by_name_and_rank) {
  test_job job = job_plan(3, "");
  job.workers[1] = job_candidate(&job, 1, "name=trainer");
  job_complete(&job);

  job_tell_all(&job, "table");
  const char *table = process_read(job.workers[0]);
  ASSERT_ANSWER(process_read(job.workers[1]), table);
  ASSERT_ANSWER(process_read(job.workers[2]), table);
  ASSERT_ANSWER(table, text("OK worker0@%s trainer@%s worker2@%s", worker_address(job.workers[0]),
                            worker_address(job.workers[1]), worker_address(job.workers[2])));
  ASSERT_HAS(table, "trainer@127.0.0.1:");
  ASSERT_ANSWER(ask(job.workers[2], "states"), "OK RUNNING RUNNING RUNNING");

  ASSERT_ANSWER(ask(job.workers[0], "call trainer whoami"), "OK trainer");
  ASSERT_ANSWER(ask(job.workers[1], "call 2 whoami"), "OK worker2");
  ASSERT_ANSWER(ask(job.workers[2], "call 2 whoami"), "OK worker2");
  ASSERT_ANSWER(ask(job.workers[1], "call 0 caller"), "OK default/default/worker/trainer");
  job_work_and_leave(&job);
  for (int rank = 0; rank < job.size; rank++) {
    cr_assert_eq(process_finish(job.workers[rank]), 0);
    ASSERT_QUIET(job.workers[rank]);
  }
}

PROCESS_TEST(join, a_world_of_one_needs_no_settings) {
  test_process *worker = worker_new("");
  ASSERT_OK(ask(worker, "start"));
  ASSERT_ANSWER(ask(worker, "call 0 whoami"), "OK worker0");
  ASSERT_OK(ask(worker, "shutdown"));
}

PROCESS_TEST(join, the_launcher_hosts_the_coordinator) {
  test_process *launcher =
      RANKWIRE("run", "-n", "3", "--", worker_binary(), "start", "call worker2 caller", "shutdown");
  cr_assert_eq(process_finish(launcher), 0);
  ASSERT_HAS(process_output(launcher), "[0] OK default/default/worker/worker0\n",
             "[1] OK default/default/worker/worker1\n", "[2] OK default/default/worker/worker2\n");
}

PROCESS_TEST(join, a_job_runs_on_ipv6_loopback) {
  test_job job = {.size = 2, .master = port_reserve_ipv6(), .settings = ""};
  if (job.master == NULL) {
    cr_skip_test("this host has no IPv6 loopback");
  }
  job_complete(&job);
  ASSERT_HAS(worker_address(job.workers[1]), "[::1]:");
  job_work_and_leave(&job);
}

/* They also race to create the secret's file. */
PROCESS_TEST(join, sixty_four_workers_start_at_once_and_half_before_the_coordinator) {
  test_job job = job_plan(64, LONG_TIMEOUT " threads=2");
  for (int rank = 0; rank < job.size; rank++) {
    job.workers[rank] = process_start((const char *[]){
        worker_binary(),
        text("set rank=%d world_size=64 master=%s %s", rank, job.master, job.settings), NULL});
  }
  job_expect_all(&job, "OK");
  for (int rank = 32; rank < 64; rank++) {
    process_tell(job.workers[rank], "create");
    process_tell(job.workers[rank], "start");
  }
  for (int rank = 32; rank < 64; rank++) {
    ASSERT_OK(process_read(job.workers[rank]));
  }
  for (int rank = 31; rank >= 0; rank--) {
    process_tell(job.workers[rank], "start");
  }
  job_expect_all(&job, "OK");
  job_work_and_leave(&job);
}

PROCESS_TEST(join, a_slow_joiner_is_uninited_and_the_others_log_whom_they_wait_for) {
  test_job job = job_plan(3, "heartbeat_timeout=1.5");
  job_add(&job, 0);
  job_add(&job, 1);
  /* The first such line comes after 2 s, which is past the heartbeat timeout. */
  await_log(job.workers[0], "rank 2");
  await_log(job.workers[1], "rank 2");
  ASSERT_QUIET(job.workers[0]);
  job_await_state(&job, 2, "UNINITED");
  job_complete(&job);
  job_work_and_leave(&job);
}

PROCESS_TEST(join, the_timeout_of_a_worker_names_the_ranks_that_never_started) {
  test_job job = job_plan(4, "");
  job_add(&job, 0);
  job_await_state(&job, 0, "RUNNING");
  test_process *impatient = job_candidate(&job, 2, "join_timeout=2");
  ASSERT_HAS(process_read(impatient), "DEADLINE_EXCEEDED [1,3]", "1, 3", job.master);
  process_kill(job.workers[0]);
}

PROCESS_TEST(join, when_rank_zero_times_out_everyone_learns_who_never_started) {
  test_job job = job_plan(3, "");
  job_add(&job, 1);
  job.workers[0] = job_candidate(&job, 0, "join_timeout=3");
  ASSERT_HAS(process_read(job.workers[0]), "DEADLINE_EXCEEDED [2]", "rank 2");
  cr_assert_eq(process_finish(job.workers[0]), 0);
  ASSERT_HAS(process_read(job.workers[1]), "rank 2");
}

PROCESS_TEST(join, a_coordinator_that_never_starts_is_named) {
  test_job job = job_plan(2, "join_timeout=0.3");
  ASSERT_HAS(process_read(job_candidate(&job, 1, "")), "DEADLINE_EXCEEDED", job.master, "rank 0");
}

PROCESS_TEST(join, proxy_variables_are_ignored) {
  int proxy = -1;
  const char *url = text("http://%s", port_occupy(&proxy));
  const char *const names[] = {"http_proxy", "https_proxy", "grpc_proxy", "HTTPS_PROXY"};
  for (size_t i = 0; i < sizeof names / sizeof names[0]; i++) {
    setenv(names[i], url, 1);
  }
  test_job job = job_start(2, "");
  job_await_state(&job, 1, "RUNNING");
  job_work_and_leave(&job);
  cr_assert_not(port_was_dialled(proxy));
}

static void send_junk(const char *address) {
  static const char *const junk[] = {
      "",
      "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
      "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
      "\x16\x03\x01\x01\x05 the start of a TLS record",
      "\xff\xfe\xfd\xfc\xfb\xfa\xf9\xf8",
  };
  for (size_t i = 0; i < 50; i++) {
    int fd = port_connect(address);
    const char *piece = junk[i % (sizeof junk / sizeof junk[0])];
    cr_assert_eq(send(fd, piece, strlen(piece), MSG_NOSIGNAL), (ssize_t)strlen(piece));
    close(fd);
  }
  /* These stay open, and silent, until the test ends. */
  for (int i = 0; i < 20; i++) {
    (void)port_connect(address);
  }
}

PROCESS_TEST(join, junk_and_silent_connections_leave_the_job_and_its_log_alone) {
  test_job job = job_plan(2, "");
  job_add(&job, 0);
  job_await_state(&job, 0, "RUNNING");
  send_junk(job.master);
  job_complete(&job);
  ASSERT_OK(ask(job.workers[0], "traffic 1"));
  send_junk(job.master);
  send_junk(worker_address(job.workers[1]));
  ASSERT_OK(ask(job.workers[0], "quiet"));
  job_work_and_leave(&job);

  cr_assert_eq(process_finish(job.workers[0]), 0);
  cr_assert_eq(process_finish(job.workers[1]), 0);
  ASSERT_QUIET(job.workers[1]);
  ASSERT_QUIET(job.workers[0]);
}
