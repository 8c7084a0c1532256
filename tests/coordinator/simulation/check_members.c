/* After each step: who is lost, and whether that is right. */
#include <string.h>

#include "tests/coordinator/simulation/simulation.h"

/* The core's status, by incarnation. */
typedef struct report {
  const rankwire_v1_Worker *rows[MAX_WORKERS + 1];
} report;

static const worker *live_namesake(const simulation *sim, const worker *of) {
  FOR_EACH_WORKER(other, sim) {
    if (other != of && rw_worker_is_live(other->state) && strcmp(other->name, of->name) == 0) {
      return other;
    }
  }
  return NULL;
}

static bool succeeds_a_lost_member(const simulation *sim, const worker *of) {
  for (rw_rank rank = 0; rank < sim->table->size; rank++) {
    const worker *member = sim->table->members[rank];
    if (member->state == RW_LOST && (member->group == 0 || !member->replaced) &&
        strcmp(member->name, of->name) == 0) {
      return true;
    }
  }
  return false;
}

/* Whether a live worker keeps the job going. */
static bool is_running(const simulation *sim) {
  FOR_EACH_WORKER(each, sim) {
    if (rw_worker_is_live(each->state) && !is_guest(sim, each) &&
        (each->rank != RW_NO_RANK || each->group != 0)) {
      return true;
    }
  }
  return false;
}

bool members_must_admit(const simulation *sim, const worker *applicant) {
  if (applicant->role >= IMPOSTOR || sim->join_failed || live_namesake(sim, applicant) != NULL) {
    return false;
  }
  return sim->table->generation == 0 ||
         (is_running(sim) && (applicant->join_running || succeeds_a_lost_member(sim, applicant)));
}

void members_heard(simulation *sim, const stream *on) {
  worker *from = on->session->owner;
  if (from->state == RW_UNINITED) {
    CHECK(sim, from->role != STRAY, "%s#%d, of another instance, was let in", WHO(from));
    CHECK(sim, from->role != IMPOSTOR && live_namesake(sim, from) == NULL,
          "%s#%d was let in with the name or rank of a live worker", WHO(from));
    FOR_EACH_WORKER(each, sim) {
      each->replaced |= each->state != RW_UNINITED && strcmp(each->name, from->name) == 0;
    }
    from->state = RW_RUNNING;
  }
  from->held_by_core = on;
  from->host_answered = sim->place_claimed = false;
  from->heard_running = sim->heard_running = sim_running_time(sim, &sim->coordinator);
  from->heard_charged = sim->heard_charged = sim_charged_time(sim, &sim->coordinator);
}

/* Its silence counts only 5 s after the takeover, and a second later for each that returns. */
void members_expect_back(simulation *sim, worker *member) {
  member->heard_charged = sim_charged_time(sim, &sim->coordinator) + (5 * RW_SECOND);
  member->heard_running =
      sim_running_time(sim, &sim->coordinator) + ((6 + sim->worker_count) * RW_SECOND);
  member->port_answered = member->port_refuses = false;
  sim->heard_running = sim_running_time(sim, &sim->coordinator);
  sim->heard_charged = sim_charged_time(sim, &sim->coordinator);
}

static void index_rows(simulation *sim, report *into, const rankwire_v1_WorkerStatus *const *rows,
                       size_t count) {
  for (size_t i = 0; i < count; i++) {
    const rankwire_v1_Worker *row = rankwire_v1_WorkerStatus_worker(rows[i]);
    uint64_t incarnation = rankwire_v1_Worker_incarnation(row);
    if (incarnation > (uint64_t)sim->worker_count ||
        (incarnation != 0 && into->rows[incarnation] != NULL)) {
      sim_fail(sim, "the status lists #%d twice, or has made it up", (int)incarnation);
    } else {
      into->rows[incarnation] = row;
    }
  }
}

static report read_report(simulation *sim, upb_Arena *arena) {
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(arena);
  rw_job_describe(sim->job, status, arena);
  report result = {0};
  size_t count = 0;
  const rankwire_v1_WorkerStatus *const *table = rankwire_v1_JobStatus_workers(status, &count);
  index_rows(sim, &result, table, count);
  const rankwire_v1_WorkerStatus *const *waiting = rankwire_v1_JobStatus_candidates(status, &count);
  index_rows(sim, &result, waiting, count);
  return result;
}

static void review_loss_by_silence(simulation *sim, const worker *lost) {
  /* The core dates a message by the tick before it, which a pause can leave two periods behind. */
  rw_time now = sim_charged_time(sim, &sim->coordinator) + (2 * TICK);
  rw_time running = sim_running_time(sim, &sim->coordinator);
  CHECK(sim,
        now - lost->heard_charged > (lost->host_answered ? HEARTBEAT_TIMEOUT : sim->outage_timeout),
        "%s#%d is LOST without proof, after a silence of only %.3f s", WHO(lost),
        rw_seconds(running - lost->heard_running));
  if (running - sim->heard_running > HEARTBEAT_TIMEOUT / 2 && lost->port_answered) {
    bool expired = now - sim->heard_charged > JOIN_TIMEOUT;
    CHECK(sim, expired || sim->place_claimed, "%s#%d is LOST, and the whole job is only suspended",
          WHO(lost));
    ++*(expired ? &sim->reached->suspended_job_freed : &sim->reached->restart_let_in);
  }
  sim->reached->lost_by_silence++;
  ++*(lost->host_answered ? &sim->reached->lost_frozen : &sim->reached->lost_unreachable);
}

static void review_loss(simulation *sim, worker *lost) {
  TRACE(sim, "%s#%d is LOST", WHO(lost));
  if (!lost->proven_dead && !lost->port_refuses) {
    review_loss_by_silence(sim, lost);
  }
  CHECK(sim, !sim->single_fault || lost->lost_by != 0 || lost->process.ended,
        "%s#%d is LOST, and nothing is wrong with it", WHO(lost));
  sim->reached->lost_alive += !lost->process.ended;
  lost->state = RW_LOST;
  lost->lost_at = sim->step;
  expect_failures_of(sim, lost);
  if (sim->table->generation == 0 && sim->config.elastic) {
    sim->reached->place_freed++;
  } else if (sim->table->generation == 0) {
    expect_failed_join(sim);
  }
}

static void review_survivor(simulation *sim, const worker *live) {
  rw_time now = sim_running_time(sim, &sim->coordinator);
  rw_time silence = now - live->heard_running;
  CHECK(sim, !live->proven_dead, "%s#%d is proven dead, and not LOST", WHO(live));
  /* An outage may end just in time, and the worker then prove frozen. */
  rw_time allowed = sim->outage_timeout + HEARTBEAT_TIMEOUT + (2 * INTERVAL) + (3 * TICK);
  if (live->heard_running <= sim->paused_running + INTERVAL + (4 * TICK)) {
    /* Since a suspension, each worker that has returned has given it more time. */
    silence = now - RW_MAX(sim->paused_running, live->heard_running);
    allowed *= sim->worker_count;
  }
  bool all_silent = now - sim->heard_running > 2 * INTERVAL;
  CHECK(sim,
        silence <= allowed && (live->lost_by == 0 || sim->now <= live->lost_by ||
                               (all_silent && now - sim->heard_running <= JOIN_TIMEOUT)),
        "%s#%d has been silent for %.3f s, and is not LOST", WHO(live),
        rw_seconds(now - live->heard_running));
}

/* Notes the last time at which the core may have taken the job for suspended. */
static void review_suspension(simulation *sim) {
  rw_time now = sim_running_time(sim, &sim->coordinator);
  rw_time silence = now - sim->heard_running;
  if ((silence > 2 * INTERVAL && silence <= JOIN_TIMEOUT) ||
      sim->coordinator.suspensions > sim->suspensions_seen) {
    sim->paused_running = now;
  }
  sim->suspensions_seen = sim->coordinator.suspensions;
}

static void review_state(simulation *sim, const report *status, const worker *who) {
  const rankwire_v1_Worker *row = status->rows[who->incarnation];
  if (rw_worker_is_live(who->state)) {
    review_survivor(sim, who);
    CHECK(sim, row != NULL, "%s#%d is live, and the status does not list it", WHO(who));
  }
  bool is_candidate = who->rank == RW_NO_RANK && who->group == 0 && rw_worker_is_live(who->state);
  if (row != NULL && !is_candidate) {
    CHECK(sim, rankwire_v1_Worker_state(row) == (int32_t)who->state,
          "%s#%d is in state %d, and should be in %d", WHO(who), rankwire_v1_Worker_state(row),
          who->state);
    CHECK(sim, sim->table->generation == 0 || rankwire_v1_Worker_rank(row) == shown_rank(sim, who),
          "%s#%d is shown with rank %d", WHO(who), rankwire_v1_Worker_rank(row));
  }
}

/* Nobody is left to let the candidates in, and the guests are sent away. */
static void end_job(simulation *sim) {
  FOR_EACH_WORKER(each, sim) {
    if (rw_worker_is_live(each->state) && is_guest(sim, each)) {
      each->state = RW_COMPLETED;
      sim->reached->guest_sent_away++;
    }
    expect_failures_of(sim, each);
  }
}

void members_review(simulation *sim, bool quiet) {
  review_suspension(sim);
  /* Most steps are quiet, and to read the status is most of the cost of one. The next step that is
   * not quiet would still show a change. */
  if (quiet) {
    FOR_EACH_WORKER(each, sim) {
      if (rw_worker_is_live(each->state)) {
        review_survivor(sim, each);
      }
    }
    return;
  }
  generations_review(sim);
  for (int i = 0; i < sim->loss_count; i++) {
    review_loss(sim, sim->losses[i]);
    expect_for_rounds(sim);
  }
  sim->loss_count = 0;
  expect_for_rounds(sim);
  if (sim->table->generation > 0 && !is_running(sim)) {
    end_job(sim);
  }
  generations_check_none_is_due(sim);
  char memory[8192]; /* saves an allocation at every step */
  upb_Arena *arena = upb_Arena_Init(memory, sizeof memory, &upb_alloc_global);
  report status = read_report(sim, arena);
  FOR_EACH_WORKER(each, sim) { review_state(sim, &status, each); }
  upb_Arena_Free(arena);
}
