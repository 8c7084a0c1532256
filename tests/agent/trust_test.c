/* Who may join a job, and who may call its workers. */
#include <stdio.h>
#include <unistd.h>

#include "tests/support/job.h"

#define SECRET "secret=the-secret-of-the-hosts-that-belong-here"
#define OTHER_SECRET "secret=a-secret-that-only-the-other-host-knows"

PROCESS_TEST(trust, a_folder_of_certificates_gives_the_tenant_and_the_job) {
  issue_worker_certificate("vision", "train", "certs");
  test_job job = job_start(2, "RANKWIRE_CERTS=certs");
  ASSERT_ANSWER(ask(job.workers[1], "call 0 caller"), "OK vision/train/worker/worker1");
  job_work_and_leave(&job);
}

PROCESS_TEST(trust, a_missing_or_unreadable_certificate_is_named) {
  issue_worker_certificate("vision", "train", "certs");
  test_process *worker = worker_new("certs=absent");
  ASSERT_HAS(ask(worker, "create"), "absent");

  ASSERT_OK(ask(worker, "set certs=certs"));
  static const char *const files[] = {"certs/ca.crt", "certs/tls.crt", "certs/tls.key"};
  for (size_t i = 0; i < sizeof files / sizeof files[0]; i++) {
    cr_assert_eq(rename(files[i], "kept"), 0);
    ASSERT_HAS(ask(worker, "create"), files[i]);
    cr_assert_eq(symlink("/dev/null", files[i]), 0);
    ASSERT_HAS(ask(worker, "create"), files[i]);
    cr_assert_eq(rename("kept", files[i]), 0);
  }
  ASSERT_OK(ask(worker, "start"));
  ASSERT_OK(ask(worker, "shutdown"));
}

PROCESS_TEST(trust, another_secret_fails_the_join_and_says_how_to_share_one) {
  test_job job = job_plan(2, SECRET);
  job_add(&job, 0);
  ASSERT_HAS(process_read(job_candidate(&job, 1, OTHER_SECRET)), "UNAUTHENTICATED", job.master,
             "RANKWIRE_SECRET");
  job_complete(&job);
  job_work_and_leave(&job);
}

PROCESS_TEST(trust, another_authority_fails_the_join) {
  issue_worker_certificate("vision", "train", "ours");
  cr_assert_eq(rename("ca", "first-ca"), 0);
  issue_worker_certificate("vision", "train", "theirs");
  test_job job = job_plan(2, "certs=ours");
  job_add(&job, 0);
  ASSERT_HAS(process_read(job_candidate(&job, 1, "certs=theirs")), "UNAUTHENTICATED", "authority");
  job_complete(&job);
  job_work_and_leave(&job);
}

/* A worker elsewhere, whose table says that `address` is its peer "worker0". */
static test_process *outsider(const char *settings, const char *address) {
  test_process *worker = worker_new(text("rank=0 %s", settings));
  ASSERT_OK(ask(worker, text("peer outsider 0 %s", port_reserve())));
  ASSERT_OK(ask(worker, text("peer worker0 1 %s", address)));
  ASSERT_OK(ask(worker, "start"));
  return worker;
}

PROCESS_TEST(trust, another_job_or_tenant_can_neither_join_nor_call) {
  issue_worker_certificate("vision", "train", "ours");
  issue_worker_certificate("vision", "evaluate", "other-job");
  issue_worker_certificate("speech", "train", "other-tenant");
  test_job job = job_plan(2, "certs=ours");
  job_add(&job, 0);
  ASSERT_HAS(process_read(job_candidate(&job, 1, "certs=other-job")), "PERMISSION_DENIED",
             "evaluate", "train");
  ASSERT_HAS(process_read(job_candidate(&job, 1, "certs=other-tenant")), "PERMISSION_DENIED",
             "speech", "vision");
  job_complete(&job);

  const char *address = worker_address(job.workers[0]);
  ASSERT_HAS(ask(outsider("certs=other-job", address), "call worker0 echo"), "PERMISSION_DENIED");
  ASSERT_HAS(ask(outsider("certs=other-tenant", address), "call worker0 echo"),
             "PERMISSION_DENIED");
  job_work_and_leave(&job);
}

PROCESS_TEST(trust, without_tls_a_job_runs_and_warns) {
  test_job job = job_start(2, "RANKWIRE_INSECURE=1");
  job_work_and_leave(&job);
  ASSERT_HAS(process_log(job.workers[1]), "warning", "TLS");
}
