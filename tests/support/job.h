/* Jobs of scripted workers (worker/worker.h), and checks of their answers. */
#pragma once

#include <string.h>

#include "tests/support/port.h"
#include "tests/support/process.h"

/* With this setting, silence outlasts any test: a loss that is noticed was proved. */
#define LONG_TIMEOUT "heartbeat_timeout=3600"

/* Where silence is the subject: short, yet longer than a loaded machine keeps a thread waiting. */
#define SHORT_TIMEOUT "heartbeat_timeout=2"
enum { SHORT_TIMEOUT_SECONDS = 2 };

#define ASSERT_ANSWER(answer, expected) check_answer(__FILE__, __LINE__, answer, expected)
#define ASSERT_OK(answer) ASSERT_ANSWER(answer, "OK")
/* The text must hold each of the pieces that follow. */
#define ASSERT_HAS(text, ...) \
  check_has(__FILE__, __LINE__, text, (const char *[]){__VA_ARGS__, NULL})
#define ASSERT_QUIET(process) ASSERT_ANSWER(warnings(process), "")
/* It must have given one warning, which holds each of the pieces. */
#define ASSERT_ONE_WARNING(process, ...) \
  check_one_warning(__FILE__, __LINE__, process, (const char *[]){__VA_ARGS__, NULL})

/* Its log, without the lines about a slow join or regroup, which a loaded machine can cause. */
const char *warnings(const test_process *process);

void check_one_warning(const char *file, int line, const test_process *process,
                       const char *const *pieces);
void check_answer(const char *file, int line, const char *answer, const char *expected);
void check_has(const char *file, int line, const char *whole, const char *const *pieces);

/* Starts `rankwire` with these arguments. */
#define RANKWIRE(...) \
  process_start((const char *[]){test_binary("cli/rankwire"), __VA_ARGS__, NULL})
const char *worker_binary(void);
/* Has this test's workers run a Bazel output that extends the scripted worker. */
void worker_use_binary(const char *path);

/* A worker process with these settings, and no agent yet. */
test_process *worker_new(const char *settings);
/* Gives a command, and waits for the answer. */
const char *ask(test_process *worker, const char *command);
/* Repeats a command until it gets this answer. */
void await_answer(test_process *worker, const char *command, const char *expected);
/* The same, for an answer that starts with `prefix`. */
void await_prefix(test_process *worker, const char *command, const char *prefix);
void await_log(const test_process *process, const char *piece);
/* Where its server listens. */
const char *worker_address(test_process *worker);

enum { TEST_MAX_WORKERS = 64 };

typedef struct test_job {
  int size;
  const char *master;
  const char *settings; /* of every worker; "" for none */
  test_process *workers[TEST_MAX_WORKERS];
} test_job;

/* A job whose rank 0 hosts the coordinator. It has no processes yet. */
test_job job_plan(int size, const char *settings);
/* Starts a process that asks to join as `rank`, whatever the job's own workers do. `settings` win
 * over the job's. The answer is left to be read. */
test_process *job_candidate(const test_job *job, int rank, const char *settings);
/* The same, as the job's worker of that rank. */
void job_add(test_job *job, int rank);
/* Waits until `rankwire status` shows the rank in this state. Only with the default credentials. */
void job_await_state(const test_job *job, int rank, const char *state);

/* Adds the workers that are missing, and waits until all have joined. */
void job_complete(test_job *job);
test_job job_start(int size, const char *settings);

void job_tell_all(const test_job *job, const char *command);
void job_expect_all(const test_job *job, const char *expected);
/* The job as it is once it has regrouped without this rank. */
test_job job_without(const test_job *job, int rank);
/* Each worker calls the next, and then all shut down in good order. */
void job_work_and_leave(const test_job *job);

/* Makes the folder `out` for a worker, from the authority in the folder "ca", which is made on
 * first use. */
void issue_worker_certificate(const char *tenant, const char *job, const char *out);
