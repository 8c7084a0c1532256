/* A job that loses a worker and finishes all the same. Run it with:
 *   rankwire run -n 4 --elastic --max-restarts 0 -- ./survive
 *
 * The workers count primes in steps: each takes a share of the step's numbers, and an all-gather
 * adds up their counts. In the middle, one is killed. The all-gather then fails for all the others,
 * who regroup and repeat that step with larger shares. */
#include <rankwire/rankwire.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 5, PER_STEP = 200000, KNOWN_COUNT = 78498, FATAL_STEP = 2 };
static const char victim[] = "worker1";

static void check(rw_status status, const rw_error *error) {
  if (status != RW_OK) {
    (void)fprintf(stderr, "survive: %s\n", error->message);
    exit(EXIT_FAILURE);
  }
}

static int count_primes(long from, long to) {
  int count = 0;
  for (long number = from; number < to; number++) {
    bool prime = number >= 2;
    for (long factor = 2; prime && factor * factor <= number; factor++) {
      prime = number % factor != 0;
    }
    count += prime;
  }
  return count;
}

/* Adds every worker's `count` to `*total`, or nobody's. */
static rw_status add_up(rw_agent *agent, int count, int *total, rw_error *error) {
  rw_buffer *mine = rw_buffer_copy(&count, sizeof count);
  rw_buffer *all = NULL;
  rw_status status = rw_agent_all_gather(agent, "counts", mine, RW_DEFAULT_TIMEOUT, &all, error);
  for (size_t rank = 0; rank < rw_buffer_count(all); rank++) {
    memcpy(&count, rw_buffer_segment(all, rank).data, sizeof count);
    *total += count;
  }
  rw_buffer_unref(all);
  rw_buffer_unref(mine);
  return status;
}

int main(void) {
  setlinebuf(stdout);
  rw_agent *agent = NULL;
  rw_error error;
  check(rw_agent_create(NULL, &agent, &error), &error);
  check(rw_agent_start(agent, &error), &error);
  const rw_worker_table *table = rw_agent_workers(agent);

  int total = 0;
  for (int step = 0; step < STEPS;) {
    /* A regroup changes the size and the ranks. Names stay. */
    rw_worker_info me;
    check(rw_worker_table_current(table, &me, &error), &error);
    long workers = (long)rw_worker_table_size(table);
    long first = (long)step * PER_STEP;
    int count = count_primes(first + ((long)PER_STEP * me.rank / workers),
                             first + (PER_STEP * (me.rank + 1L) / workers));
    if (step == FATAL_STEP && strcmp(me.name, victim) == 0) {
      printf("step %d: %s is killed, and its count with it\n", step, me.name);
      (void)raise(SIGKILL);
    }
    rw_status status = add_up(agent, count, &total, &error);
    if (status == RW_WORKER_LOST) {
      printf("step %d: %s\n", step, error.message);
      check(rw_agent_regroup(agent, 0, RW_DEFAULT_TIMEOUT, NULL, &error), &error);
      continue;
    }
    check(status, &error);
    if (me.rank == 0) {
      printf("step %d: done by the %ld workers of generation %d\n", step, workers,
             (int)rw_agent_generation(agent));
    }
    step++;
  }

  bool right = total == KNOWN_COUNT;
  printf("%d primes below %d: %s\n", total, STEPS * PER_STEP, right ? "correct" : "WRONG");
  check(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
