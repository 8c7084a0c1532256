/* Starts a test's processes, reads their output, and reaps them. */
#include "tests/support/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Long enough for a loaded machine, and far below the timeouts that must not be what ends a wait.
 */
enum { WAIT_LIMIT_SECONDS = 60 };

/* Output goes to files in memory, so a process never blocks on a test that does not read. */
struct test_process {
  test_process *next;
  pid_t pid;
  bool reaped;
  int input;
  int output;
  int log;
  off_t read_to;
};

typedef struct kept_text {
  struct kept_text *next;
  char data[];
} kept_text;

static char binaries[PATH_MAX];
static test_process *processes;
static kept_text *texts;
static bool passed;

static char *keep(size_t size) {
  kept_text *kept = calloc(1, sizeof *kept + size + 1);
  if (kept == NULL) {
    abort();
  }
  kept->next = texts;
  texts = kept;
  return kept->data;
}

const char *text(const char *format, ...) {
  char *formatted = NULL;
  va_list arguments;
  va_start(arguments, format);
  int size = vasprintf(&formatted, format, arguments);
  va_end(arguments);
  if (size < 0) {
    abort();
  }
  const char *kept = memcpy(keep((size_t)size), formatted, (size_t)size);
  free(formatted);
  return kept;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + ((double)time.tv_nsec / 1e9);
}

double test_deadline(void) { return now() + WAIT_LIMIT_SECONDS; }

void test_pause(double deadline, const char *what) {
  if (now() > deadline) {
    cr_assert_fail("gave up waiting for %s", what);
  }
  usleep(3000);
}

const char *test_binary(const char *path) { return text("%s/%s", binaries, path); }

void process_setup(void) {
  const char *temporary = getenv("TEST_TMPDIR");
  cr_assert_not_null(temporary, "run this through Bazel, which provides the binaries");
  cr_assert_not_null(getcwd(binaries, sizeof binaries));
  char folder[PATH_MAX];
  (void)snprintf(folder, sizeof folder, "%s/job-XXXXXX", temporary);
  cr_assert(mkdtemp(folder) != NULL && chdir(folder) == 0, "%s: %s", folder, strerror(errno));
  setenv("HOME", folder, 1);
  setenv("XDG_CONFIG_HOME", folder, 1);
  (void)signal(SIGPIPE, SIG_IGN);
}

test_process *process_start(const char *const *argv) {
  int input[2];
  cr_assert_eq(pipe2(input, O_CLOEXEC), 0);
  test_process *process = (test_process *)keep(sizeof *process);
  *process = (test_process){.next = processes,
                            .input = input[1],
                            .output = memfd_create("output", MFD_CLOEXEC),
                            .log = memfd_create("log", MFD_CLOEXEC)};
  cr_assert(fcntl(process->output, F_SETFL, O_APPEND) == 0 &&
            fcntl(process->log, F_SETFL, O_APPEND) == 0);
  process->pid = fork();
  if (process->pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    (void)signal(SIGPIPE, SIG_DFL);
    dup2(input[0], STDIN_FILENO);
    dup2(process->output, STDOUT_FILENO);
    dup2(process->log, STDERR_FILENO);
    closefrom(STDERR_FILENO + 1);
    execv(argv[0], (char *const *)argv);
    _exit(127);
  }
  close(input[0]);
  cr_assert_gt(process->pid, 0, "fork: %s", strerror(errno));
  processes = process;
  return process;
}

pid_t process_id(const test_process *process) { return process->pid; }

void process_tell(test_process *process, const char *line) {
  cr_assert_gt(dprintf(process->input, "%s\n", line), 0, "process %d did not take \"%s\"",
               process->pid, line);
}

static off_t size_of(int fd) {
  struct stat status;
  return fstat(fd, &status) == 0 ? status.st_size : 0;
}

static char *contents(int fd, off_t from) {
  size_t size = (size_t)(size_of(fd) - from);
  char *data = keep(size);
  if (pread(fd, data, size, from) < 0) {
    abort();
  }
  return data;
}

const char *process_output(const test_process *process) { return contents(process->output, 0); }
const char *process_log(const test_process *process) { return contents(process->log, 0); }

bool process_has_output(const test_process *process) {
  return size_of(process->output) > process->read_to;
}

static bool has_ended(const test_process *process) {
  siginfo_t info = {0};
  return waitid(P_PID, (id_t)process->pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
         info.si_pid != 0;
}

static const char *take_line(test_process *process) {
  bool ended = has_ended(process);
  char *line = process_has_output(process) ? contents(process->output, process->read_to) : NULL;
  char *end = line == NULL ? NULL : strchr(line, '\n');
  if (end == NULL) {
    if (ended) {
      cr_assert_fail("process %d ended without an answer", process->pid);
    }
    return NULL;
  }
  *end = '\0';
  process->read_to += end + 1 - line;
  return line;
}

const char *process_read(test_process *process) {
  const char *what =
      text("an answer from process %d, after:\n%s", process->pid, process_output(process));
  const char *line = NULL;
  WAIT_UNTIL((line = take_line(process)) != NULL, what) {}
  return line;
}

static void close_input(test_process *process) {
  if (process->input >= 0) {
    close(process->input);
    process->input = -1;
  }
}

static int reap(test_process *process) {
  int status = 0;
  waitpid(process->pid, &status, 0);
  process->reaped = true;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int process_finish(test_process *process) {
  close_input(process);
  const char *what = text("process %d to exit", process->pid);
  WAIT_UNTIL(has_ended(process), what) {}
  return reap(process);
}

void process_kill(test_process *process) {
  kill(process->pid, SIGKILL);
  (void)reap(process);
}

void process_suspend(const test_process *process) {
  siginfo_t info = {0};
  cr_assert(kill(process->pid, SIGSTOP) == 0 &&
            waitid(P_PID, (id_t)process->pid, &info, WSTOPPED | WEXITED | WNOWAIT) == 0 &&
            info.si_code == CLD_STOPPED);
}

void process_resume(const test_process *process) { cr_assert_eq(kill(process->pid, SIGCONT), 0); }

int process_count(const test_process *process, const char *folder) {
  DIR *entries = opendir(text("/proc/%d/%s", process->pid, folder));
  if (entries == NULL) {
    abort();
  }
  int count = 0;
  for (const struct dirent *entry = NULL; (entry = readdir(entries)) != NULL;) {
    count += entry->d_name[0] != '.';
  }
  closedir(entries);
  return count;
}

void process_finish_all(void) {
  for (test_process *process = processes; process != NULL; process = process->next) {
    close_input(process);
  }
  for (test_process *process = processes; process != NULL; process = process->next) {
    if (!process->reaped) {
      int status = process_finish(process);
      cr_assert_eq(status, 0, "process %d ended with status %d", process->pid, status);
    }
  }
  passed = true;
}

void process_teardown(void) {
  for (test_process *process = processes; process != NULL; process = process->next) {
    if (!process->reaped) {
      process_kill(process);
    }
    if (!passed && size_of(process->log) > 0) {
      (void)fprintf(stderr, "--- %s: process %d wrote:\n%s", criterion_current_test->name,
                    process->pid, process_log(process));
    }
  }
  while (texts != NULL) {
    kept_text *next = texts->next;
    free(texts);
    texts = next;
  }
}
