/* How long fetches take in the simulation, and that all end whatever fails. */
#include "tests/agent/snapshots/simulation.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"

/* 128 MiB at 400 Mbit/s. */
enum { PIECES = 512, SEEDS = 150 };
static const double rate = 50e6;

static double value_size(const simulation *sim) { return (double)sim->tree.size; }

static double one_transfer(const simulation *sim) {
  return value_size(sim) / sim->hosts[0].up.rate;
}

/* Runs it, and returns when the last fetcher was done, of those that have no fault. */
static double run(simulation *sim) {
  sim_run(sim);
  rw_time last = 0;
  for (sim_worker *each = sim->workers; each < sim->workers + sim->worker_count; each++) {
    if (each->killed_at == 0 && each->frozen_at == 0 &&
        each->host->down.rate >= sim->hosts[0].up.rate) {
      cr_assert_eq(each->phase, WHOLE, "seed %" PRIu64, sim->seed);
      last = RW_MAX(last, each->ended_at);
    }
  }
  return rw_seconds(last);
}

static double time_without_faults(size_t fetchers, size_t per_host) {
  simulation *sim = sim_create(fetchers, per_host, PIECES, rate);
  double seconds = run(sim);
  sim_destroy(sim);
  return seconds;
}

Test(relay, each_link_carries_about_one_copy) {
  static const size_t shapes[][2] = {{1, 1}, {7, 1}, {31, 1}, {63, 8}};
  for (size_t i = 0; i < RW_COUNT(shapes); i++) {
    simulation *sim = sim_create(shapes[i][0], shapes[i][1], PIECES, rate);
    cr_expect_lt(run(sim), 1.2 * one_transfer(sim), "%zu fetchers", shapes[i][0]);
    for (size_t host = 0; host < sim->worker_count; host++) {
      cr_expect_lt(sim->hosts[host].sent, 1.1 * value_size(sim));
      cr_expect_lt(sim->hosts[host].received, 1.05 * value_size(sim));
    }
    sim_destroy(sim);
  }
}

/* 256 MiB at 1 Gbit/s. */
static double transfers_for_a_thousand(size_t per_host, uint32_t expected_hosts) {
  simulation *sim = sim_create(1000, per_host, 1024, 125e6);
  sim->tree.expected_hosts = expected_hosts;
  double seconds = run(sim);
  double transfers = seconds / one_transfer(sim);
  printf("1,000 fetchers, %zu on each host, %s version: %.2f s, or %.2f transfers\n", per_host,
         expected_hosts == 0 ? "first" : "later", seconds, transfers);
  cr_expect_lt(sim->questions, 1000, "they keep the coordinator busy");
  sim_destroy(sim);
  return transfers;
}

Test(relay, a_thousand_fetchers_take_a_few_transfers) {
  cr_expect_lt(transfers_for_a_thousand(8, 0), 1.35);
  cr_expect_lt(transfers_for_a_thousand(1, 0), 3.5);
  cr_expect_lt(transfers_for_a_thousand(1, 1000), 2.5);
}

Test(relay, a_small_value_does_not_pass_through_a_long_chain) {
  simulation *sim = sim_create(1000, 1, 1, 125e6);
  cr_expect_lt(run(sim), 0.2);
  sim_destroy(sim);
}

typedef enum fault { KILLED, FROZEN, SLOW_BOTH_WAYS, SLOW_TO_SEND, SLOW_TO_RECEIVE, FAULTS } fault;

static void inflict(sim_worker *victim, fault kind, rw_time at, double slowdown) {
  victim->killed_at = kind == KILLED ? at : 0;
  victim->frozen_at = kind == FROZEN ? at : 0;
  victim->freeze = RW_NEVER;
  victim->host->up.rate /= kind == SLOW_BOTH_WAYS || kind == SLOW_TO_SEND ? slowdown : 1;
  victim->host->down.rate /= kind == SLOW_BOTH_WAYS || kind == SLOW_TO_RECEIVE ? slowdown : 1;
}

Test(relay, nobody_waits_long_for_one_bad_relay) {
  double usual = time_without_faults(15, 1);
  for (fault kind = KILLED; kind < FAULTS; kind++) {
    for (size_t victim = 1; victim <= 15; victim += 3) {
      simulation *sim = sim_create(15, 1, PIECES, rate);
      inflict(&sim->workers[victim], kind, RW_SECOND + ((rw_time)victim * 37 * RW_MILLISECOND), 10);
      double more = run(sim) - usual;
      /* One that is slow only to send still takes its share of its source's link. */
      double allowed = kind == SLOW_TO_SEND ? 1.1 * one_transfer(sim) : 1;
      cr_expect_lt(more, kind == KILLED ? 0.1 : allowed, "fault %d of worker %zu", kind, victim);
      sim_destroy(sim);
    }
  }
}

Test(relay, one_neighbour_takes_over_from_the_worker_that_receives_for_a_host) {
  double usual = time_without_faults(15, 4);
  for (fault kind = KILLED; kind <= FROZEN; kind++) {
    simulation *sim = sim_create(15, 4, PIECES, rate);
    inflict(&sim->workers[4], kind, RW_SECOND, 1);
    double more = run(sim) - usual;
    cr_expect_lt(more, kind == KILLED ? 0.1 : 1.5, "fault %d", kind);
    cr_expect_lt(sim->hosts[1].received, 1.1 * value_size(sim), "fault %d", kind);
    sim_destroy(sim);
  }
}

Test(relay, a_latecomer_leaves_a_holder_that_crawls) {
  simulation *sim = sim_create(2, 1, PIECES, rate);
  sim->hosts[1].up.rate = rate / 100;
  sim->workers[2].begins_at = 5 * RW_SECOND;
  cr_expect_lt(run(sim), 5 + one_transfer(sim) + 1);
  cr_expect_gt(sim->hosts[1].sent, 0, "it never read from the slow holder");
  sim_destroy(sim);
}

static unsigned below(unsigned short state[3], unsigned bound) {
  return (unsigned)nrand48(state) % bound;
}

static simulation *make_random(uint64_t seed) {
  unsigned short state[3] = {(unsigned short)seed, (unsigned short)(seed * 40503), 0x5eed};
  simulation *sim =
      sim_create(1 + below(state, 24), 1 + below(state, 3), 1 + below(state, 96), rate / 2);
  sim->seed = seed;
  unsigned percent = below(state, 60);
  for (size_t i = 0; i < sim->worker_count; i++) {
    sim_worker *worker = &sim->workers[i];
    worker->begins_at = below(state, 4) == 0 ? below(state, 2000) * RW_MILLISECOND : 0;
    if (below(state, 100) < percent) {
      *worker->host = (sim_host){.up.rate = rate / 2, .down.rate = rate / 2};
      inflict(worker, (fault)below(state, FAULTS), (1 + below(state, 1000)) * RW_MILLISECOND,
              2 + below(state, 8));
      worker->freeze = below(state, 8000) * RW_MILLISECOND;
    }
  }
  return sim;
}

Test(relay, every_fetch_ends_and_fails_only_if_nobody_holds_the_version) {
  unsigned failed = 0;
  unsigned outlived_publisher = 0;
  for (uint64_t seed = 1; seed <= SEEDS; seed++) {
    simulation *sim = make_random(seed);
    sim_run(sim);
    const sim_worker *publisher = sim->workers;
    for (sim_worker *each = sim->workers; each < sim->workers + sim->worker_count; each++) {
      cr_assert(each->phase != FAILED || publisher->phase == LOST, "seed %" PRIu64, seed);
      failed += each->phase == FAILED;
      outlived_publisher += each->phase == WHOLE && publisher->killed_at > 0 &&
                            each->begins_at > publisher->killed_at;
    }
    sim_destroy(sim);
  }
  cr_expect(failed > 0 && outlived_publisher > 0, "the seeds no longer reach both outcomes");
}

/* The reads that are open after forty pieces have come, one in each `interval`. */
static size_t open_reads_at(rw_time interval) {
  rw_piece pieces[PIECES];
  for (uint64_t i = 0; i < PIECES; i++) {
    pieces[i] = (rw_piece){i * RW_RELAY_PIECE_SIZE, .size = RW_RELAY_PIECE_SIZE};
  }
  rw_schedule schedule = {0};
  rw_schedule_begin(&schedule, pieces, PIECES, 0);
  rw_schedule_set_sources(&schedule, &(rw_snapshot_source){.worker = "source"}, 1, 0);
  bool ask = false;
  rw_schedule_advance(&schedule, 0, &ask);
  for (rw_time now = interval; now <= 40 * interval; now += interval) {
    rw_schedule_arrived(&schedule, 0, now);
    rw_schedule_advance(&schedule, now, &ask);
  }
  size_t open = 0;
  for (size_t slot = 0; slot < RW_SCHEDULE_WINDOW; slot++) {
    open += schedule.reads[slot].serial != 0;
  }
  return open;
}

Test(relay, a_slow_link_is_asked_only_for_what_it_soon_sends) {
  cr_expect_leq(open_reads_at(200 * RW_MILLISECOND), 6);
  cr_expect_eq(open_reads_at(RW_MILLISECOND), RW_SCHEDULE_WINDOW);
}
