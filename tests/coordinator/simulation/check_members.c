/* After each step: who is lost, and whether that is right; and how each generation comes about. */
#include <string.h>

#include "tests/coordinator/simulation/simulation.h"

/* The core's status, by incarnation. */
typedef struct report {
  uint64_t generation;
  const rankwire_v1_Worker *rows[MAX_WORKERS + 1];
  const rankwire_v1_WorkerStatus *const *table;
  size_t size;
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
    if (member->state == RW_LOST && strcmp(member->name, of->name) == 0) {
      return true;
    }
  }
  return false;
}

static int count_live_members(const simulation *sim) {
  int count = 0;
  for (rw_rank rank = 0; rank < sim->table->size; rank++) {
    count += rw_worker_is_live(sim->table->members[rank]->state);
  }
  return count;
}

bool members_must_admit(const simulation *sim, const worker *applicant) {
  if (applicant->role >= IMPOSTOR || sim->join_failed || live_namesake(sim, applicant) != NULL) {
    return false;
  }
  return sim->table->generation == 0 ||
         (count_live_members(sim) > 0 &&
          (applicant->join_running || succeeds_a_lost_member(sim, applicant)));
}

void members_heard(simulation *sim, const stream *on) {
  worker *from = on->session->owner;
  if (from->state == RW_UNINITED) {
    CHECK(sim, from->role != STRAY, "%s#%d, of another instance, was let in", WHO(from));
    CHECK(sim, from->role != IMPOSTOR && live_namesake(sim, from) == NULL,
          "%s#%d was let in with the name or rank of a live worker", WHO(from));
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
  report result = {.generation = rankwire_v1_JobStatus_generation(status)};
  result.table = rankwire_v1_JobStatus_workers(status, &result.size);
  index_rows(sim, &result, result.table, result.size);
  size_t count = 0;
  const rankwire_v1_WorkerStatus *const *waiting = rankwire_v1_JobStatus_candidates(status, &count);
  index_rows(sim, &result, waiting, count);
  return result;
}

/* A lost worker may also have dropped out of the status. */
static bool is_reported_lost(const report *status, const worker *who) {
  const rankwire_v1_Worker *row = status->rows[who->incarnation];
  return row == NULL || rankwire_v1_Worker_state(row) == rankwire_v1_LOST;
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

static void review_state(simulation *sim, const report *status, worker *who) {
  if (rw_worker_is_live(who->state) && is_reported_lost(status, who)) {
    review_loss(sim, who);
  } else if (rw_worker_is_live(who->state)) {
    review_survivor(sim, who);
  }
  const rankwire_v1_Worker *row = status->rows[who->incarnation];
  bool is_candidate = who->rank == RW_NO_RANK && rw_worker_is_live(who->state);
  if (row != NULL && !is_candidate) {
    CHECK(sim, rankwire_v1_Worker_state(row) == (int32_t)who->state,
          "%s#%d is in state %d, and should be in %d", WHO(who), rankwire_v1_Worker_state(row),
          who->state);
  }
}

static void add_member(simulation *sim, member_table *next, worker *member) {
  request *wait = member->waits[MAIN_THREAD];
  if (!is_open(wait, REGROUP)) {
    sim_fail(sim, "generation %d has %s#%d, who was not waiting for it", (int)next->generation,
             WHO(member));
    return;
  }
  for (rw_rank rank = 0; rank < next->size; rank++) {
    const worker *before = next->members[rank];
    CHECK(sim, strcmp(before->name, member->name) != 0, "two members are called %s", before->name);
    CHECK(sim, member->rank == RW_NO_RANK || before->rank < member->rank,
          "%s and %s have changed their order", before->name, member->name);
  }
  CHECK(sim, next->generation > 1 || member->launch_rank == next->size,
        "%s#%d did not get the rank that it claimed", WHO(member));
  bool joins = next->generation > 1 && member->rank == RW_NO_RANK;
  sim->reached->replacement_let_in += joins && member->role == REPLACEMENT;
  sim->reached->newcomer_let_in += joins && member->role == NEWCOMER;
  next->members[next->size++] = member;
}

static void review_generation(simulation *sim, const report *status) {
  TRACE(sim, "generation %d forms, with %zu workers", (int)status->generation, status->size);
  member_table *next = SIM_NEW(sim, member_table);
  *next = (member_table){.earlier = sim->table, .generation = sim->table->generation + 1};
  for (size_t rank = 0; rank < status->size; rank++) {
    uint64_t incarnation =
        rankwire_v1_Worker_incarnation(rankwire_v1_WorkerStatus_worker(status->table[rank]));
    if (incarnation == 0 || incarnation > (uint64_t)sim->worker_count) {
      sim_fail(sim, "nobody has rank %zu of generation %d", rank, (int)next->generation);
      return;
    }
    add_member(sim, next, sim->workers[incarnation - 1]);
  }
  CHECK(sim, next->generation > 1 || next->size == sim->config.world_size,
        "the job formed with %d workers", next->size);
  /* One that this leaves out counts as lost, and must deserve that. */
  FOR_EACH_WORKER(each, sim) { each->rank = RW_NO_RANK; }
  for (rw_rank rank = 0; rank < next->size; rank++) {
    request *wait = next->members[rank]->waits[MAIN_THREAD];
    CHECK(sim, next->size >= wait->amount, "generation %d has %d workers, and %s asked for %d",
          (int)next->generation, next->size, wait->from->name, wait->amount);
    expect_code(sim, wait, RW_OK);
    next->members[rank]->rank = rank;
  }
  sim->table = next;
  ++*(next->generation == 1 ? &sim->reached->job_formed : &sim->reached->regrouped);
}

static void check_no_regroup_is_due(simulation *sim) {
  int waiting = 0;
  int members = 0;
  int needed = sim->table->generation == 0 ? sim->config.world_size : 0;
  FOR_EACH_WORKER(each, sim) {
    if (is_open(each->waits[MAIN_THREAD], REGROUP)) {
      waiting++;
      members += each->rank != RW_NO_RANK;
      needed = RW_MAX(needed, each->waits[MAIN_THREAD]->amount);
    }
  }
  if (sim->table->generation == 0 || (members > 0 && members == count_live_members(sim))) {
    CHECK(sim, waiting < needed, "everyone waits for generation %d, and it does not form",
          (int)sim->table->generation + 1);
    sim->reached->regroup_short_of_workers += members > 0;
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
  char memory[8192]; /* saves an allocation at every step */
  upb_Arena *arena = upb_Arena_Init(memory, sizeof memory, &upb_alloc_global);
  report status = read_report(sim, arena);
  if (status.generation != sim->table->generation) {
    review_generation(sim, &status);
    CHECK(sim, status.generation == sim->table->generation, "the job jumped to generation %d",
          (int)status.generation);
  }
  FOR_EACH_WORKER(each, sim) { review_state(sim, &status, each); }
  upb_Arena_Free(arena);
  expect_for_rounds(sim);
  check_no_regroup_is_due(sim);
  if (sim->table->generation > 0 && count_live_members(sim) == 0) {
    /* Nobody is left to let the candidates in. */
    FOR_EACH_WORKER(each, sim) { expect_failures_of(sim, each); }
  }
}
