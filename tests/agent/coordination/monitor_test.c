/* The heartbeat monitor with no job around it. */
#include "tests/agent/coordination/team.h"

static rw_monitor *monitor;
static struct {
  rw_rank worker;
  rw_worker_state state;
} changes[256];
static atomic_size_t change_count;
static atomic_bool called_back_in_vain;

static void destroy_monitor(void) { rw_monitor_destroy(monitor); }

TestSuite(monitor, .fini = destroy_monitor);

static void record(rw_rank worker, rw_worker_state state, void *context) {
  rw_worker_state now = RW_UNINITED;
  if (rw_monitor_state(*(rw_monitor **)context, worker, &now, NULL) != RW_OK) {
    called_back_in_vain = true;
  }
  if (change_count < RW_COUNT(changes)) {
    changes[change_count].worker = worker;
    changes[change_count].state = state;
    change_count++;
  }
}

static void create(int32_t workers, double heartbeat, double stall, const char *counter) {
  rw_monitor_options options = RW_MONITOR_OPTIONS_INIT;
  options.workers = workers;
  options.heartbeat_timeout = heartbeat;
  options.stall_timeout = stall;
  options.progress_name = counter;
  options.changed = record;
  options.context = (void *)&monitor;
  ASSERT_OK(rw_monitor_create(&options, &monitor, &error));
}

static rw_worker_state state(rw_rank worker) {
  rw_worker_state found = RW_UNINITED;
  ASSERT_OK(rw_monitor_state(monitor, worker, &found, &error));
  return found;
}

static const char *first_changes(size_t count) {
  WAIT_UNTIL(change_count >= count, "the changes") {}
  const char *list = "";
  for (size_t i = 0; i < count; i++) {
    list = text("%s%d:%s ", list, changes[i].worker, rw_worker_state_name(changes[i].state));
  }
  cr_assert_not(called_back_in_vain);
  return list;
}

Test(monitor, loses_only_the_worker_that_fell_silent) {
  create(4, 1, 0, NULL);
  ASSERT_OK(rw_monitor_beat(monitor, 0, &error));
  ASSERT_OK(rw_monitor_beat(monitor, 1, &error));
  ASSERT_OK(rw_monitor_complete(monitor, 1, &error));
  ASSERT_OK(rw_monitor_beat(monitor, 2, &error));
  WAIT_UNTIL(state(2) == RW_LOST, "the loss") { ASSERT_OK(rw_monitor_beat(monitor, 0, &error)); }
  ASSERT_TEXT(first_changes(5), "0:RUNNING 1:RUNNING 1:COMPLETED 2:RUNNING 2:LOST ");
  cr_assert(state(0) == RW_RUNNING && state(1) == RW_COMPLETED && state(3) == RW_UNINITED);
}

Test(monitor, completed_and_lost_are_final) {
  create(2, BRIEF, 0, NULL);
  ASSERT_OK(rw_monitor_complete(monitor, 0, &error));
  ASSERT_OK(rw_monitor_beat(monitor, 1, &error));
  WAIT_UNTIL(state(1) == RW_LOST, "the loss") {}
  for (rw_rank worker = 0; worker < 2; worker++) {
    rw_status code = worker == 0 ? RW_FAILED_PRECONDITION : RW_WORKER_LOST;
    const char *name = worker == 0 ? "COMPLETED" : "LOST";
    ASSERT_FAILS(rw_monitor_beat(monitor, worker, &error), code, name);
    ASSERT_FAILS(rw_monitor_progress(monitor, worker, NULL, 1, &error), code, name);
    ASSERT_FAILS(rw_monitor_complete(monitor, worker, &error), code, name);
  }
  cr_assert(state(0) == RW_COMPLETED && state(1) == RW_LOST);
}

Test(monitor, stalls_and_recovers_by_the_chosen_counter_alone) {
  create(2, 3600, BRIEF, "batch");
  ASSERT_OK(rw_monitor_progress(monitor, 1, NULL, 1, &error));
  uint64_t step = 0;
  WAIT_UNTIL(state(0) == RW_STALLED, "the stall") {
    ASSERT_OK(rw_monitor_progress(monitor, 0, "batch", 7, &error));
    ASSERT_OK(rw_monitor_progress(monitor, 0, "step", step++, &error));
  }
  ASSERT_OK(rw_monitor_progress(monitor, 0, "batch", 8, &error));
  ASSERT_TEXT(first_changes(4), "1:RUNNING 0:RUNNING 0:STALLED 0:RUNNING ");
  cr_assert_eq(state(1), RW_RUNNING);
}

Test(monitor, refuses_bad_options_and_ranks_and_needs_no_callback) {
  rw_monitor_options options = RW_MONITOR_OPTIONS_INIT;
  ASSERT_FAILS(rw_monitor_create(&options, &monitor, &error), RW_INVALID_ARGUMENT, "workers");
  options.workers = 2;
  options.heartbeat_timeout = -1;
  ASSERT_FAILS(rw_monitor_create(&options, &monitor, &error), RW_INVALID_ARGUMENT, "timeout");
  options.heartbeat_timeout = BRIEF;
  ASSERT_OK(rw_monitor_create(&options, &monitor, &error));
  cr_assert_neq(rw_monitor_beat(monitor, 2, &error), RW_OK);
  cr_assert_neq(rw_monitor_state(monitor, -1, &(rw_worker_state){0}, &error), RW_OK);
  ASSERT_OK(rw_monitor_beat(monitor, 1, &error));
  WAIT_UNTIL(state(1) == RW_LOST, "the loss") {}
}
