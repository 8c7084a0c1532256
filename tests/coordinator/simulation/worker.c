/* What a worker does. Its main thread follows the job's program of collectives, and regroups when
 * one fails; a side thread uses the store and a snapshot. Once the faults have stopped, it shuts
 * down. In a job with named groups, each of those has a program of its own. */
#include <string.h>

#include "common/membership/rows.h"
#include "tests/coordinator/simulation/simulation.h"

worker *worker_create(simulation *sim, role kind, const char *name, rw_rank rank, int group) {
  if (sim->worker_count == MAX_WORKERS) {
    return NULL;
  }
  worker *self = SIM_NEW(sim, worker);
  sim->workers[sim->worker_count++] = self;
  *self = (worker){.role = kind,
                   .name = rw_view_copy(name, sim->arena).data,
                   .group = group,
                   .launch_rank = rank,
                   .incarnation = (uint64_t)sim->worker_count,
                   .join_running = kind == NEWCOMER,
                   .firewalled = !sim->single_fault && sim_chance(sim, 10),
                   .control = {.owner = self},
                   .bulk = {.owner = self, .bulk = true},
                   .whole = {.rank = RW_NO_RANK, .must_regroup = true},
                   .own = {.rank = RW_NO_RANK, .must_regroup = true},
                   .port_answered_charged = RW_NEVER,
                   .rank = RW_NO_RANK};
  return self;
}

void worker_end(simulation *sim, worker *self, const char *how) {
  TRACE(sim, "%s#%d %s", WHO(self), how);
  self->process.ended = true;
  stream *open[] = {self->control.stream, self->bulk.stream};
  for (size_t i = 0; i < RW_COUNT(open); i++) {
    if (open[i] != NULL && self->vanished) {
      open[i]->broken = true;
    } else if (open[i] != NULL) {
      network_cancel(sim, open[i]);
    }
  }
}

request *worker_find_request(const worker *self, uint64_t id) {
  request *found = self->latest;
  while (found != NULL && found->id != id) {
    found = found->earlier;
  }
  return found;
}

/* No two are alike. A few need the bulk stream, and a few need it only when gathered. */
static upb_StringView make_value(simulation *sim) {
  size_t size = 16;
  if (sim_chance(sim, 4)) {
    size = sim_chance(sim, 50) ? BULK_THRESHOLD + 1 : BULK_THRESHOLD - 200;
  }
  char *bytes = sim_allocate(sim, size);
  memcpy(bytes, &sim->random, sizeof sim->random);
  memcpy(bytes + size - sizeof sim->last_id, &sim->last_id, sizeof sim->last_id);
  return upb_StringView_FromDataAndSize(bytes, size);
}

static void time_out(simulation *sim, void *subject) {
  request *wait = subject;
  if (!wait->answered) {
    session_send(sim, wait, true);
  }
}

static rw_time choose_timeout(simulation *sim, const request *wait) {
  bool joining = wait->join;
  bool hasty_pop = (wait->kind == POP || wait->kind == AWAIT) && !wait->from->whole.must_regroup;
  if (hasty_pop || (!sim_is_calm(sim) && sim_chance(sim, joining ? 2 : 20))) {
    return sim_below(sim, RW_SECOND / 2);
  }
  return 3 * HEARTBEAT_TIMEOUT;
}

static void submit(simulation *sim, worker *self, int thread, request content) {
  request *wait = SIM_NEW(sim, request);
  *wait = content;
  wait->earlier = self->latest;
  wait->from = self;
  wait->id = ++sim->last_id;
  self->latest = self->waits[thread] = wait;
  session_send(sim, wait, false);
  /* Only these wait: the answer to any other must come unasked. */
  if (wait->kind == ARRIVAL || wait->kind == REGROUP || wait->kind == POP || wait->kind == AWAIT) {
    sim_after(sim, choose_timeout(sim, wait), &self->process, time_out, wait);
  }
}

static request regroup(simulation *sim, const worker *self, const view *of) {
  bool choosy = of->generation > 0 && self->has_started && !sim_is_calm(sim) && sim_chance(sim, 15);
  return (request){.kind = REGROUP,
                   .own_group = of == &self->own,
                   .join = !self->has_started,
                   .generation = self->has_started ? of->generation : 0,
                   .amount = choosy ? of->size : 0};
}

static request settle(simulation *sim, const worker *self) {
  return (request){.kind = ARRIVAL,
                   .generation = self->whole.generation,
                   .name = "",
                   .round = rankwire_v1_Arrival_SETTLE,
                   .had_calls = sim_chance(sim, 15)};
}

/* Such a guest stays until the job sends it away. */
static bool lingers(const worker *self) {
  return self->group == GUESTS && self->role == NEWCOMER && self->whole.rank == RW_NO_RANK &&
         self->incarnation % 2 == 0;
}

/* The same for every worker that is at the same position of the same generation. With named groups,
 * the program of the whole job has one step. */
static request next_in_program(simulation *sim, const worker *self, const view *of) {
  bool own = of == &self->own;
  uint64_t program = sim->program + (own ? (uint64_t)self->group << 48 : 0);
  uint64_t choice = sim_mix(program + (of->generation << 32) + (uint64_t)of->position);
  bool is_over = own ? choice % 64 == 0 && !lingers(self)
                     : choice % 64 == 0 || sim_is_calm(sim) || (sim->grouped && of->position > 0);
  request next = {.kind = ARRIVAL,
                  .own_group = own,
                  .generation = of->generation,
                  .position = of->position,
                  .name = ""};
  if (of->position < 0) {
    next.round = rankwire_v1_Arrival_READY;
  } else if (is_over) {
    next = settle(sim, self);
  } else if (choice % 64 < 6) {
    next = regroup(sim, self, of);
  } else {
    next.name = (choice >> 8) % 2 == 0 ? "" : "step";
    next.round = (int32_t)((choice >> 16) % 3);
    if (next.round == rankwire_v1_Arrival_BROADCAST) {
      next.root = (rw_rank)((choice >> 24) % (uint64_t)of->size);
    }
    if (next.round == rankwire_v1_Arrival_ALL_GATHER ||
        (next.round == rankwire_v1_Arrival_BROADCAST && next.root == of->rank)) {
      next.value = make_value(sim);
      next.kind = sim_chance(sim, 10) ? COLLECTIVE_ABORT : ARRIVAL;
    }
  }
  return next;
}

static void run_main(simulation *sim, void *subject) {
  worker *self = subject;
  bool in_group = self->group != 0 && !self->whole.must_regroup && self->whole.position > 0 &&
                  (!sim_is_calm(sim) || lingers(self));
  const view *of = in_group ? &self->own : &self->whole;
  if (self->wants_to_leave) {
    submit(sim, self, MAIN_THREAD, (request){.kind = LEAVE});
  } else {
    submit(sim, self, MAIN_THREAD,
           of->must_regroup ? regroup(sim, self, of) : next_in_program(sim, self, of));
  }
}

/* As from a thread that read the generation just before a regroup. */
static request outdated(simulation *sim, const worker *self, const view *of) {
  request late = sim_chance(sim, 70) ? next_in_program(sim, self, of) : regroup(sim, self, of);
  if (late.own_group != (of == &self->own)) {
    late = regroup(sim, self, of);
  }
  late.generation--;
  return late;
}

static request use_snapshot(simulation *sim, const worker *self) {
  static const request_kind kinds[] = {PUBLISH, PUBLISH, PUBLISH, UNPUBLISH,
                                       AWAIT,   FETCH,   FETCH,   FETCH};
  bool finishes = self->fetched_version > 0 && sim_chance(sim, 80);
  /* Or a version would seldom be fetched after its publisher has gone. */
  if (!finishes && sim->publication != NULL && rw_worker_is_gone(sim->publication->from->state) &&
      sim_chance(sim, 70)) {
    return (request){.kind = FETCH};
  }
  return (request){.kind = finishes ? FINISH : kinds[sim_below(sim, RW_COUNT(kinds))],
                   .amount = (int32_t)self->held_version};
}

static void run_side(simulation *sim, void *subject) {
  static const request_kind kinds[] = {ADD, ADD, PUSH, PUSH, POP, POP, TRY_POP};
  worker *self = subject;
  if (self->finished || sim_is_calm(sim)) {
    return;
  }
  request next = {.kind = self->whole.must_regroup && sim_chance(sim, 50)
                              ? POP
                              : kinds[sim_below(sim, RW_COUNT(kinds))]};
  const view *of = self->group != 0 && sim_chance(sim, 50) ? &self->own : &self->whole;
  if (self->has_started && of->generation > 1 && of->rank != RW_NO_RANK && sim_chance(sim, 20)) {
    next = outdated(sim, self, of);
  } else if (sim_chance(sim, self->fetched_version > 0 ? 70 : 30)) {
    next = use_snapshot(sim, self);
  } else if (next.kind == ADD) {
    next.amount = (int32_t)sim_below(sim, 2000) - 500;
  } else if (next.kind == PUSH) {
    next.value = make_value(sim);
  }
  submit(sim, self, SIDE_THREAD, next);
}

void worker_start(simulation *sim, void *subject) {
  session_start(sim, &((worker *)subject)->control);
  run_main(sim, subject);
}

void worker_take_table(simulation *sim, worker *self, const rankwire_v1_Table *table) {
  view *of = rankwire_v1_Table_own_group(table) ? &self->own : &self->whole;
  uint64_t generation = rankwire_v1_Table_generation(table);
  CHECK(sim, of->generation == 0 || generation == of->generation + 1,
        "%s#%d went from generation %d to %d", WHO(self), (int)of->generation, (int)generation);
  if (self->whole.generation == 0) {
    sim_after(sim, 0, &self->process, run_side, self);
  }
  of->generation = generation;
  of->size = 0;
  of->must_regroup &= of == &self->whole;
  rw_error error;
  for (rw_row_reader reader = {.table = table}; rw_rows_read(&reader, &error) != NULL;) {
    if (reader.row.info.rank != RW_NO_RANK && !reader.row.inherited) {
      of->rank = reader.row.incarnation == self->incarnation ? of->size : of->rank;
      of->size++;
    }
  }
  of->position = of->rank == RW_NO_RANK ? 1 : -1;
}

static void move_on(simulation *sim, worker *self, const request *done, int32_t code, bool flag) {
  view *of = done->own_group ? &self->own : &self->whole;
  if (done->kind == LEAVE) {
    self->finished = true;
  } else if (done->kind == REGROUP && code == RW_OK) {
    CHECK(sim, of->generation > done->generation, "%s#%d regrouped without a Table", WHO(self));
    of->must_regroup = false;
    self->has_started = true;
  } else if (done->kind == REGROUP) {
    bool retries = code == RW_DEADLINE_EXCEEDED && !sim_is_calm(sim) && self->role != FOUNDER;
    self->finished = !self->has_started && !retries;
    /* One that is in a named group can do without a rank in the whole job. */
    of->must_regroup = done->own_group || !self->has_started || of->rank != RW_NO_RANK;
  } else if (code == RW_OK && done->round == rankwire_v1_Arrival_SETTLE) {
    self->finished = !flag;
  } else if (code == RW_OK || code == RW_UNKNOWN) {
    of->position++;
  } else {
    of->must_regroup = code != RW_DEADLINE_EXCEEDED;
  }
}

void worker_take_response(simulation *sim, worker *self, const rankwire_v1_Response *response) {
  uint64_t id = rankwire_v1_Response_id(response);
  request *done = worker_find_request(self, id);
  if (done == NULL || done->answered) {
    sim_fail(sim, "%s#%d got an answer to request %d, for which it does not wait", WHO(self),
             (int)id);
    return;
  }
  done->answered = true;
  int thread = done == self->waits[MAIN_THREAD] ? MAIN_THREAD : SIDE_THREAD;
  self->waits[thread] = NULL;
  if (thread == MAIN_THREAD) {
    const rankwire_v1_Failure *failure = rankwire_v1_Response_failure(response);
    move_on(sim, self, done, failure == NULL ? RW_OK : rankwire_v1_Failure_code(failure),
            rankwire_v1_Response_flag(response));
  }
  if (!self->finished) {
    /* Now and then the main thread is slow to regroup, as if it wrote a checkpoint first. */
    bool slow = thread == MAIN_THREAD && self->whole.must_regroup && !sim_is_calm(sim) &&
                sim_chance(sim, self->whole.size == 2 ? 90 : 5);
    rw_time pause = sim_below(sim, (thread == MAIN_THREAD ? 200 : 800) * RW_MILLISECOND);
    sim_after(sim, slow ? 2 * HEARTBEAT_TIMEOUT : pause, &self->process,
              thread == MAIN_THREAD ? run_main : run_side, self);
  } else if (self->waits[MAIN_THREAD] == NULL && self->waits[SIDE_THREAD] == NULL) {
    worker_end(sim, self, "exits");
  }
}
