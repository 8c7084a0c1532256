/* The commands that start agents over and over, or fork. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/worker/worker.h"

static bool forked_from_agent;

/* In such a child, what the parent's other threads held would look like leaks. */
// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the runtime's name.
__attribute__((visibility("default"))) int __lsan_is_turned_off(void);
int __lsan_is_turned_off(void) { return forked_from_agent; }
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

static rw_status call_rank_zero(rw_agent *agent, rw_error *error) {
  return rw_client_call(rw_agent_client(agent), rw_to_rank(0), "echo", NULL, RW_DEFAULT_TIMEOUT,
                        NULL, error);
}

static rw_status cycle(rw_error *error) {
  rw_agent *agent = NULL;
  bool failed = rw_agent_create(&worker_options, &agent, error) ||
                worker_register_functions(agent, error) || rw_agent_start(agent, error) ||
                call_rank_zero(agent, error) || rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, error);
  rw_agent_destroy(agent);
  return failed ? error->code : RW_OK;
}

rw_status worker_cycles(rw_error *error) {
  rw_status status = RW_OK;
  for (long left = worker_number(); status == RW_OK && left > 0; left--) {
    status = cycle(error);
  }
  return status;
}

/* Runs `body` in a child that ends through exit(), as a data loader's would. */
static rw_status in_child(rw_status (*body)(rw_error *), rw_error *error) {
  pid_t child = fork();
  if (child == 0) {
    alarm(30);
    forked_from_agent = worker_agent != NULL;
    rw_status status = body(error);
    if (status != RW_OK) {
      (void)fprintf(stderr, "in the child: %s\n", error->message);
    }
    exit(status == RW_OK ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int wait_status = -1;
  if (child < 0 || waitpid(child, &wait_status, 0) != child || wait_status != 0) {
    return worker_fail(error, "the child ended with wait status %#x", wait_status);
  }
  return RW_OK;
}

static rw_status expect_refusals(rw_error *error) {
  rw_agent *another = NULL;
  rw_status used = call_rank_zero(worker_agent, error);
  rw_status shut_down = rw_agent_shutdown(worker_agent, RW_DEFAULT_TIMEOUT, error);
  rw_status created = rw_agent_create(&worker_options, &another, error);
  if (used != RW_FAILED_PRECONDITION || shut_down != RW_FAILED_PRECONDITION ||
      created != RW_FAILED_PRECONDITION || strstr(error->message, "fork") == NULL) {
    return worker_fail(error, "call gave %s, shutdown %s and create %s", rw_status_name(used),
                       rw_status_name(shut_down), rw_status_name(created));
  }
  rw_agent_destroy(worker_agent);
  return RW_OK;
}

rw_status worker_fork_and_use(rw_error *error) { return in_child(expect_refusals, error); }
rw_status worker_fork_and_cycle(rw_error *error) { return in_child(cycle, error); }

/* The child lives until the test closes our standard input. Answers with its id once it has run:
 * until then it holds a copy of every socket. */
rw_status worker_fork_and_linger(rw_error *error) {
  int has_run = eventfd(0, EFD_CLOEXEC);
  pid_t child = has_run < 0 ? -1 : fork();
  if (child == 0) {
    eventfd_write(has_run, 1);
    poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, -1);
    _exit(EXIT_SUCCESS);
  }
  bool forked = child > 0 && eventfd_read(has_run, &(eventfd_t){0}) == 0;
  if (has_run >= 0) {
    close(has_run);
  }
  worker_answer("%d", child);
  return forked ? RW_OK : worker_fail(error, "cannot fork");
}
