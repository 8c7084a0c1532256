/* Starts jobs of scripted workers, and checks their answers. */
#include "tests/support/job.h"

#include <unistd.h>

void check_answer(const char *file, int line, const char *answer, const char *expected) {
  cr_assert_str_eq(answer, expected, "%s:%d: expected \"%s\", got \"%s\"", file, line, expected,
                   answer);
}

void check_has(const char *file, int line, const char *whole, const char *const *pieces) {
  for (; *pieces != NULL; pieces++) {
    cr_assert_not_null(strstr(whole, *pieces), "%s:%d: no \"%s\" in \"%s\"", file, line, *pieces,
                       whole);
  }
}

const char *warnings(const test_process *process) {
  const char *kept = "";
  for (const char *line = process_log(process); *line != '\0';) {
    size_t size = strcspn(line, "\n");
    size += line[size] == '\n';
    const char *one = text("%.*s", (int)size, line);
    if (strstr(one, "waiting to join job ") == NULL &&
        strstr(one, "waiting to regroup: ") == NULL) {
      kept = text("%s%s", kept, one);
    }
    line += size;
  }
  return kept;
}

void check_one_warning(const char *file, int line, const test_process *process,
                       const char *const *pieces) {
  const char *log = NULL;
  WAIT_UNTIL(strchr(log = warnings(process), '\n') != NULL, "a warning") {}
  check_has(file, line, log, pieces);
  cr_assert_str_eq(strchr(log, '\n'), "\n", "%s:%d: more than one warning:\n%s", file, line, log);
}

static const char *worker_path = "tests/support/scripted_worker";

const char *worker_binary(void) { return test_binary(worker_path); }

void worker_use_binary(const char *path) { worker_path = path; }

test_process *worker_new(const char *settings) {
  test_process *worker = process_start((const char *[]){worker_binary(), NULL});
  ASSERT_OK(ask(worker, text("set %s", settings)));
  return worker;
}

const char *ask(test_process *worker, const char *command) {
  process_tell(worker, command);
  return process_read(worker);
}

void await_answer(test_process *worker, const char *command, const char *expected) {
  const char *answer = NULL;
  WAIT_UNTIL(strcmp(answer = ask(worker, command), expected) == 0,
             text("\"%s\" to give \"%s\", not \"%s\"", command, expected, answer)) {}
}

void await_prefix(test_process *worker, const char *command, const char *prefix) {
  const char *answer = NULL;
  WAIT_UNTIL(strncmp(answer = ask(worker, command), prefix, strlen(prefix)) == 0,
             text("\"%s\" to give \"%s...\", not \"%s\"", command, prefix, answer)) {}
}

void await_log(const test_process *process, const char *piece) {
  WAIT_UNTIL(strstr(process_log(process), piece) != NULL, piece) {}
}

const char *worker_address(test_process *worker) {
  const char *answer = ask(worker, "address");
  ASSERT_HAS(answer, "OK ", ":");
  return answer + strlen("OK ");
}

test_job job_plan(int size, const char *settings) {
  return (test_job){.size = size, .master = port_reserve(), .settings = settings};
}

test_process *job_candidate(const test_job *job, int rank, const char *settings) {
  test_process *worker = worker_new(
      text("rank=%d world_size=%d master=%s %s", rank, job->size, job->master, job->settings));
  ASSERT_OK(ask(worker, text("set %s", settings)));
  process_tell(worker, "start");
  return worker;
}

void job_add(test_job *job, int rank) { job->workers[rank] = job_candidate(job, rank, ""); }

static bool shows_state(const test_job *job, int rank, const char *state) {
  test_process *status = RANKWIRE("status", "--coordinator", job->master);
  /* It fails, and prints no table, until the coordinator listens. */
  cr_assert_leq(process_finish(status), 1);
  const char *row = strstr(process_output(status), text("\n%d ", rank));
  return row != NULL && memmem(row, strcspn(row + 1, "\n"), state, strlen(state)) != NULL;
}

void job_await_state(const test_job *job, int rank, const char *state) {
  WAIT_UNTIL(shows_state(job, rank, state), text("rank %d to be %s", rank, state)) {}
}

void job_complete(test_job *job) {
  for (int rank = 0; rank < job->size; rank++) {
    if (job->workers[rank] == NULL) {
      job_add(job, rank);
    }
  }
  job_expect_all(job, "OK");
}

test_job job_start(int size, const char *settings) {
  test_job job = job_plan(size, settings);
  job_complete(&job);
  return job;
}

void job_tell_all(const test_job *job, const char *command) {
  for (int rank = 0; rank < job->size; rank++) {
    process_tell(job->workers[rank], command);
  }
}

void job_expect_all(const test_job *job, const char *expected) {
  for (int rank = 0; rank < job->size; rank++) {
    const char *answer = process_read(job->workers[rank]);
    cr_assert_str_eq(answer, expected, "rank %d answered \"%s\", not \"%s\"", rank, answer,
                     expected);
  }
}

test_job job_without(const test_job *job, int rank) {
  test_job rest = *job;
  rest.size--;
  for (; rank < rest.size; rank++) {
    rest.workers[rank] = job->workers[rank + 1];
  }
  return rest;
}

void job_work_and_leave(const test_job *job) {
  for (int rank = 0; rank < job->size; rank++) {
    process_tell(job->workers[rank], text("call %d echo ping", (rank + 1) % job->size));
  }
  job_expect_all(job, "OK ping");
  job_tell_all(job, "shutdown");
  job_expect_all(job, "OK");
}

void issue_worker_certificate(const char *tenant, const char *job, const char *out) {
  if (access("ca", F_OK) != 0) {
    cr_assert_eq(process_finish(RANKWIRE("certs", "init", "ca")), 0);
  }
  cr_assert_eq(process_finish(RANKWIRE("certs", "issue", "--ca", "ca", "--role", "worker",
                                       "--tenant", tenant, "--job", job, "--out", out)),
               0);
}
