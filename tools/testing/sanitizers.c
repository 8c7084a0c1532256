/* The sanitizers' options, linked into every program so that they hold however it is started.
 *
 * A finding aborts. Criterion ignores the exit status of a worker whose test has ended, which is
 * when leaks are found, but does report a signal. Nor can a signal be mistaken for a status that
 * a test expects of a child. */
#include <signal.h>
#include <sys/prctl.h>

// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the runtimes' names.
__attribute__((visibility("default"))) const char *__asan_default_options(void);
__attribute__((visibility("default"))) const char *__ubsan_default_options(void);

const char *__asan_default_options(void) {
  return "abort_on_error=1:handle_abort=1:detect_leaks=1:allocator_may_return_null=1";
}

const char *__ubsan_default_options(void) { return "abort_on_error=1:print_stacktrace=1"; }
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

/* A launcher gets SIGCONT when its reaper dies. That would cancel the SIGSTOP with which the leak
 * check attaches, and the check would then spin for ever. Destructors run before it. */
__attribute__((destructor)) static void outlive_the_reaper(void) {
  int number = 0;
  if (prctl(PR_GET_PDEATHSIG, &number) == 0 && number == SIGCONT) {
    prctl(PR_SET_PDEATHSIG, 0);
  }
}
