/* Runs the simulation for many seeds, or for the one in SIMULATION_SEED. */
#include "tests/common/link/simulation/simulation.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/block_cache.h"
#include "tests/common/transport/simulated_time.h"

enum { SEEDS = 800, HEAVY_EVERY = 100 };

/* Long enough for every delay, an expiry and several stalls of the bulk connections. */
static const rw_time time_limit = 120 * RW_SECOND;

static char crash_message[64];
static struct sigaction usual[NSIG];

/* The fault comes again when this returns, and then goes to the usual handler. */
static void name_the_seed(int number) {
  sigaction(number, &usual[number], NULL);
  if (write(STDERR_FILENO, crash_message, strlen(crash_message)) < 0) {
    _exit(1);
  }
}

/* The chances of a seed's faults, in thousandths for each step. */
typedef struct rates {
  unsigned call;
  unsigned cancel;
  unsigned stream_break;
  unsigned connection;
  unsigned connection_break;
  unsigned busy;
  unsigned stop;
} rates;

/* Each seed leaves some kinds out, so that the others get far. */
static unsigned choose_rate(unsigned percent, unsigned most) {
  return sim_chance(percent) ? 1 + sim_below(most) : 0;
}

static bool happens(unsigned rate) { return sim_below(1000) < rate; }

static rates set_up(void) {
  sim.heavy = sim.seed % HEAVY_EVERY == 0;
  sim.declines_session = !sim.heavy && sim_chance(5);
  sim.offers_bulk = sim_chance(80);
  sim.silences = sim_chance(25);
  sim.mostly_large = sim_chance(25);
  sim.planned_calls = sim.heavy ? MAX_CALLS : 1 + sim_below(24);
  sim.faulty = true;
  REACHED(no_session, sim.declines_session);
  for (side at = CALLER; at < SIDES; at++) {
    rw_mutex_init(&sim.ends[at].lock, at == CALLER ? RW_LOCK_CLIENT : RW_LOCK_SERVER);
    sim.ends[at].poller = rw_bulk_poller_create(NULL);
    sim.ends[at].window = RW_BULK_CHUNK_SIZE << sim_below(6);
  }
  caller_dial();
  if (sim.heavy) {
    return (rates){.call = 1000};
  }
  rates rate = {.call = 30 + sim_below(300)};
  rate.cancel = choose_rate(60, 150);
  rate.stream_break = choose_rate(90, 100);
  rate.connection = choose_rate(50, 200);
  rate.connection_break = choose_rate(70, 100);
  rate.busy = choose_rate(40, 20);
  rate.stop = choose_rate(25, 15);
  return rate;
}

static void run_both_ends(const rates *rate) {
  for (side at = CALLER; at < SIDES; at++) {
    streams_step(at);
    if (sim_chance(50)) {
      connections_step(at);
    }
  }
  const end *caller = &sim.ends[CALLER];
  if ((caller->interrupted && rw_now() >= caller->deadline) || happens(rate->call)) {
    caller_step();
  }
  if (sim_chance(30)) {
    server_step();
  }
}

static void inject(const rates *rate) {
  side at = sim_below(SIDES);
  if (happens(rate->cancel)) {
    caller_cancel_one();
  }
  if (happens(rate->stream_break)) {
    streams_break_one();
  }
  if (happens(rate->connection)) {
    connections_add_one();
  }
  if (happens(rate->connection_break)) {
    connections_break_one();
  }
  if (happens(rate->busy)) {
    sim.ends[at].busy_until = sim_later(RW_SECOND);
  }
  if (happens(rate->stop)) {
    end_stop(at, sim_chance(70));
  }
}

/* A server that reads nothing lets the caller's session fill up. Then the stream breaks. */
static void fill_the_session(const rates *rate) {
  while (!sim.ready) {
    run_both_ends(rate);
  }
  sim.ends[SERVER].busy_until = RW_NEVER;
  for (int step = 0; step < 2 * MAX_CALLS; step++) {
    run_both_ends(rate);
  }
  sim.ends[SERVER].busy_until = 0;
  if (sim_chance(50)) {
    streams_break_one();
  }
}

/* Once there is nothing else to do, whatever was announced has been confirmed or abandoned. */
static bool is_idle(void) {
  for (size_t id = 0; id < sim.planned_calls; id++) {
    if (!sim.calls[id].completed) {
      return false;
    }
  }
  return sim.payloads == 0;
}

static bool is_over(void) {
  return sim.ends[CALLER].destroyed && LIST_EMPTY(&sim.streams) &&
         sim.ends[SERVER].destroyed == sim.ends[SERVER].started;
}

static void run_until(bool (*done)(void), const char *what) {
  static const rates calm = {.call = 1000};
  for (int step = 0; !done(); step++) {
    CHECK(rw_now() < time_limit, "%s", what);
    run_both_ends(&calm);
    simulated_time_advance(step < 100 || sim.heavy ? RW_MILLISECOND : 20 * RW_MILLISECOND);
  }
}

static void run_seed(uint64_t seed, bool tracing) {
  (void)snprintf(crash_message, sizeof crash_message, "failed with SIMULATION_SEED=%llu\n",
                 (unsigned long long)seed);
  sim = (simulation){.seed = seed, .random = seed, .tracing = tracing, .reached = sim.reached};
  rates rate = set_up();
  if (sim.heavy) {
    fill_the_session(&rate);
  }
  bool finishes_early = !sim.heavy && sim_chance(20);
  for (uint64_t left = sim_below(finishes_early ? 80 : 600); left > 0 && !is_over(); left--) {
    run_both_ends(&rate);
    inject(&rate);
    simulated_time_advance((rw_time)sim_below((sim.ready ? 4 : 10) * RW_MILLISECOND));
  }
  sim.faulty = false;
  if (finishes_early) {
    end_stop(sim_below(SIDES), true);
  }
  run_until(is_idle, "a call has not completed, or a payload is still held");
  for (size_t id = 0; id < sim.started_calls; id++) {
    const call *each = &sim.calls[id];
    CHECK(each->cancelled || (each->reply_arrived && each->arrived == (each->code == RW_OK)),
          "call %zu has not run", id);
  }
  side first = end_is_open(SERVER) ? sim_below(SIDES) : CALLER;
  end_stop(first, sim_chance(50));
  run_until(is_over, "a link or a stream has not closed");
  for (side at = CALLER; at < SIDES; at++) {
    rw_bulk_poller_destroy(sim.ends[at].poller);
  }
  CHECK(sim.payloads == 0, "%d payloads were never released", sim.payloads);
  CHECK(simulated_time_reset() == 0, "a timer is still armed");
}

Test(simulation, each_call_runs_and_completes_once_through_broken_connections) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = name_the_seed}, &usual[SIGSEGV]);
  sigaction(SIGABRT, &(struct sigaction){.sa_handler = name_the_seed}, &usual[SIGABRT]);
  rw_block_cache_enable(true); /* Fresh pages would take most of the time. */
  const char *chosen = getenv("SIMULATION_SEED");
  if (chosen != NULL) {
    char *rest = NULL;
    uint64_t seed = strtoull(chosen, &rest, 10);
    cr_assert(rest != chosen && *rest == '\0', "SIMULATION_SEED must be a number");
    run_seed(seed, true);
    return;
  }
  for (uint64_t seed = 1; seed <= SEEDS; seed++) {
    run_seed(seed, false);
  }
#define EXPECT_REACHED(name)                                                    \
  cr_expect(sim.reached.name >= 5, "the seeds reached " #name " only %d times", \
            (int)sim.reached.name);
  MILESTONES(EXPECT_REACHED)
}
