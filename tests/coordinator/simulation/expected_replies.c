/* The referee's model of rounds and of the store. It follows the requests in the order in which the
 * core gets them, and says what each one's answer must be. */
#include <string.h>

#include "tests/coordinator/simulation/simulation.h"

uint32_t code_bit(int32_t code) { return 1U << (code == RW_WORKER_LOST ? 31 : code % 31); }

bool is_open(const request *wait, request_kind kind) {
  return wait != NULL && wait->kind == kind && wait->taken_at != 0 && !wait->expected.decided;
}

static void decide_among(simulation *sim, request *wait, uint32_t codes) {
  TRACE(sim, "request %d of %s#%d must end, with a code in the set %#x", (int)wait->id,
        WHO(wait->from), codes);
  wait->expected.decided = true;
  wait->expected.codes = codes;
}

void expect_code(simulation *sim, request *wait, rw_status code) {
  decide_among(sim, wait, code_bit(code));
}

static void fail_somehow(simulation *sim, request *wait) {
  decide_among(sim, wait, ~code_bit(RW_OK));
}

void expect_failed_join(simulation *sim) {
  sim->reached->join_failed += !sim->join_failed;
  sim->join_failed = true;
  FOR_EACH_WORKER(each, sim) {
    if (is_open(each->waits[MAIN_THREAD], REGROUP)) {
      fail_somehow(sim, each->waits[MAIN_THREAD]);
    }
  }
}

void expect_failures_of(simulation *sim, worker *gone) {
  for (int thread = 0; thread < THREADS; thread++) {
    request *wait = gone->waits[thread];
    if (wait != NULL && is_open(wait, wait->kind)) {
      fail_somehow(sim, wait);
    }
  }
}

void expect_failed_pop(simulation *sim, request *pop) {
  uint32_t lost = 0;
  for (rw_rank rank = 0; rank < sim->table->size; rank++) {
    lost |= sim->table->members[rank]->state == RW_LOST ? 1U << rank : 0;
  }
  bool alone =
      lost != 0 && !sim->config.elastic && !is_open(pop->from->waits[MAIN_THREAD], REGROUP);
  if (sim->grouped) { /* the loss that it names may be in any group's ranks */
    lost = 0;
    alone = false;
    FOR_EACH_WORKER(each, sim) { alone |= each->state == RW_LOST && !sim->config.elastic; }
  }
  FOR_EACH_WORKER(each, sim) { alone &= each == pop->from || !rw_worker_is_live(each->state); }
  if (alone) {
    expect_code(sim, pop, RW_DEADLINE_EXCEEDED);
    pop->expected.blamed = lost;
    sim->reached->pop_failed_in_sole_survivor++;
  }
}

static bool is_in_same_group(const request *a, const request *b) {
  return a->own_group == b->own_group && (!a->own_group || a->from->group == b->from->group);
}

static bool meets(const request *other, const request *arrival) {
  return is_open(other, ARRIVAL) && other->round == arrival->round &&
         is_in_same_group(other, arrival) && strcmp(other->name, arrival->name) == 0;
}

static bool is_shutdown(const request *arrival) {
  return arrival->round == rankwire_v1_Arrival_SETTLE;
}

/* The set of ranks that the arrival waits for. */
static uint32_t missing(const simulation *sim, const request *arrival) {
  const member_table *table = table_of(sim, arrival);
  uint32_t ranks = 0;
  for (rw_rank rank = 0; rank < table->size; rank++) {
    const worker *member = table->members[rank];
    if (!meets(member->waits[MAIN_THREAD], arrival) && !rw_worker_is_gone(member->state)) {
      ranks |= 1U << rank;
    }
  }
  return ranks;
}

/* A shutdown also waits for a named group's workers that have no rank, or are about to start. */
static bool is_full(const simulation *sim, const request *arrival) {
  bool full = missing(sim, arrival) == 0;
  FOR_EACH_WORKER(each, sim) {
    if (full && is_shutdown(arrival) && each->group != 0 && !is_guest(sim, each)) {
      bool is_due = sim->config.elastic && each->state == RW_LOST && !each->replaced &&
                    each->launch_rank < sim->config.world_size &&
                    (sim->abandoned & (1U << each->launch_rank)) == 0;
      full = rw_worker_is_live(each->state) ? meets(each->waits[MAIN_THREAD], arrival) : !is_due;
    }
  }
  return full;
}

/* Where several causes hold, any of them may be given. Nothing outside its group is one. */
static bool fail_if_hopeless(simulation *sim, request *arrival) {
  const member_table *table = table_of(sim, arrival);
  uint32_t codes = 0;
  for (rw_rank rank = 0; rank < table->size; rank++) {
    const worker *member = table->members[rank];
    if (member->state == RW_LOST) {
      codes |= is_shutdown(arrival) && member->group != 0 ? 0 : code_bit(RW_WORKER_LOST);
      arrival->expected.blamed |= 1U << rank;
    } else if (member->state == RW_COMPLETED && !is_shutdown(arrival)) {
      codes |= code_bit(RW_UNAVAILABLE);
    } else if (is_regrouping(table, member)) {
      codes |= code_bit(RW_ABORTED);
    }
  }
  sim->reached->round_failed_by_loss += codes == code_bit(RW_WORKER_LOST);
  sim->reached->group_round_failed_by_loss +=
      arrival->own_group && codes == code_bit(RW_WORKER_LOST);
  sim->reached->round_failed_by_leave += codes == code_bit(RW_UNAVAILABLE);
  sim->reached->round_failed_by_regroup += codes == code_bit(RW_ABORTED);
  if (codes != 0) {
    decide_among(sim, arrival, codes);
  }
  return codes != 0;
}

static expectation outcome(simulation *sim, const request *arrival) {
  const member_table *table = table_of(sim, arrival);
  expectation result = {.decided = true, .codes = code_bit(RW_OK)};
  upb_StringView *values = sim_allocate(sim, (size_t)table->size * sizeof *values);
  FOR_EACH_WORKER(each, sim) {
    const request *other = each->waits[MAIN_THREAD];
    if (meets(other, arrival) && is_shutdown(arrival)) {
      result.flag |= other->had_calls;
    } else if (meets(other, arrival)) {
      CHECK(sim, other->position == arrival->position, "steps %d and %d have met", other->position,
            arrival->position);
      values[rank_in(table, each)] = other->value;
    }
  }
  result.values = values + arrival->root;
  if (arrival->round == rankwire_v1_Arrival_ALL_GATHER) {
    result.value_count = (size_t)table->size;
    sim->reached->gathered++;
  } else if (arrival->round == rankwire_v1_Arrival_BROADCAST) {
    result.value_count = 1;
    sim->reached->broadcast++;
  }
  return result;
}

static void release(simulation *sim, const request *arrival) {
  TRACE(sim, "the round of request %d is full", (int)arrival->id);
  expectation result = outcome(sim, arrival);
  bool completes = is_shutdown(arrival) && !result.flag;
  sim->reached->barrier_released += arrival->round == rankwire_v1_Arrival_BARRIER;
  sim->reached->wave_had_calls += result.flag;
  sim->reached->job_completed += completes;
  FOR_EACH_WORKER(each, sim) {
    bool lost = each->state == RW_LOST && each->rank != RW_NO_RANK;
    sim->reached->group_round_outlived_loss += lost && arrival->own_group;
    sim->reached->shutdown_outlived_loss += lost && completes;
    if (!meets(each->waits[MAIN_THREAD], arrival)) {
      continue;
    }
    each->waits[MAIN_THREAD]->expected = result;
    if (completes) {
      sim->reached->outsider_shut_down += each->rank == RW_NO_RANK;
      each->state = RW_COMPLETED;
      expect_failures_of(sim, each);
    }
  }
}

/* The first that the core got for this step of the program, from any worker; or NULL. */
static const request *first_abort(const simulation *sim, const request *arrival) {
  const request *first = NULL;
  FOR_EACH_WORKER(each, sim) {
    for (const request *other = each->latest; other != NULL; other = other->earlier) {
      if (other->kind == COLLECTIVE_ABORT && other->expected.codes == code_bit(RW_OK) &&
          is_in_same_group(other, arrival) && other->generation == arrival->generation &&
          other->position == arrival->position &&
          (first == NULL || other->taken_at < first->taken_at)) {
        first = other;
      }
    }
  }
  return first;
}

static void fail_if_aborted(simulation *sim, request *arrival) {
  const request *aborted =
      arrival->round <= rankwire_v1_Arrival_BROADCAST ? first_abort(sim, arrival) : NULL;
  if (aborted != NULL) {
    expect_code(sim, arrival, RW_UNKNOWN);
    arrival->expected.blamed = 1U << rank_in(table_of(sim, arrival), aborted->from);
    sim->reached->aborted_before_others += aborted->taken_at < arrival->taken_at;
    sim->reached->aborted_after_others += aborted->taken_at > arrival->taken_at;
    sim->reached->abort_outlived_coordinator += aborted->taken_at < sim->taken_over_at;
  }
}

void expect_for_rounds(simulation *sim) {
  FOR_EACH_WORKER(each, sim) {
    if (is_open(each->waits[MAIN_THREAD], ARRIVAL)) {
      fail_if_aborted(sim, each->waits[MAIN_THREAD]);
    }
  }
  FOR_EACH_WORKER(each, sim) {
    request *wait = each->waits[MAIN_THREAD];
    if (is_open(wait, ARRIVAL) && !fail_if_hopeless(sim, wait) && is_full(sim, wait)) {
      release(sim, wait);
    }
  }
}

static void hand_over_item(simulation *sim, request *pop) {
  expect_code(sim, pop, RW_OK);
  pop->expected.values = &sim->queue->value;
  pop->expected.value_count = 1;
  sim->queue = sim->queue->next;
  sim->reached->popped++;
}

static void push(simulation *sim, request *wait) {
  queue_item **end = &sim->queue;
  while (*end != NULL) {
    end = &(*end)->next;
  }
  *end = SIM_NEW(sim, queue_item);
  (*end)->value = wait->value;
  expect_code(sim, wait, RW_OK);
  request *first = NULL;
  FOR_EACH_WORKER(each, sim) {
    request *pop = each->waits[SIDE_THREAD];
    if (is_open(pop, POP) && (first == NULL || pop->taken_at < first->taken_at)) {
      first = pop;
    }
  }
  if (first != NULL) {
    hand_over_item(sim, first);
    sim->reached->waiter_woken++;
  }
}

static void take_store_request(simulation *sim, request *wait) {
  if (wait->kind == ADD) {
    sim->sum += wait->amount;
    wait->expected.number = sim->sum;
    expect_code(sim, wait, RW_OK);
    sim->reached->added++;
  } else if (wait->kind == PUSH) {
    push(sim, wait);
  } else if (sim->queue != NULL) {
    hand_over_item(sim, wait);
  } else if (wait->kind == TRY_POP) {
    expect_code(sim, wait, RW_OK);
  }
}

void expect_for_request(simulation *sim, request *wait) {
  static const char *const kinds[] = {"arrival", "regroup", "leave", "add",     "push",
                                      "pop",     "try-pop", "abort", "publish", "unpublish",
                                      "await",   "fetch",   "finish"};
  worker *from = wait->from;
  TRACE(sim, "core gets request %d of %s#%d: %s, round %d, generation %d, amount %d, %zu bytes",
        (int)wait->id, WHO(from), kinds[wait->kind], wait->round, (int)wait->generation,
        wait->amount, wait->value.size);
  CHECK(sim, wait->taken_at == 0, "the core had request %d sent twice", (int)wait->id);
  CHECK(sim, from->state != RW_LOST, "the core still reads from %s#%d, who is lost", WHO(from));
  wait->taken_at = sim->step;
  if (wait->kind == LEAVE) {
    expect_code(sim, wait, RW_OK);
    from->state = RW_COMPLETED;
    expect_failures_of(sim, from);
    sim->reached->left++;
  } else if (from->state == RW_COMPLETED || sim->join_failed) {
    fail_somehow(sim, wait);
  } else if (wait->kind >= PUBLISH) {
    snapshots_expect(sim, wait);
  } else if (wait->kind != ARRIVAL && wait->kind != REGROUP && wait->kind != COLLECTIVE_ABORT) {
    take_store_request(sim, wait);
  } else if (wait->join && from->group != 0 && sim->table->generation > 0) {
    expect_code(sim, wait, RW_OK);
    ++*(from->role == NEWCOMER ? &sim->reached->newcomer_in_at_once
                               : &sim->reached->replacement_in_at_once);
  } else if (rank_in(table_of(sim, wait), from) != RW_NO_RANK &&
             wait->generation != table_of(sim, wait)->generation) {
    expect_code(sim, wait, RW_ABORTED);
    sim->reached->old_generation_rejected++;
  } else if (wait->kind == COLLECTIVE_ABORT) {
    expect_code(sim, wait, RW_OK);
  }
  expect_for_rounds(sim);
}

/* A new coordinator does not know who gave up before it. */
static bool gave_up_since(const simulation *sim, const worker *member, const request *arrival) {
  for (const request *other = member->latest; other != NULL; other = other->earlier) {
    if (other->withdrawn_at > arrival->taken_at && other->withdrawn_at >= sim->taken_over_at &&
        other->kind == ARRIVAL && is_in_same_group(other, arrival) &&
        other->round == arrival->round && strcmp(other->name, arrival->name) == 0) {
      return true;
    }
  }
  return false;
}

/* A timeout names those that came and gave up while it waited only if nobody else is missing. */
static uint32_t to_blame(const simulation *sim, const request *arrival) {
  uint32_t absent = missing(sim, arrival);
  uint32_t never_came = absent;
  const member_table *table = table_of(sim, arrival);
  for (rw_rank rank = 0; rank < table->size; rank++) {
    if (gave_up_since(sim, table->members[rank], arrival)) {
      never_came &= ~(1U << rank);
    }
  }
  return never_came != 0 ? never_came : absent;
}

void expect_for_withdrawal(simulation *sim, request *wait) {
  TRACE(sim, "core gets the withdrawal of request %d", (int)wait->id);
  if (wait->expected.decided) {
    sim->reached->withdrawn_too_late++;
    return;
  }
  sim->reached->withdrawn++;
  wait->withdrawn_at = sim->step;
  bool by_rank = wait->kind == ARRIVAL && !(sim->grouped && is_shutdown(wait));
  wait->expected.blamed = by_rank ? to_blame(sim, wait) : 0;
  expect_code(sim, wait, RW_DEADLINE_EXCEEDED);
  if (sim->table->generation == 0) {
    expect_failed_join(sim);
  }
}
