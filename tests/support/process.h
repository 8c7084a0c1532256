/* Real processes under a Criterion test. Every wait is bounded, and fails the test if it ends. */
#pragma once

#include <criterion/criterion.h>
#include <sys/types.h>

#define TEST_PRINTF(index) __attribute__((format(printf, (index), (index) + 1)))

/* A test that runs in an empty folder, which is also its home. At its end, each process that it has
 * not waited for gets the end of its input and must exit with status 0: that is how a sanitizer's
 * finding fails the test. A test that fails shows what its processes wrote to standard error. */
#define PROCESS_TEST(suite, name)               \
  static void suite##_##name(void);             \
  Test(suite, name, .fini = process_teardown) { \
    process_setup();                            \
    suite##_##name();                           \
    process_finish_all();                       \
  }                                             \
  static void suite##_##name(void)

void process_setup(void);
void process_finish_all(void);
void process_teardown(void);

/* Repeats the statement that follows until `condition` holds. */
#define WAIT_UNTIL(condition, what) \
  for (double limit = test_deadline(); !(condition); test_pause(limit, what))

double test_deadline(void);
void test_pause(double deadline, const char *what);

/* Formatted text that lives until the test ends. */
TEST_PRINTF(1) const char *text(const char *format, ...);

/* The absolute path of a Bazel output, such as "cli/rankwire". */
const char *test_binary(const char *path);

/* It lives until the test ends. */
typedef struct test_process test_process;

/* `argv` ends with NULL. */
test_process *process_start(const char *const *argv);
pid_t process_id(const test_process *process);

/* Writes a line to its standard input. */
void process_tell(test_process *process, const char *line);
/* The next line of its standard output. */
const char *process_read(test_process *process);
/* Whether it has written to standard output what has not been read. */
bool process_has_output(const test_process *process);

/* All that it has written so far. */
const char *process_output(const test_process *process);
const char *process_log(const test_process *process);

/* Closes its input and waits. Returns its exit status, or 128 + the signal that killed it. */
int process_finish(test_process *process);
/* SIGKILL, and waits. Its input stays open. */
void process_kill(test_process *process);

/* SIGSTOP, and waits until it has stopped; and SIGCONT. */
void process_suspend(const test_process *process);
void process_resume(const test_process *process);

/* Counts the entries of /proc/PID/`folder`: "task" or "fd". */
int process_count(const test_process *process, const char *folder);
