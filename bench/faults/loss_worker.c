/* One worker of a job that is about to lose one, placed by RANKWIRE_ variables. It prints "ready",
 * and a survivor then prints when things happened, in seconds of CLOCK_MONOTONIC.
 * Usage: loss_worker VICTIM_RANK plain|fork */
#include <poll.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "bench/faults/require.h"

static rw_error error;

static void stamp(const char *event) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  printf("%s %lld.%09ld\n", event, (long long)now.tv_sec, now.tv_nsec);
}

static void answer(rw_call *call, void *context) {
  (void)context;
  rw_call_reply(call, NULL);
}

static void hold(rw_call *call, void *context) {
  (void)rw_call_wait_cancelled(call, RW_NO_TIMEOUT);
  answer(call, context);
}

static rw_agent *join_and_connect(void) {
  rw_agent *agent = NULL;
  require_ok(rw_agent_create(NULL, &agent, &error), &error);
  require_ok(rw_server_register(rw_agent_server(agent), "answer", answer, NULL, &error), &error);
  require_ok(rw_server_register(rw_agent_server(agent), "hold", hold, NULL, &error), &error);
  require_ok(rw_agent_start(agent, &error), &error);
  for (rw_rank rank = 0; rank < (rw_rank)rw_worker_table_size(rw_agent_workers(agent)); rank++) {
    require_ok(rw_client_call(rw_agent_client(agent), rw_to_rank(rank), "answer", NULL,
                              RW_DEFAULT_TIMEOUT, NULL, &error),
               &error);
  }
  require_ok(rw_agent_barrier(agent, NULL, RW_DEFAULT_TIMEOUT, &error), &error);
  return agent;
}

/* The victim's child outlives it, until the driver closes their input. */
_Noreturn static void await_signal(bool with_child) {
  pid_t child = with_child ? fork() : 1;
  require(child >= 0, "cannot fork");
  if (child > 0) {
    say_ready();
  }
  poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, -1);
  _Exit(EXIT_SUCCESS);
}

static void require_loss(rw_status status, rw_rank victim) {
  require(status != RW_OK, "an operation succeeded without the victim");
  require(status == RW_WORKER_LOST && error.rank_count == 1 && error.ranks[0] == victim,
          error.message);
}

static void await_loss(rw_agent *agent, rw_rank victim) {
  rw_future *call = NULL;
  require_ok(rw_client_start(rw_agent_client(agent), rw_to_rank(victim), "hold", NULL,
                             RW_DEFAULT_TIMEOUT, NULL, NULL, &call, &error),
             &error);
  say_ready();
  require_loss(rw_agent_barrier(agent, NULL, RW_DEFAULT_TIMEOUT, &error), victim);
  require_loss(rw_future_result(call, NULL, &error), victim);
  stamp("error");
  rw_future_release(call);
}

static void go_on(rw_agent *agent) {
  int32_t survivors = (int32_t)rw_worker_table_size(rw_agent_workers(agent)) - 1;
  require_ok(rw_agent_regroup(agent, survivors, RW_DEFAULT_TIMEOUT, NULL, &error), &error);
  require_ok(rw_agent_barrier(agent, NULL, RW_DEFAULT_TIMEOUT, &error), &error);
  stamp("barrier");
  require_ok(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: loss_worker VICTIM_RANK plain|fork");
  rw_rank victim = (rw_rank)strtol(argv[1], NULL, 10);
  rw_agent *agent = join_and_connect();
  if (own_rank(agent) == victim) {
    await_signal(strcmp(argv[2], "fork") == 0);
  }
  await_loss(agent, victim);
  /* The coordinator went with rank 0. */
  if (victim != 0) {
    go_on(agent);
  }
  rw_agent_destroy(agent);
  return 0;
}
