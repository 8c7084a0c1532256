/* The outer of the launcher's two processes, which kills the workers if the inner one dies. */
#include "launcher/reaper.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "launcher/process.h"

static sigset_t block_signals(void) {
  static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP};
  sigset_t watched;
  sigemptyset(&watched);
  sigaddset(&watched, SIGCHLD);
  sigaddset(&watched, SIGCONT);
  for (size_t i = 0; i < RW_COUNT(forwarded); i++) {
    /* What nohup or a shell has set to be ignored stays ignored. */
    struct sigaction action;
    if (sigaction(forwarded[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
      sigaddset(&watched, forwarded[i]);
    }
  }
  /* If it were ignored, the kernel would discard exit statuses. */
  (void)signal(SIGCHLD, SIG_DFL);
  sigset_t blocked = watched;
  sigaddset(&blocked, SIGPIPE);
  sigprocmask(SIG_BLOCK, &blocked, NULL);
  return watched;
}

static int wait_for_launcher(pid_t launcher, const sigset_t *watched) {
  for (;;) {
    int number = sigwaitinfo(watched, NULL);
    int wait_status = 0;
    if (number > 0 && number != SIGCHLD) {
      kill(launcher, number);
    } else if (waitpid(launcher, &wait_status, WNOHANG | WUNTRACED) == launcher) {
      if (!WIFSTOPPED(wait_status)) {
        return wait_status;
      }
      /* Stopping last ensures that the shell's SIGCONT finds the whole job stopped. */
      (void)raise(SIGSTOP);
    }
  }
}

static int run_reaper(pid_t launcher, const sigset_t *watched) {
  int wait_status = wait_for_launcher(launcher, watched);
  rw_process_end end = rw_process_describe(wait_status);
  /* Not after a normal exit, since this also kills a child of the shell's, as in `> >(tee log)`. */
  if (WIFSIGNALED(wait_status)) {
    rw_process_kill_descendants();
    rw_say("the launcher %s, so its workers were killed", end.how);
  }
  return end.exit_status;
}

bool rw_reaper_fork(rw_reaper *reaper, int *exit_status) {
  sigset_t watched = block_signals();
  reaper->pid = getpid();
  reaper->signals = signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK);
  pid_t launcher = reaper->signals < 0 ? -1 : fork();
  if (launcher < 0) {
    rw_say("cannot start the launcher: %s", strerror(errno));
    *exit_status = EXIT_FAILURE;
    return false;
  }
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (launcher > 0) {
    *exit_status = run_reaper(launcher, &watched);
    return false;
  }
  setsid();
  /* SIGCONT is the one signal that also reaches a launcher that is suspended. */
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  *exit_status = EXIT_FAILURE;
  return rw_reaper_alive(reaper);
}

bool rw_reaper_alive(const rw_reaper *reaper) { return getppid() == reaper->pid; }
