/* The checks of the lock order, which only builds with RW_CHECKS make. */
#include "common/base/mutex.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static rw_mutex outer = RW_MUTEX(RW_LOCK_CLIENT);
static rw_mutex inner = RW_MUTEX(RW_LOCK_POOL);

/* Whether a child that takes the two locks in this order is aborted. */
static bool aborts(rw_mutex *first, rw_mutex *second) {
  pid_t child = fork();
  if (child == 0) {
    (void)signal(SIGABRT, SIG_DFL);
    rw_lock(first);
    rw_lock(second);
    RW_ASSERT_HELD(first);
    _exit(0);
  }
  int status = 0;
  cr_assert_eq(waitpid(child, &status, 0), child);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

Test(mutex, a_wrong_order_aborts_a_test_build_and_no_other) {
  rw_mutex same_rank = RW_MUTEX(RW_LOCK_CLIENT);
  rw_mutex no_rank = {0};
  cr_assert_not(aborts(&outer, &inner));
  cr_assert_eq(aborts(&inner, &outer), RW_CHECKS);
  cr_assert_eq(aborts(&outer, &same_rank), RW_CHECKS);
  cr_assert_eq(aborts(&no_rank, &inner), RW_CHECKS);
}
