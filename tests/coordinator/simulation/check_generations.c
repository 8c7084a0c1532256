/* After each step: which generations have formed, of the whole job and of its named groups, and
 * whether they have the right members. The status does not list all of those, so this reads the
 * core's own tables. */
#include <string.h>

#include "coordinator/core/job_internal.h"
#include "tests/coordinator/simulation/simulation.h"

const member_table *table_of(const simulation *sim, const request *wait) {
  return wait->own_group ? sim->group_tables[wait->from->group] : sim->table;
}

rw_rank rank_in(const member_table *table, const worker *who) {
  for (rw_rank rank = 0; rank < table->size; rank++) {
    if (table->members[rank] == who) {
      return rank;
    }
  }
  return RW_NO_RANK;
}

rw_rank shown_rank(const simulation *sim, const worker *who) {
  for (rw_rank rank = 0; who->group != 0 && rank < sim->table->size; rank++) {
    if (strcmp(sim->table->members[rank]->name, who->name) == 0) {
      return rank;
    }
  }
  return who->rank;
}

bool is_guest(const simulation *sim, const worker *who) {
  return who->group != 0 && (sim->initial_groups & (1U << who->group)) == 0 &&
         who->rank == RW_NO_RANK;
}

static bool belongs(const member_table *table, const worker *who) {
  return table->group == 0 || who->group == table->group;
}

bool is_regrouping(const member_table *table, const worker *who) {
  const request *wait = who->waits[MAIN_THREAD];
  return belongs(table, who) && is_open(wait, REGROUP) && wait->own_group == (table->group != 0);
}

/* Whether no generation may follow `table` without this worker. */
static bool is_needed(const simulation *sim, const member_table *table, const worker *who) {
  if (!rw_worker_is_live(who->state) || !belongs(table, who)) {
    return false;
  }
  if (table->group != 0 || shown_rank(sim, who) != RW_NO_RANK) {
    return true;
  }
  bool succeeds = who->group != 0 && !is_guest(sim, who);
  for (rw_rank rank = 0; rank < table->size; rank++) {
    succeeds &= rw_worker_is_gone(table->members[rank]->state);
  }
  return succeeds;
}

static bool is_lost_in_this_step(const simulation *sim, const worker *who) {
  bool lost = false;
  for (int i = 0; i < sim->loss_count; i++) {
    lost |= sim->losses[i] == who;
  }
  return lost;
}

static void add_member(simulation *sim, member_table *next, worker *member) {
  rw_rank former = rank_in(next->earlier, member);
  for (rw_rank rank = 0; rank < next->size; rank++) {
    const worker *before = next->members[rank];
    CHECK(sim, strcmp(before->name, member->name) != 0, "two members are called %s", before->name);
    CHECK(sim, former == RW_NO_RANK || rank_in(next->earlier, before) < former,
          "%s and %s have changed their order", before->name, member->name);
  }
  CHECK(sim, belongs(next, member), "%s#%d is in another's group", WHO(member));
  if (next->group == 0) {
    CHECK(sim, next->generation > 1 || member->launch_rank == next->size,
          "%s#%d did not get the rank that it claimed", WHO(member));
    bool joins = next->generation > 1 && former == RW_NO_RANK;
    sim->reached->replacement_let_in += joins && member->role == REPLACEMENT;
    sim->reached->newcomer_let_in += joins && member->role == NEWCOMER;
    sim->reached->outsider_got_rank += joins && member->group != 0;
  }
  next->members[next->size++] = member;
}

static void end_regroups(simulation *sim, const member_table *next) {
  for (rw_rank rank = 0; rank < next->size; rank++) {
    const worker *member = next->members[rank];
    request *wait = member->waits[MAIN_THREAD];
    if (!is_regrouping(next, member)) {
      sim_fail(sim, "generation %d has %s#%d, who was not waiting for it", (int)next->generation,
               WHO(member));
      return;
    }
    CHECK(sim, next->size >= wait->amount, "generation %d has %d workers, and %s asked for %d",
          (int)next->generation, next->size, member->name, wait->amount);
    expect_code(sim, wait, RW_OK);
  }
}

/* NULL unless the core has a generation after `last`. */
static member_table *read_generation(simulation *sim, member_table *last) {
  const rw_group *group = rw_group_find(sim->job, rw_view(group_names[last->group]));
  if (group == NULL || group->generation == last->generation) {
    return NULL;
  }
  TRACE(sim, "generation %d of \"%s\" forms, with %d workers", (int)group->generation, group->name,
        group->size);
  member_table *next = SIM_NEW(sim, member_table);
  *next = (member_table){last, last->group, .generation = last->generation + 1};
  CHECK(sim, group->generation == next->generation, "\"%s\" jumped to generation %d", group->name,
        (int)group->generation);
  for (rw_rank rank = 0; rank < group->size; rank++) {
    add_member(sim, next, sim->workers[group->members[rank]->row.incarnation - 1]);
  }
  FOR_EACH_WORKER(each, sim) {
    CHECK(sim,
          !is_needed(sim, last, each) || rank_in(next, each) != RW_NO_RANK ||
              is_lost_in_this_step(sim, each),
          "generation %d of \"%s\" has formed without %s#%d", (int)next->generation, group->name,
          WHO(each));
  }
  return next;
}

static void take_job_generation(simulation *sim, member_table *next) {
  CHECK(sim, next->generation > 1 || next->size == sim->config.world_size,
        "the job formed with %d workers", next->size);
  end_regroups(sim, next);
  FOR_EACH_WORKER(each, sim) {
    request *wait = each->waits[MAIN_THREAD];
    each->rank = rank_in(next, each);
    if (is_open(wait, ARRIVAL) && wait->round == rankwire_v1_Arrival_SETTLE) {
      wait->expected =
          (expectation){true, .codes = code_bit(RW_ABORTED) | code_bit(RW_WORKER_LOST)};
    }
  }
  sim->table = next;
  ++*(next->generation == 1 ? &sim->reached->job_formed : &sim->reached->regrouped);
}

static void count_group_regroup(simulation *sim, const member_table *next) {
  sim->reached->group_regrouped++;
  sim->reached->guests_formed += next->group == GUESTS;
  FOR_EACH_WORKER(each, sim) {
    sim->reached->groups_regrouped_at_once += each->group != 0 && each->group != next->group &&
                                              is_regrouping(sim->group_tables[each->group], each);
  }
}

void generations_review(simulation *sim) {
  bool starting = sim->table->generation == 0;
  member_table *next = read_generation(sim, sim->table);
  if (next != NULL) {
    take_job_generation(sim, next);
  }
  for (int group = 1; sim->grouped && group <= GUESTS; group++) {
    next = read_generation(sim, sim->group_tables[group]);
    if (next != NULL && starting) {
      sim->initial_groups |= 1U << group;
    } else if (next != NULL) {
      end_regroups(sim, next);
      count_group_regroup(sim, next);
    }
    sim->group_tables[group] = next != NULL ? next : sim->group_tables[group];
  }
}

static void check_not_due(simulation *sim, const member_table *table) {
  int waiting = 0;
  int needed = 0;
  int absent = 0;
  int wanted = sim->table->generation == 0 ? sim->config.world_size : 0;
  FOR_EACH_WORKER(each, sim) {
    needed += is_needed(sim, table, each);
    if (is_regrouping(table, each)) {
      waiting++;
      wanted = RW_MAX(wanted, each->waits[MAIN_THREAD]->amount);
    } else {
      absent += is_needed(sim, table, each);
    }
  }
  if (sim->table->generation == 0 || (needed > 0 && absent == 0)) {
    CHECK(sim, waiting < wanted, "everyone waits for generation %d of \"%s\", and it does not form",
          (int)table->generation + 1, group_names[table->group]);
    sim->reached->regroup_short_of_workers += sim->table->generation > 0;
  }
}

void generations_check_none_is_due(simulation *sim) {
  check_not_due(sim, sim->table);
  for (int group = 1; sim->grouped && group <= GUESTS; group++) {
    check_not_due(sim, sim->group_tables[group]);
  }
}
