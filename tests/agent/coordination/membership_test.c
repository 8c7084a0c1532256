/* Progress, watchers and generations. */
#include "tests/agent/coordination/team.h"

TestSuite(membership, .fini = team_destroy);

typedef struct watcher {
  rw_agent *agent;
  struct {
    rw_worker_info worker;
    bool has_cause;
    rw_worker_state in_table;
  } seen[256];
  atomic_size_t count;
} watcher;

static void record(const rw_worker_info *worker, const char *cause, void *context) {
  watcher *self = context;
  rw_worker_info row;
  if (rw_worker_table_by_name(rw_agent_workers(self->agent), worker->name, &row, NULL) != RW_OK) {
    row.state = RW_UNINITED;
  }
  if (self->count < RW_COUNT(self->seen)) {
    self->seen[self->count].worker = *worker;
    self->seen[self->count].has_cause = cause[0] != '\0';
    self->seen[self->count].in_table = row.state;
    self->count++;
  }
}

static void watch(int member, watcher *self) {
  self->agent = agents[member];
  ASSERT_OK(rw_agent_watch(self->agent, record, self, &error));
}

static const char *first_changes(const watcher *self, size_t count) {
  WAIT_UNTIL(self->count >= count, "the changes") {}
  const char *list = "";
  for (size_t i = 0; i < count; i++) {
    const rw_worker_info *worker = &self->seen[i].worker;
    cr_assert_eq(self->seen[i].has_cause, worker->state == RW_LOST);
    list =
        text("%s%s/%d:%s ", list, worker->name, worker->rank, rw_worker_state_name(worker->state));
  }
  return list;
}

static rw_options newcomer(const char *name) {
  rw_options options = team_options();
  options.coordinator = master;
  options.name = name;
  options.join_running = true;
  return options;
}

static void admit_members(rw_call *call, void *context) {
  (void)context;
  if (rw_call_worker(call) == NULL) {
    rw_call_fail(call, RW_PERMISSION_DENIED, "the caller is no member");
  } else {
    rw_call_reply(call, NULL);
  }
}

/* Every member has this table, with the same addresses, and is reached at its own rank. */
static void assert_generation(uint64_t generation, const char *table) {
  rw_worker_info first[MAX_MEMBERS];
  size_t size = rw_worker_table_all(rw_agent_workers(agents[0]), first, MAX_MEMBERS);
  for (int member = 0; member < MAX_MEMBERS; member++) {
    if (agents[member] == NULL) {
      continue;
    }
    cr_assert_eq(rw_agent_generation(agents[member]), generation);
    ASSERT_TEXT(table_of(member), table);
    rw_worker_info rows[MAX_MEMBERS];
    rw_worker_table_all(rw_agent_workers(agents[member]), rows, MAX_MEMBERS);
    for (size_t rank = 0; rank < size; rank++) {
      cr_assert_eq(rows[rank].port, first[rank].port);
    }
    rw_worker_info me;
    ASSERT_OK(rw_worker_table_current(rw_agent_workers(agents[member]), &me, &error));
    cr_assert_str_eq(me.name, first[me.rank].name);
    /* Only this member has the function. */
    const char *function = text("member%d-%d", member, (int)generation);
    ASSERT_OK(
        rw_server_register(rw_agent_server(agents[member]), function, admit_members, NULL, &error));
    for (int caller = 0; caller < MAX_MEMBERS; caller++) {
      if (agents[caller] != NULL) {
        ASSERT_OK(rw_client_call(rw_agent_client(agents[caller]), rw_to_rank(me.rank), function,
                                 NULL, 0, NULL, &error));
      }
    }
  }
  ALL(do_barrier);
}

Test(membership, a_worker_stalls_and_recovers_by_the_counter_that_the_job_chose) {
  rw_options options = team_options();
  options.heartbeat_timeout = 2;
  member_create(0, placed(options, 0, 2));
  options.stall_timeout = 0.3;
  options.progress_name = "batch";
  member_create(1, placed(options, 1, 2));
  static watcher seen;
  watch(1, &seen);
  ALL(do_start);
  ASSERT_OK(rw_agent_progress(agents[1], NULL, 1, &error));
  ASSERT_OK(rw_agent_progress(agents[0], "batch", 1, &error));
  uint64_t step = 1;
  WAIT_UNTIL(state_of(0, 0) == RW_STALLED && state_of(1, 0) == RW_STALLED, "the stall") {
    ASSERT_OK(rw_agent_progress(agents[0], "step", ++step, &error));
  }
  ALL(do_barrier);
  ASSERT_OK(rw_agent_progress(agents[0], "batch", 2, &error));
  ASSERT_TEXT(first_changes(&seen, 2), "worker0/0:STALLED worker0/0:RUNNING ");
  cr_assert_eq(state_of(0, 1), RW_RUNNING);
  ALL(do_shutdown);
}

Test(membership, a_worker_that_disagrees_on_the_monitoring_is_refused) {
  rw_options options = team_options();
  options.stall_timeout = 100;
  options.progress_name = "batch";
  team_start(1, options);
  rw_options other = newcomer("other");
  other.stall_timeout = 200;
  member_create(1, other);
  ASSERT_FAILS(RUN(1, do_start), RW_INVALID_ARGUMENT, "200");
  cr_assert_not_null(strstr(error.message, "100"), "%s", error.message);
  member_destroy(1);
  other.stall_timeout = 100;
  other.progress_name = "epoch";
  member_create(1, other);
  ASSERT_FAILS(RUN(1, do_start), RW_INVALID_ARGUMENT, "epoch");
  cr_assert_not_null(strstr(error.message, "batch"), "%s", error.message);
  member_destroy(1);
  ALL(do_shutdown);
}

Test(membership, a_worker_has_sixteen_counters) {
  team_start(1, team_options());
  for (int i = 0; i < 32; i++) {
    ASSERT_OK(rw_agent_progress(agents[0], text("counter%d", i % 16), (uint64_t)i, &error));
  }
  ASSERT_FAILS(rw_agent_progress(agents[0], "more", 1, &error), RW_RESOURCE_EXHAUSTED, "16");
}

Test(membership, every_watcher_hears_each_change_in_order_after_the_table_has_it) {
  static watcher watchers[3];
  for (int member = 0; member < 4; member++) {
    member_create(member, placed(team_options(), member, 4));
  }
  watch(0, &watchers[0]);
  ALL(do_start);
  watch(0, &watchers[1]);
  watch(1, &watchers[2]);
  ASSERT_OK(RUN(3, do_leave));
  member_destroy(3);
  member_destroy(2);
  for (size_t i = 0; i < RW_COUNT(watchers); i++) {
    ASSERT_TEXT(first_changes(&watchers[i], 2), "worker3/3:COMPLETED worker2/2:LOST ");
    cr_assert_eq(watchers[i].seen[0].in_table, RW_COMPLETED);
    cr_assert_eq(watchers[i].seen[1].in_table, RW_LOST);
  }
}

Test(membership, the_start_and_a_good_shutdown_are_not_told) {
  static watcher watchers[2];
  for (int member = 0; member < 2; member++) {
    member_create(member, placed(team_options(), member, 2));
    watch(member, &watchers[member]);
  }
  ALL(do_start);
  ALL(do_shutdown);
  team_destroy();
  cr_assert_eq(watchers[0].count + watchers[1].count, 0);
}

Test(membership, survivors_regroup_with_dense_ranks_and_their_own_names) {
  team_start(4, team_options());
  assert_generation(1, "worker0:RUNNING worker1:RUNNING worker2:RUNNING worker3:RUNNING");
  ASSERT_OK(rw_store_set(rw_agent_store(agents[1]), "legacy", bytes_of("kept"), &error));
  member_destroy(1);
  ALL(do_regroup);
  assert_generation(2, "worker0:RUNNING worker2:RUNNING worker3:RUNNING");
  ASSERT_FAILS(rw_client_call(rw_agent_client(agents[0]), rw_to_name("worker1"), "member1-1", NULL,
                              0, NULL, &error),
               RW_NOT_FOUND, "worker1");
  ASSERT_OK(RUN(2, do_leave));
  member_destroy(2);
  task *regroup = BEGIN(3, do_regroup);
  ASSERT_OK(RUN(0, do_regroup));
  ASSERT_OK(finish(regroup));
  cr_assert_eq(regroup->generation, 3);
  assert_generation(3, "worker0:RUNNING worker3:RUNNING");
  rw_buffer *legacy = NULL;
  ASSERT_OK(rw_store_get(rw_agent_store(agents[3]), "legacy", 0, &legacy, &error));
  ASSERT_TEXT(text_of(legacy), "kept");
  rw_buffer_unref(legacy);
  ALL(do_shutdown);
}

Test(membership, a_regroup_lists_the_absent_and_stops_waiting_for_the_lost) {
  team_start(3, team_options());
  ASSERT_FAILS(RUN(0, do_regroup, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "regroup");
  ASSERT_RANKS("1 2");
  ALL(do_barrier);
  task *regroups[] = {BEGIN(0, do_regroup), BEGIN(1, do_regroup)};
  await_waiting(regroups[0]);
  await_waiting(regroups[1]);
  member_destroy(2);
  ASSERT_OK(finish(regroups[0]));
  ASSERT_OK(finish(regroups[1]));
  assert_generation(2, "worker0:RUNNING worker1:RUNNING");
}

Test(membership, a_regroup_aborts_the_collectives_of_the_old_generation) {
  team_start(2, team_options());
  task *old = BEGIN(1, do_barrier);
  await_waiting(old);
  task *regroup = BEGIN(0, do_regroup);
  ASSERT_FAILS(finish(old), RW_ABORTED, "regroup");
  ASSERT_OK(RUN(1, do_regroup));
  ASSERT_OK(finish(regroup));
  ASSERT_FAILS(RUN(0, do_barrier, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "");
  ASSERT_RANKS("1");
}

Test(membership, a_minimum_holds_the_regroup_for_a_replacement) {
  team_start(3, team_options());
  assert_generation(1, "worker0:RUNNING worker1:RUNNING worker2:RUNNING");
  member_destroy(1);
  task *patient = BEGIN(0, do_regroup, .number = 3);
  await_waiting(patient);
  WAIT_UNTIL(state_of(2, 1) == RW_LOST, "the loss") {}
  ASSERT_FAILS(RUN(2, do_regroup, .number = 3, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "3");
  task *again = BEGIN(2, do_regroup);
  await_waiting(again);
  member_create(1, placed(team_options(), 1, 3));
  ASSERT_OK(RUN(1, do_start));
  ASSERT_OK(finish(patient));
  ASSERT_OK(finish(again));
  assert_generation(2, "worker0:RUNNING worker1:RUNNING worker2:RUNNING");
  ALL(do_shutdown);
}

Test(membership, a_newcomer_is_announced_and_let_in_by_the_next_regroup) {
  team_start(2, team_options());
  static watcher seen;
  watch(1, &seen);
  member_create(2, newcomer("extra"));
  task *joining = BEGIN(2, do_start);
  ASSERT_TEXT(first_changes(&seen, 1), "extra/-1:UNINITED ");
  task *barrier = BEGIN(0, do_barrier);
  ASSERT_OK(RUN(1, do_barrier));
  ASSERT_OK(finish(barrier));
  cr_assert(!joining->done && rw_agent_generation(agents[2]) == 0);
  task *regroup = BEGIN(0, do_regroup);
  ASSERT_OK(RUN(1, do_regroup));
  ASSERT_OK(finish(regroup));
  ASSERT_OK(finish(joining));
  assert_generation(2, "worker0:RUNNING worker1:RUNNING extra:RUNNING");
  ALL(do_shutdown);
}

Test(membership, a_running_job_refuses_a_stray_and_the_name_of_a_live_worker) {
  team_start(2, team_options());
  rw_options stray = placed(team_options(), 1, 2);
  stray.name = "stray";
  rw_options rejected[] = {stray, newcomer("worker1")};
  for (size_t i = 0; i < RW_COUNT(rejected); i++) {
    member_create(2, rejected[i]);
    ASSERT_FAILS(RUN(2, do_start), RW_ALREADY_EXISTS, "worker1");
    member_destroy(2);
  }
  ALL(do_regroup);
  assert_generation(2, "worker0:RUNNING worker1:RUNNING");
}

Test(membership, a_job_that_restarts_at_the_same_address_has_nothing_old) {
  for (int run = 0; run < 2; run++) {
    team_start(2, team_options());
    int64_t sum = 0;
    ASSERT_OK(rw_store_add(rw_agent_store(agents[1]), "runs", 1, &sum, &error));
    cr_assert(sum == 1 && rw_agent_generation(agents[1]) == 1);
    ALL(do_regroup);
    team_destroy();
  }
}

static void assert_unusable(int member, const char *piece) {
  rw_status (*const operations[])(task *) = {do_barrier, do_all_gather, do_broadcast, do_regroup,
                                             do_leave};
  for (size_t i = 0; i < RW_COUNT(operations); i++) {
    ASSERT_FAILS(RUN(member, operations[i]), RW_FAILED_PRECONDITION, piece);
  }
  rw_store *store = rw_agent_store(agents[member]);
  ASSERT_FAILS(rw_store_set(store, "key", bytes_of(""), &error), RW_FAILED_PRECONDITION, piece);
  ASSERT_FAILS(rw_store_get(store, "key", 0, NULL, &error), RW_FAILED_PRECONDITION, piece);
  rw_service *service = NULL;
  ASSERT_FAILS(rw_service_add(agents[member], "shard", admit_members, NULL, 0, &service, &error),
               RW_FAILED_PRECONDITION, piece);
}

Test(membership, nothing_works_before_the_start_or_after_the_end) {
  member_create(0, placed(team_options(), 0, 2));
  member_create(1, placed(team_options(), 1, 2));
  cr_assert_eq(rw_agent_generation(agents[0]), 0);
  assert_unusable(0, "start");
  ALL(do_start);
  ASSERT_OK(RUN(1, do_leave));
  assert_unusable(1, "");
  ASSERT_OK(RUN(0, do_shutdown));
  assert_unusable(0, "");
}
