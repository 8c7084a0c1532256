/* What goes wrong, until FAULTS_END. */
#include <stdio.h>

#include "tests/coordinator/simulation/simulation.h"

/* As often shorter than the heartbeat timeout as longer. */
static rw_time outage(simulation *sim) { return sim_below(sim, 2 * HEARTBEAT_TIMEOUT); }

static bool is_paused(const simulation *sim) { return sim->coordinator.suspended_until > sim->now; }

static bool has_started(const session *of) { return of->protocol.state != RW_PROTOCOL_IDLE; }

static session *either_session(simulation *sim, worker *of) {
  return has_started(&of->bulk) && sim_chance(sim, 50) ? &of->bulk : &of->control;
}

static void break_session(simulation *sim, const session *of) {
  if (of->stream != NULL) {
    network_break(sim, of->stream);
  }
}

static void break_stream(simulation *sim, worker *victim) {
  break_session(sim, either_session(sim, victim));
}

static void partition(simulation *sim, worker *victim) {
  network_cut_off(sim, victim, sim_below(sim, 2 * sim->outage_timeout), sim_chance(sim, 50));
}

static void send_lone_hello(simulation *sim, session *of) {
  stream *on = network_dial(sim, of, sim->leader);
  network_send_up(sim, on, session_forge_hello(sim, of));
  network_cancel(sim, on);
}

static void duplicate_hello(simulation *sim, worker *victim) {
  send_lone_hello(sim, either_session(sim, victim));
}

static void suspend(simulation *sim, worker *victim, rw_time span) {
  TRACE(sim, "%s#%d is suspended for %.3f s", WHO(victim), rw_seconds(span));
  sim_suspend(sim, &victim->process, span);
}

static void freeze(simulation *sim, worker *victim) { suspend(sim, victim, outage(sim)); }

static void pause_coordinator(simulation *sim, worker *unused) {
  (void)unused;
  if (!is_paused(sim)) {
    rw_time span = outage(sim);
    sim->reached->coordinator_paused_past_timeout += span > HEARTBEAT_TIMEOUT;
    coordinator_pause(sim, span);
  }
}

static void end_coordinator(simulation *sim) {
  sim->coordinator.ended = true;
  sim->coordinator_vanished = sim_chance(sim, 30);
  TRACE(sim, "the coordinator %s", sim->coordinator_vanished ? "dies with its host" : "is killed");
  FOR_EACH_WORKER(each, sim) {
    if (!sim->coordinator_vanished) {
      break_session(sim, &each->control);
      break_session(sim, &each->bulk);
    }
  }
}

static void kill_coordinator(simulation *sim, worker *unused) {
  (void)unused;
  if (!sim->config.durable && sim_chance(sim, 5)) {
    end_coordinator(sim);
  } else if (sim->config.durable && !is_paused(sim)) {
    takeover_happen(sim);
    coordinator_pause(sim,
                      sim_below(sim, sim_chance(sim, 25) ? 2 * HEARTBEAT_TIMEOUT : RW_SECOND / 10));
  }
}

static void pause_job(simulation *sim, worker *unused) {
  (void)unused;
  if (!is_paused(sim)) {
    rw_time span = outage(sim);
    sim->reached->job_paused_past_timeout += span > HEARTBEAT_TIMEOUT;
    coordinator_pause(sim, span);
    FOR_EACH_WORKER(each, sim) { suspend(sim, each, span); }
  }
}

static void pause_workers(simulation *sim, worker *unused) {
  (void)unused;
  rw_time span = outage(sim);
  FOR_EACH_WORKER(each, sim) { suspend(sim, each, span + sim_below(sim, HEARTBEAT_TIMEOUT)); }
}

static void replace(simulation *sim, void *subject) {
  const worker *dead = subject;
  worker *successor = worker_create(sim, REPLACEMENT, dead->name, dead->launch_rank, dead->group);
  if (successor != NULL) {
    worker_start(sim, successor);
  }
}

static void kill_worker(simulation *sim, worker *victim) {
  victim->vanished = sim_chance(sim, 30);
  worker_end(sim, victim, victim->vanished ? "dies with its host" : "is killed");
  if (victim->launch_rank < sim->config.world_size && sim_chance(sim, 40)) {
    sim_after(sim, sim_below(sim, 50 * RW_MILLISECOND), &sim->coordinator, coordinator_exited,
              victim);
  }
  if (sim_chance(sim, 60)) {
    sim_after(sim, sim_below(sim, RW_SECOND), NULL, replace, victim);
  }
}

static void leave(simulation *sim, worker *victim) {
  (void)sim;
  victim->wants_to_leave = victim->whole.generation > 0;
}

static void add_newcomer(simulation *sim, worker *unused) {
  (void)unused;
  char name[32];
  snprintf(name, sizeof name, "newcomer%d", sim->worker_count);
  int group = sim->grouped ? (int)sim_below(sim, GUESTS + 1) : 0;
  worker *newcomer = sim->table->generation == 0
                         ? NULL
                         : worker_create(sim, NEWCOMER, name, sim->worker_count, group);
  if (newcomer != NULL) {
    worker_start(sim, newcomer);
  }
}

/* Its Hello arrives at once, while the victim is known to hold what it claims. */
static void add_impostor(simulation *sim, worker *victim) {
  if (is_paused(sim) || !rw_worker_is_live(victim->state)) {
    return;
  }
  bool namesake = sim_chance(sim, 50);
  worker *impostor =
      namesake ? worker_create(sim, IMPOSTOR, victim->name,
                               (rw_rank)sim_below(sim, sim->config.world_size), victim->group)
               : worker_create(sim, IMPOSTOR, "impostor", victim->launch_rank, victim->group);
  if (impostor != NULL) {
    impostor->join_running = namesake && sim_chance(sim, 50);
    impostor->process.ended = true;
    stream *on = SIM_NEW(sim, stream);
    *on = (stream){.session = &impostor->control, .number = ++sim->stream_count};
    coordinator_receive(sim, on, session_forge_hello(sim, on->session));
  }
}

static void add_stray(simulation *sim, worker *unused) {
  (void)unused;
  const worker *model = sim->workers[sim_below(sim, sim->config.world_size)];
  worker *stray = worker_create(sim, STRAY, model->name, model->launch_rank, model->group);
  if (stray != NULL) {
    stray->instance = INSTANCE + 1;
    stray->join_running = sim_chance(sim, 50);
    send_lone_hello(sim, sim_chance(sim, 25) ? &stray->bulk : &stray->control);
    stray->process.ended = true;
  }
}

/* Otherwise a job with groups would seldom regroup as a whole before its shutdown. */
static void regroup_job(simulation *sim, worker *unused) {
  (void)unused;
  FOR_EACH_WORKER(each, sim) { each->whole.must_regroup |= sim->grouped; }
}

void faults_inject(simulation *sim, void *unused) {
  static void (*const faults[])(simulation *, worker *) = {break_stream,     break_stream,
                                                           break_stream,     break_stream,
                                                           break_stream,     duplicate_hello,
                                                           duplicate_hello,  partition,
                                                           freeze,           pause_coordinator,
                                                           pause_job,        kill_worker,
                                                           kill_worker,      leave,
                                                           add_newcomer,     add_impostor,
                                                           add_stray,        kill_coordinator,
                                                           kill_coordinator, kill_coordinator,
                                                           pause_workers,    regroup_job};
  if (sim_is_calm(sim) || sim->coordinator.ended) {
    return;
  }
  worker *victim = sim->workers[sim_below(sim, sim->worker_count)];
  if (!victim->process.ended && has_started(&victim->control)) {
    faults[sim_below(sim, RW_COUNT(faults))](sim, victim);
  }
  sim_after(sim, sim_below(sim, 2 * sim->fault_gap), NULL, faults_inject, unused);
}
