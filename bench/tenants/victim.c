/* One worker of a job that keeps its coordinator in use until rank 0's input ends, placed by
 * RANKWIRE_ variables. It prints "ready", and at the end how long its barriers took, in seconds.
 * Any failure ends it, and so any loss does. */
#include <poll.h>
#include <time.h>
#include <unistd.h>

#include "bench/faults/require.h"

enum { MAX_ROUNDS = 100000, PAUSE_MS = 10 };

static rw_error error;
static double spans[MAX_ROUNDS];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + ((double)time.tv_nsec / 1e9);
}

static int by_size(const void *left, const void *right) {
  double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

static int64_t add(rw_agent *agent, const char *key, int64_t amount) {
  int64_t sum = 0;
  require_ok(rw_store_add(rw_agent_store(agent), key, amount, &sum, &error), &error);
  return sum;
}

static void barrier(rw_agent *agent) {
  require_ok(rw_agent_barrier(agent, NULL, RW_DEFAULT_TIMEOUT, &error), &error);
}

/* Returns whether it was the last. Rounds count from 1. */
static bool run_round(rw_agent *agent, int64_t round) {
  if (own_rank(agent) == 0 &&
      (poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, PAUSE_MS) > 0 || round == MAX_ROUNDS)) {
    add(agent, "last round", round);
  }
  add(agent, "arrivals", 1);
  /* The first lines the workers up, so that the second measures none of the pause. */
  barrier(agent);
  double start = now();
  barrier(agent);
  spans[round - 1] = now() - start;
  int64_t workers = (int64_t)rw_worker_table_size(rw_agent_workers(agent));
  require(add(agent, "arrivals", 0) >= round * workers, "the store has lost an addition");
  return add(agent, "last round", 0) == round;
}

int main(void) {
  rw_agent *agent = NULL;
  require_ok(rw_agent_create(NULL, &agent, &error), &error);
  require_ok(rw_agent_start(agent, &error), &error);
  say_ready();
  int64_t rounds = 1;
  while (!run_round(agent, rounds)) {
    rounds++;
  }
  qsort(spans, (size_t)rounds, sizeof *spans, by_size);
  printf("median %f\nlongest %f\n", spans[rounds / 2], spans[rounds - 1]);
  require_ok(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  return 0;
}
