/* Starts the jobs of comm_job.h, and checks their workers' answers. */
#include "tests/gpu/rings/comm_job.h"

test_job comm_job(int size, nccl_kind kind, const char *settings) {
  worker_use_binary(kind == WITH_REVOKE ? "tests/gpu/rings/comm_worker_on_doubles"
                                        : "tests/gpu/rings/no_revoke/comm_worker_on_doubles");
  return job_start(size, settings);
}

void tell(const test_job *job, const char *ranks, const char *command) {
  for (; *ranks != '\0'; ranks++) {
    process_tell(job->workers[*ranks - '0'], command);
  }
}

void set_up(const test_job *job, const char *ranks, const char *ring) {
  tell(job, ranks, text("comm %s 0", ring));
  for (size_t place = 0; ranks[place] != '\0'; place++) {
    ASSERT_ANSWER(process_read(job->workers[ranks[place] - '0']),
                  text("OK %zu of %zu on 0", place, strlen(ranks)));
  }
}

void assert_reduces(const test_job *job, const char *ranks, int ring) {
  static const int values[] = {1, 10, 100, 1000};
  int sum = 0;
  for (const char *rank = ranks; *rank != '\0'; rank++) {
    sum += values[*rank - '0'];
    process_tell(job->workers[*rank - '0'], text("reduce %d %d", ring, values[*rank - '0']));
  }
  for (; *ranks != '\0'; ranks++) {
    ASSERT_ANSWER(process_read(job->workers[*ranks - '0']), text("OK %d", sum));
  }
}

void free_last(const test_job *job, const char *ranks, int ring) {
  ALL_ANSWER(job, ranks, text("free %d", ring), "OK");
  ALL_ANSWER(job, ranks, "counts", "live=0");
}
