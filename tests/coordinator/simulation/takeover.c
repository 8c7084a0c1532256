/* A durable job's log, and another coordinator that takes the job over from it. The service holds
 * back what a step sends until that is committed, so a step that a crash undoes is no different
 * from a message that the network has lost. Hence a takeover here follows a commit. */
#include "coordinator/core/persistence.h"
#include "tests/coordinator/simulation/simulation.h"

void takeover_commit(simulation *sim) {
  bool whole = sim_chance(sim, 5);
  if (!whole && !rw_job_has_changed(sim->job)) {
    return;
  }
  upb_Arena *arena = rw_arena_create();
  rankwire_storage_Job *saved = rankwire_storage_Job_new(arena);
  rw_job_save(sim->job, whole, saved, arena);
  queue_item *entry = SIM_NEW(sim, queue_item);
  entry->value.data = rankwire_storage_Job_serialize(saved, sim->arena, &entry->value.size);
  upb_Arena_Free(arena);
  *(whole || sim->log == NULL ? &sim->log : &sim->log_end->next) = entry;
  sim->log_end = entry;
  rw_job_committed(sim->job);
}

static void restore(simulation *sim) {
  rw_error error = {0};
  for (const queue_item *entry = sim->log; entry != NULL && error.code == RW_OK;
       entry = entry->next) {
    /* An arena of its own, so that the sanitizer sees a pointer that the core keeps. */
    upb_Arena *arena = rw_arena_create();
    error.code = rw_job_restore(
        sim->job, rankwire_storage_Job_parse(entry->value.data, entry->value.size, arena), &error);
    upb_Arena_Free(arena);
  }
  CHECK(sim, error.code == RW_OK && rw_job_resume(sim->job, &error) == RW_OK,
        "the job cannot be restored: %s", error.message);
}

static void count_occasions(simulation *sim, const worker *each) {
  milestones *reached = sim->reached;
  reached->takeover_in_join += sim->table->generation == 0;
  reached->takeover_in_round += is_open(each->waits[MAIN_THREAD], ARRIVAL);
  reached->takeover_in_regroup +=
      sim->table->generation > 0 && is_open(each->waits[MAIN_THREAD], REGROUP);
  const request *main = each->waits[MAIN_THREAD];
  reached->takeover_in_group_round += is_open(main, ARRIVAL) && main->own_group;
  reached->takeover_in_group_regroup += is_open(main, REGROUP) && main->own_group;
  reached->takeover_with_outsider +=
      sim->table->generation > 0 && each->group != 0 && each->rank == RW_NO_RANK;
  for (int thread = 0; thread < THREADS; thread++) {
    const request *wait = each->waits[thread];
    reached->takeover_in_pop += is_open(wait, POP);
    reached->takeover_before_sum +=
        wait != NULL && wait->kind == ADD && wait->expected.decided && !wait->answered;
  }
}

void takeover_happen(simulation *sim) {
  TRACE(sim, "the coordinator dies, and another takes over");
  takeover_commit(sim);
  uint64_t stored = rw_usage_used(sim->config.usage, RW_QUOTA_STORE_BYTES);
  uint64_t waiting = rw_usage_used(sim->config.usage, RW_QUOTA_WAITING_REQUESTS);
  uint64_t workers = rw_usage_used(sim->config.usage, RW_QUOTA_WORKERS);
  coordinator_replace_job(sim);
  sim->leader = (uint16_t)((sim->leader + 1) % sim->endpoints);
  sim->standby_down_until = sim->now + sim_below(sim, 2 * HEARTBEAT_TIMEOUT);
  restore(sim);
  CHECK(sim,
        stored == rw_usage_used(sim->config.usage, RW_QUOTA_STORE_BYTES) &&
            waiting == rw_usage_used(sim->config.usage, RW_QUOTA_WAITING_REQUESTS) &&
            workers == rw_usage_used(sim->config.usage, RW_QUOTA_WORKERS),
        "the restored job is charged differently");
  sim->taken_over_at = sim->step;
  snapshots_review_holders(sim);
  FOR_EACH_WORKER(each, sim) {
    if (rw_worker_is_live(each->state)) {
      count_occasions(sim, each);
      members_expect_back(sim, each);
    }
  }
}
