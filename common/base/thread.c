/* Starting threads with the program's signals blocked. */
#include "common/base/thread.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

pid_t rw_thread_id(void) { return (pid_t)syscall(SYS_gettid); }

sigset_t rw_signals_block(void) {
  /* A fault belongs to the thread that made it, and the program may want to report it. */
  static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (size_t i = 0; i < RW_COUNT(faults); i++) {
    sigdelset(&blocked, faults[i]);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  return before;
}

void rw_signals_restore(const sigset_t *mask) { pthread_sigmask(SIG_SETMASK, mask, NULL); }

rw_status rw_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                          rw_error *error) {
  sigset_t mask = rw_signals_block();
  int failure = pthread_create(thread, NULL, run, argument);
  rw_signals_restore(&mask);
  if (failure != 0) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "cannot start a thread: %s; raise the limit on processes (ulimit -u)",
                   strerror(failure));
  }
  (void)pthread_setname_np(*thread, name);
  return RW_OK;
}
