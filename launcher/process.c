/* Forks and executes a worker, and signals or kills the launcher's children. */
#include "launcher/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/text.h"

/* Runs between fork and exec in a process that had threads, so it is async-signal-safe (as glibc's
 * execvpe is). It returns only on failure, with errno set. */
static void exec_child(const rw_process_plan *plan, pid_t parent) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent || setpgid(0, 0) != 0) {
    return;
  }
  int input = plan->shares_input ? STDIN_FILENO : open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (input < 0 || dup2(input, STDIN_FILENO) < 0 || dup2(plan->output, STDOUT_FILENO) < 0 ||
      dup2(plan->errors, STDERR_FILENO) < 0) {
    return;
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  execvpe(plan->program[0], plan->program, plan->environment);
}

static rw_status cannot_start(const char *program, int cause, rw_error *error) {
  bool searched = cause == ENOENT && strchr(program, '/') == NULL;
  const char *hint = "";
  if (cause == ENOENT && access(program, F_OK) == 0) {
    hint = searched ? "; to run the one in this folder, put ./ before its name"
                    : "; it exists, so check the interpreter on its #! line, and its line ends";
  } else if (cause == EACCES) {
    hint = "; make it executable, or put its interpreter before it";
  } else if (cause == EMFILE) {
    hint = "; raise `ulimit -n`";
  }
  return rw_fail(error, RW_FAILED_PRECONDITION, "cannot start \"%s\": %s%s", program,
                 searched ? "not found on PATH" : strerror(cause), hint);
}

rw_status rw_process_start(const rw_process_plan *plan, pid_t *pid, rw_error *error) {
  /* A successful exec closes it; a failed one sends errno. */
  int report[2];
  if (pipe2(report, O_CLOEXEC) != 0) {
    return cannot_start(plan->program[0], errno, error);
  }
  pid_t parent = getpid();
  pid_t child = fork();
  if (child == 0) {
    exec_child(plan, parent);
    int cause = errno;
    _exit(write(report[1], &cause, sizeof cause) < 0 ? 126 : 127);
  }
  int cause = child < 0 ? errno : 0;
  close(report[1]);
  if (child > 0 && TEMP_FAILURE_RETRY(read(report[0], &cause, sizeof cause)) > 0) {
    waitpid(child, NULL, 0);
  }
  close(report[0]);
  if (cause != 0) {
    return cannot_start(plan->program[0], cause, error);
  }
  *pid = child;
  return RW_OK;
}

bool rw_process_signal(pid_t pid, int signal_number) {
  bool is_leader = getpgid(pid) == pid;
  return kill(is_leader ? -pid : pid, signal_number) == 0;
}

/* A child keeps its id until we reap it, so the answer cannot go stale. */
static bool is_child(pid_t pid) {
  siginfo_t info;
  return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool rw_process_signal_children(int signal_number) {
  DIR *processes = opendir("/proc");
  if (processes == NULL) {
    return false;
  }
  bool reached = false;
  for (const struct dirent *entry = NULL; (entry = readdir(processes)) != NULL;) {
    long pid = 0;
    if (rw_text_to_integer(entry->d_name, 1, INT_MAX, &pid) && is_child((pid_t)pid)) {
      reached |= rw_process_signal((pid_t)pid, signal_number);
    }
  }
  closedir(processes);
  return reached;
}

void rw_process_kill_descendants(void) {
  while (rw_process_signal_children(SIGKILL)) {
    for (int flags = 0; waitpid(-1, NULL, flags) > 0;) {
      flags = WNOHANG;
    }
  }
}

rw_process_end rw_process_describe(int wait_status) {
  rw_process_end end = {0};
  if (WIFEXITED(wait_status)) {
    end.exit_status = WEXITSTATUS(wait_status);
    (void)snprintf(end.how, sizeof end.how, "exited with status %d", end.exit_status);
  } else {
    int number = WTERMSIG(wait_status);
    end.exit_status = 128 + number;
    (void)snprintf(end.how, sizeof end.how, "was killed by signal %d (%s)", number,
                   strsignal(number));
  }
  return end;
}
