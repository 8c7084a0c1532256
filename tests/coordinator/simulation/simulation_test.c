/* Runs the simulation for many seeds, or for the one in SIMULATION_SEED. */
#include "tests/coordinator/simulation/simulation.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SEEDS = 5000 };

/* Long enough for every outage to end, and for several timeouts in a row after that. */
static const rw_time time_limit = FAULTS_END + 30 * HEARTBEAT_TIMEOUT;

static char crash_message[64];
static struct sigaction usual[NSIG];

/* The fault comes again when this returns, and then goes to the usual handler. */
static void name_the_seed(int number) {
  sigaction(number, &usual[number], NULL);
  if (write(STDERR_FILENO, crash_message, strlen(crash_message)) < 0) {
    _exit(1);
  }
}

static void set_up(simulation *sim) {
  sim->config = (rw_job_config){.instance = INSTANCE, .max_value = RW_MIB};
  rw_quotas quotas = rw_quotas_default();
  sim->config.usage = rw_usage_create("tenant", &quotas);
  sim->config.world_size = 1 + (int32_t)sim_below(sim, 6);
  sim->config.elastic = sim_chance(sim, 40);
  sim->config.durable = sim_chance(sim, 50);
  sim->config.group = sim->config.durable;
  sim->endpoints = sim->config.durable && sim_chance(sim, 70) ? 2 : 1;
  sim->settings.heartbeat_timeout = HEARTBEAT_TIMEOUT;
  sim->settings.outage_timeout = sim_chance(sim, 50) ? LONG_OUTAGE_TIMEOUT : HEARTBEAT_TIMEOUT;
  sim->settings.join_timeout = JOIN_TIMEOUT;
  sim->settings.connect_timeout = CONNECT_TIMEOUT;
  sim->config.launcher_is_elastic = sim->config.elastic;
  sim->outage_timeout = sim->config.elastic ? HEARTBEAT_TIMEOUT : sim->settings.outage_timeout;
  sim->single_fault = sim_chance(sim, 25);
  sim->program = (uint64_t)sim_below(sim, INT64_MAX);
  sim->grouped = sim_chance(sim, 35);
  sim->fault_gap = (60 * RW_MILLISECOND) << sim_below(sim, 5);
  coordinator_start(sim);
  for (rw_rank rank = 0; rank < sim->config.world_size; rank++) {
    char name[32];
    snprintf(name, sizeof name, "worker%d", rank);
    int group = sim->grouped && sim_chance(sim, 80) ? 1 + (int)sim_below(sim, GUESTS - 1) : 0;
    sim_after(sim, sim_below(sim, RW_SECOND / 4), NULL, worker_start,
              worker_create(sim, FOUNDER, name, rank, group));
  }
  if (sim->single_fault) {
    sim_after(sim, RW_SECOND + sim_below(sim, RW_SECOND), NULL, faults_inject_one, NULL);
  } else {
    sim_after(sim, sim_below(sim, RW_SECOND), NULL, faults_inject, NULL);
  }
}

/* One whose process runs, or whose death the core has yet to detect. */
static const worker *find_unfinished(const simulation *sim) {
  FOR_EACH_WORKER(each, sim) {
    if (!each->process.ended || (rw_worker_is_live(each->state) && !sim->coordinator.ended)) {
      return each;
    }
  }
  return NULL;
}

static void play(simulation *sim) {
  while (sim->failure[0] == '\0' && sim_advance(sim)) {
    const worker *unfinished = find_unfinished(sim);
    if (unfinished == NULL) {
      CHECK(sim,
            sim->coordinator.ended || rw_job_has_ended(sim->job) == (sim->table->generation > 0),
            "every worker is gone, and the core is wrong about whether the job has ended");
      return;
    }
    CHECK(sim, sim->now < time_limit, "%s#%d has not finished; its last request was %d",
          WHO(unfinished), (int)unfinished->latest->id);
  }
}

static void run_seed(uint64_t seed, bool tracing, milestones *reached) {
  static simulation sim;
  snprintf(crash_message, sizeof crash_message, "crashed with SIMULATION_SEED=%llu\n",
           (unsigned long long)seed);
  sim = (simulation){
      .random = sim_mix(seed), .tracing = tracing, .reached = reached, .arena = rw_arena_create()};
  set_up(&sim);
  play(&sim);
  rw_job_destroy(sim.job);
  FOR_EACH_WORKER(each, &sim) {
    rw_session_clear(&each->control.protocol.session);
    rw_session_clear(&each->bulk.protocol.session);
  }
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    CHECK(&sim, rw_usage_used(sim.config.usage, quota) == 0, "the job has not given back its %s",
          rw_quota_name(quota));
  }
  rw_usage_unref(sim.config.usage);
  upb_Arena_Free(sim.arena);
  cr_assert(sim.failure[0] == '\0', "SIMULATION_SEED=%llu, at %.4f s: %s", (unsigned long long)seed,
            rw_seconds(sim.now), sim.failure);
}

Test(simulation, the_coordinator_and_its_workers_keep_their_promises_through_faults) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = name_the_seed}, &usual[SIGSEGV]);
  sigaction(SIGABRT, &(struct sigaction){.sa_handler = name_the_seed}, &usual[SIGABRT]);
  milestones reached = {0};
  const char *chosen = getenv("SIMULATION_SEED");
  if (chosen != NULL) {
    char *end = NULL;
    uint64_t seed = strtoull(chosen, &end, 10);
    cr_assert(end != chosen && *end == '\0', "SIMULATION_SEED must be a number");
    cr_assert_eq(rw_log_set_level("debug", NULL), RW_OK);
    run_seed(seed, true, &reached);
    return;
  }
  for (uint64_t seed = 1; seed <= SEEDS; seed++) {
    run_seed(seed, false, &reached);
  }
#define EXPECT_REACHED(name) \
  cr_expect(reached.name >= 10, "the seeds reached " #name " only %d times", (int)reached.name);
  MILESTONES(EXPECT_REACHED)
}
