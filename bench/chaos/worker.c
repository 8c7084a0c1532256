/* One process of the soak: worker JOURNAL SEED LIFE, placed by RANKWIRE_ variables. It joins, calls
 * and serves, and meanwhile runs the one-letter commands on its input. It prints "ready" after each
 * step. */
#include <malloc.h>
#include <string.h>

#include "bench/chaos/plan.h"
#include "bench/chaos/traffic.h"
#include "bench/faults/require.h"

static const double timeout = 30;

static uint32_t life;

static int number_in(const char *variable) {
  const char *text = getenv(variable);
  require(text != NULL, "the worker has no place in a job");
  return (int)strtol(text, NULL, 10);
}

static void on_loss(const rw_worker_info *worker, const char *cause, void *unused) {
  (void)cause;
  (void)unused;
  if (worker->state == RW_LOST) {
    journal_add(SAW_LOST, (ticket){life, 0},
                (int)strtol(worker->name + strlen("worker"), NULL, 10));
  }
}

static void meet(rw_agent *agent) {
  rw_error error = {0};
  require_ok(rw_agent_barrier(agent, "whole", timeout, &error), &error);
}

/* Returns whether the process goes on. */
static bool execute(rw_agent *agent, int command, int workers) {
  rw_error error = {0};
  switch (command) {
    case 'l': /* wait for a loss */
      require(rw_agent_barrier(agent, "broken", timeout, &error) != RW_OK, "nobody was lost");
      require(error.code == RW_WORKER_LOST, error.message);
      return true;
    case 'w': /* wait until the coordinator has heard from everyone */
      meet(agent);
      return true;
    case 'b': /* a burst of large calls, one to each worker */
      traffic_add_large_calls(FIRST_LARGE_SERIAL, workers);
      return true;
    case 'o': /* open every connection that there can be */
      traffic_add_large_calls(FIRST_WIDEST_SERIAL, workers);
      return true;
    case 'r':
      require_ok(rw_agent_regroup(agent, workers, timeout, NULL, &error), &error);
      meet(agent);
      return true;
    case 'p': /* pause */
      traffic_stop();
      return true;
    case 'c': /* continue */
      traffic_start();
      return true;
    case 'm': { /* measure */
      struct mallinfo2 heap = mallinfo2();
      journal_add(HEAP, (ticket){life, (uint32_t)((heap.uordblks + heap.hblkhd) / 1024)}, 0);
      return true;
    }
    case 's':
      require_ok(rw_agent_shutdown(agent, timeout, &error), &error);
      return false;
    case 'q': /* quit, having been lost */
      require(rw_agent_barrier(agent, "whole", timeout, &error) != RW_OK, "a lost worker is back");
      require(error.code != RW_DEADLINE_EXCEEDED, "a lost worker was never told so");
      traffic_stop();
      return false;
    default:
      require(false,
              command == EOF ? "the input ended before the last command" : "no such command");
      return false;
  }
}

int main(int argc, char **argv) {
  require(argc == 4, "usage: worker JOURNAL SEED LIFE");
  int workers = number_in("RANKWIRE_WORLD_SIZE");
  journal_open(argv[1]);
  plans_prepare(strtoull(argv[2], NULL, 10), workers);
  life = (uint32_t)strtoul(argv[3], NULL, 10);

  rw_agent *agent = NULL;
  rw_error error = {0};
  require_ok(rw_agent_create(NULL, &agent, &error), &error);
  traffic_serve(agent, life, number_in("RANKWIRE_RANK"));
  require_ok(rw_agent_watch(agent, on_loss, NULL, &error), &error);
  require_ok(rw_agent_start(agent, &error), &error);
  traffic_start();
  meet(agent);
  do {
    say_ready();
  } while (execute(agent, getchar(), workers));
  rw_agent_destroy(agent);
  traffic_finish();
  require(payloads_held() == 0, "a buffer was never released");
  return 0;
}
