/* What a worker does. Its main thread follows the job's program of collectives, and regroups when
 * one fails; a side thread uses the store and a snapshot. Once the faults have stopped, it shuts
 * down. */
#include <string.h>

#include "common/membership/rows.h"
#include "tests/coordinator/simulation/simulation.h"

worker *worker_create(simulation *sim, role kind, const char *name, rw_rank rank) {
  if (sim->worker_count == MAX_WORKERS) {
    return NULL;
  }
  worker *self = SIM_NEW(sim, worker);
  sim->workers[sim->worker_count++] = self;
  *self = (worker){.role = kind,
                   .name = rw_view_copy(name, sim->arena).data,
                   .launch_rank = rank,
                   .incarnation = (uint64_t)sim->worker_count,
                   .join_running = kind == NEWCOMER,
                   .firewalled = !sim->single_fault && sim_chance(sim, 10),
                   .control = {.owner = self},
                   .bulk = {.owner = self, .bulk = true},
                   .must_regroup = true,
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
  bool joining = wait->kind == REGROUP && wait->generation == 0;
  bool hasty_pop = (wait->kind == POP || wait->kind == AWAIT) && !wait->from->must_regroup;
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

static request regroup(simulation *sim, const worker *self) {
  bool choosy = self->generation > 0 && !sim_is_calm(sim) && sim_chance(sim, 15);
  return (request){
      .kind = REGROUP, .generation = self->generation, .amount = choosy ? self->size : 0};
}

/* The same for every worker that is at the same position of the same generation. */
static request next_in_program(simulation *sim, const worker *self) {
  uint64_t choice = sim_mix(sim->program + (self->generation << 32) + (uint64_t)self->position);
  request next = {
      .kind = ARRIVAL, .generation = self->generation, .position = self->position, .name = ""};
  if (self->position < 0) {
    next.round = rankwire_v1_Arrival_READY;
  } else if (sim_is_calm(sim) || choice % 64 == 0) {
    next.round = rankwire_v1_Arrival_SETTLE;
    next.had_calls = sim_chance(sim, 15);
  } else if (choice % 64 < 6) {
    next = regroup(sim, self);
  } else {
    next.name = (choice >> 8) % 2 == 0 ? "" : "step";
    next.round = (int32_t)((choice >> 16) % 3);
    if (next.round == rankwire_v1_Arrival_BROADCAST) {
      next.root = (rw_rank)((choice >> 24) % (uint64_t)self->size);
    }
    if (next.round == rankwire_v1_Arrival_ALL_GATHER ||
        (next.round == rankwire_v1_Arrival_BROADCAST && next.root == self->table_rank)) {
      next.value = make_value(sim);
      next.kind = sim_chance(sim, 10) ? COLLECTIVE_ABORT : ARRIVAL;
    }
  }
  return next;
}

static void run_main(simulation *sim, void *subject) {
  worker *self = subject;
  if (self->wants_to_leave) {
    submit(sim, self, MAIN_THREAD, (request){.kind = LEAVE});
  } else {
    submit(sim, self, MAIN_THREAD,
           self->must_regroup ? regroup(sim, self) : next_in_program(sim, self));
  }
}

/* As from a thread that read the generation just before a regroup. */
static request outdated(simulation *sim, const worker *self) {
  request late = sim_chance(sim, 70) ? next_in_program(sim, self) : regroup(sim, self);
  late.generation--;
  return late;
}

static request use_snapshot(simulation *sim, const worker *self) {
  static const request_kind kinds[] = {PUBLISH, PUBLISH, PUBLISH, UNPUBLISH,
                                       AWAIT,   FETCH,   FETCH,   FETCH};
  bool finishes = self->fetched_version > 0 && sim_chance(sim, 80);
  return (request){.kind = finishes ? FINISH : kinds[sim_below(sim, RW_COUNT(kinds))],
                   .amount = (int32_t)self->held_version};
}

static void run_side(simulation *sim, void *subject) {
  static const request_kind kinds[] = {ADD, ADD, PUSH, PUSH, POP, POP, TRY_POP};
  worker *self = subject;
  if (self->finished || sim_is_calm(sim)) {
    return;
  }
  request next = {.kind = self->must_regroup && sim_chance(sim, 50)
                              ? POP
                              : kinds[sim_below(sim, RW_COUNT(kinds))]};
  if (self->generation > 1 && sim_chance(sim, 20)) {
    next = outdated(sim, self);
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
  uint64_t generation = rankwire_v1_Table_generation(table);
  CHECK(sim, self->generation == 0 || generation == self->generation + 1,
        "%s#%d went from generation %d to %d", WHO(self), (int)self->generation, (int)generation);
  if (self->generation == 0) {
    sim_after(sim, 0, &self->process, run_side, self);
  }
  self->generation = generation;
  self->size = 0;
  rw_error error;
  for (rw_row_reader reader = {.table = table}; rw_rows_read(&reader, &error) != NULL;) {
    self->table_rank = reader.row.incarnation == self->incarnation ? self->size : self->table_rank;
    self->size++;
  }
}

static void move_on(simulation *sim, worker *self, const request *done, int32_t code, bool flag) {
  if (done->kind == LEAVE) {
    self->finished = true;
  } else if (done->kind == REGROUP && code == RW_OK) {
    CHECK(sim, self->generation > done->generation, "%s#%d regrouped without a Table", WHO(self));
    self->must_regroup = false;
    self->position = -1;
  } else if (done->kind == REGROUP) {
    bool retries = code == RW_DEADLINE_EXCEEDED && !sim_is_calm(sim) && self->role != FOUNDER;
    self->finished = self->generation == 0 && !retries;
    self->must_regroup = true;
  } else if (code == RW_OK && done->round == rankwire_v1_Arrival_SETTLE) {
    self->finished = !flag;
  } else if (code == RW_OK || code == RW_UNKNOWN) {
    self->position++;
  } else {
    self->must_regroup = code != RW_DEADLINE_EXCEEDED;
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
    bool slow = thread == MAIN_THREAD && self->must_regroup && !sim_is_calm(sim) &&
                sim_chance(sim, self->size == 2 ? 90 : 5);
    rw_time pause = sim_below(sim, (thread == MAIN_THREAD ? 200 : 800) * RW_MILLISECOND);
    sim_after(sim, slow ? 2 * HEARTBEAT_TIMEOUT : pause, &self->process,
              thread == MAIN_THREAD ? run_main : run_side, self);
  } else if (self->waits[MAIN_THREAD] == NULL && self->waits[SIDE_THREAD] == NULL) {
    worker_end(sim, self, "exits");
  }
}
