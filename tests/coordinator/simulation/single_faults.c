/* Runs in which one thing goes wrong on a good network. So it is known beforehand who must be lost,
 * and by when, and that nobody else may be. */
#include "tests/coordinator/simulation/simulation.h"

static const rw_time for_good = 10 * HEARTBEAT_TIMEOUT;

static void outlast_outage(simulation *sim, worker *victim) {
  rw_time longest = sim->outage_timeout - RW_SECOND;
  rw_time span = sim_chance(sim, 50) ? longest : sim_below(sim, longest);
  bool everyone = sim_chance(sim, 40);
  bool silently = sim_chance(sim, 70);
  FOR_EACH_WORKER(each, sim) {
    if (each == victim || everyone) {
      network_cut_off(sim, each, span, silently);
    }
  }
  sim->reached->outage_past_timeout += span > HEARTBEAT_TIMEOUT;
}

static void freeze_worker(simulation *sim, worker *victim) {
  victim->lost_by = sim->now + HEARTBEAT_TIMEOUT + (3 * TICK);
  sim_suspend(sim, &victim->process, for_good);
}

static void lose_host(simulation *sim, worker *victim) {
  victim->lost_by = sim->now + sim->outage_timeout + (2 * INTERVAL) + TICK;
  victim->vanished = true;
  worker_end(sim, victim, "dies with its host");
}

static void freeze_coordinator(simulation *sim, worker *unused) {
  (void)unused;
  if (!sim->config.durable) {
    sim->given_up_by = sim->now + HEARTBEAT_TIMEOUT + (3 * TICK);
    FOR_EACH_WORKER(each, sim) { each->lost_by = RW_NEVER; }
    coordinator_pause(sim, for_good);
  }
}

typedef struct suspension {
  process *who;
  rw_time until;
} suspension;

static void suspend(simulation *sim, void *subject) {
  const suspension *planned = subject;
  sim_suspend(sim, planned->who, planned->until - sim->now);
}

/* The workers, and perhaps the coordinator, stop at different times and return one by one. */
static void suspend_job(simulation *sim, worker *unused) {
  (void)unused;
  process *order[MAX_WORKERS + 1];
  int count = 0;
  FOR_EACH_WORKER(each, sim) { order[count++] = &each->process; }
  if (sim_chance(sim, 50)) {
    order[count++] = &sim->coordinator;
  }
  rw_time until = sim->now + (2 * HEARTBEAT_TIMEOUT) + sim_below(sim, JOIN_TIMEOUT / 2);
  while (count > 0) {
    int64_t next = sim_below(sim, count);
    suspension *planned = SIM_NEW(sim, suspension);
    *planned = (suspension){order[next], until};
    sim_after(sim, sim_below(sim, HEARTBEAT_TIMEOUT / 2), NULL, suspend, planned);
    order[next] = order[--count];
    until += sim_below(sim, 2 * HEARTBEAT_TIMEOUT / 3);
  }
  sim->reached->job_resumed_one_by_one++;
}

static void suspend_job_for_good(simulation *sim, worker *unused) {
  (void)unused;
  FOR_EACH_WORKER(each, sim) {
    each->lost_by = sim->now + JOIN_TIMEOUT + (3 * TICK);
    sim_suspend(sim, &each->process, for_good);
  }
}

void faults_inject_one(simulation *sim, void *unused) {
  (void)unused;
  static void (*const faults[])(simulation *, worker *) = {
      outlast_outage, outlast_outage, outlast_outage,     freeze_worker,       lose_host,
      suspend_job,    suspend_job,    freeze_coordinator, suspend_job_for_good};
  bool all_running = sim->table->generation > 0 && sim->worker_count > 1;
  FOR_EACH_WORKER(each, sim) { all_running &= rw_worker_is_live(each->state) && !each->finished; }
  if (all_running) {
    size_t chosen = (size_t)sim_below(sim, RW_COUNT(faults));
    TRACE(sim, "single fault %zu happens", chosen);
    faults[chosen](sim, sim->workers[sim_below(sim, sim->worker_count)]);
  }
}
