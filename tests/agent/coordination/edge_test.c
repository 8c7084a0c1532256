/* What a timeout, or a regroup, must not leave behind. */
#include "tests/agent/coordination/team.h"
#include "tests/support/port.h"

TestSuite(edge, .fini = team_destroy);

Test(edge, workers_that_time_out_one_after_the_other_all_blame_the_straggler_alone) {
  team_start(4, team_options());
  rw_status (*waits[])(task *) = {do_barrier, do_regroup};
  for (size_t i = 0; i < RW_COUNT(waits); i++) {
    task *last = BEGIN(0, waits[i], .timeout = 1.5);
    await_waiting(last);
    task *second = BEGIN(1, waits[i], .timeout = BRIEF);
    ASSERT_FAILS(RUN(2, waits[i], .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "missing");
    ASSERT_FAILS(finish(second), RW_DEADLINE_EXCEEDED, "missing");
    ASSERT_FAILS(finish(last), RW_DEADLINE_EXCEEDED, "3 of 4 workers");
    ASSERT_RANKS("3");
  }
}

Test(edge, a_request_that_timed_out_before_rank_0_started_never_takes_effect) {
  rw_worker_table *table = rw_worker_table_create();
  rw_options options = team_options();
  options.workers = table;
  for (int member = 0; member < 2; member++) {
    ASSERT_OK(rw_worker_table_add(table, text("worker%d", member), member, port_reserve(), &error));
  }
  for (options.rank = 0; options.rank < 2; options.rank++) {
    options.call_timeout = options.rank == 1 ? BRIEF : 30;
    member_create(options.rank, options);
  }
  rw_worker_table_destroy(table);
  ASSERT_OK(RUN(1, do_start));
  ASSERT_FAILS(rw_store_add(rw_agent_store(agents[1]), "n", 1, NULL, &error), RW_DEADLINE_EXCEEDED,
               "does not answer");
  ASSERT_OK(RUN(0, do_start));
  ALL(do_barrier);
  int64_t sum = -1;
  ASSERT_OK(rw_store_add(rw_agent_store(agents[0]), "n", 0, &sum, &error));
  cr_assert_eq(sum, 0);
}

Test(edge, a_job_from_a_table_does_not_wait_for_newcomers) {
  rw_worker_table *table = rw_worker_table_create();
  ASSERT_OK(rw_worker_table_add(table, "worker0", 0, port_reserve(), &error));
  rw_options options = team_options();
  options.workers = table;
  options.rank = 0;
  options.heartbeat_timeout = 1;
  member_create(0, options);
  rw_worker_table_destroy(table);
  ASSERT_OK(RUN(0, do_start));
  ASSERT_FAILS(RUN(0, do_regroup, .number = 2), RW_DEADLINE_EXCEEDED, "takes no newcomers");
}

Test(edge, a_replacement_that_gave_up_leaves_the_place_open_for_the_next) {
  team_start(2, team_options());
  member_destroy(1);
  WAIT_UNTIL(state_of(0, 1) == RW_LOST, "the loss") {}
  ASSERT_FAILS(RUN(0, do_regroup, .number = 2, .timeout = BRIEF), RW_DEADLINE_EXCEEDED,
               "nobody has replaced \"worker1\"");
  rw_options hasty = placed(team_options(), 1, 2);
  hasty.join_timeout = 1;
  member_create(1, hasty);
  ASSERT_FAILS(RUN(1, do_start), RW_DEADLINE_EXCEEDED, "only when it regroups");
  member_destroy(1);
  member_create(1, placed(team_options(), 1, 2));
  task *second = BEGIN(1, do_start);
  ASSERT_OK(RUN(0, do_regroup, .number = 2));
  ASSERT_OK(finish(second));
}

static sem_t may_proceed;
static atomic_int runs;

static void block(rw_call *call, void *context) {
  (void)context;
  runs++;
  sem_wait(&may_proceed);
  rw_call_reply(call, NULL);
}

Test(edge, a_regroup_lets_a_running_call_finish_and_fails_one_that_is_still_queued) {
  rw_options options = team_options();
  options.threads = 1;
  team_start(2, options);
  sem_init(&may_proceed, 0, 0);
  ASSERT_OK(rw_server_register(rw_agent_server(agents[1]), "block", block, NULL, &error));
  rw_future *futures[2];
  for (int i = 0; i < 2; i++) {
    ASSERT_OK(rw_client_start(rw_agent_client(agents[0]), rw_to_rank(1), "block", NULL, 0, NULL,
                              NULL, &futures[i], &error));
    WAIT_UNTIL(runs == 1, "the first call");
  }
  ALL(do_regroup);
  sem_post(&may_proceed);
  ASSERT_OK(rw_future_result(futures[0], NULL, &error));
  ASSERT_FAILS(rw_future_result(futures[1], NULL, &error), RW_ABORTED, "regrouped");
  cr_assert_eq(runs, 1);
  rw_future_release(futures[0]);
  rw_future_release(futures[1]);
}

Test(edge, the_monitor_finds_a_stall_without_a_further_update) {
  rw_monitor_options options = RW_MONITOR_OPTIONS_INIT;
  options.workers = 1;
  options.heartbeat_timeout = 3600;
  options.stall_timeout = BRIEF;
  rw_monitor *monitor = NULL;
  ASSERT_OK(rw_monitor_create(&options, &monitor, &error));
  ASSERT_OK(rw_monitor_progress(monitor, 0, NULL, 1, &error));
  rw_worker_state state = RW_RUNNING;
  WAIT_UNTIL(rw_monitor_state(monitor, 0, &state, NULL) == RW_OK && state != RW_RUNNING,
             "the stall");
  cr_assert_eq(state, RW_STALLED);
  rw_monitor_destroy(monitor);
}

static void reply_empty(rw_call *call, void *context) {
  (void)context;
  rw_call_reply(call, NULL);
}

Test(edge, a_communicators_calls_never_reach_the_program_of_a_worker_that_has_none) {
  team_start(2, team_options());
  const char *function = "rankwire.ring.health";
  rw_server *server = rw_agent_server(agents[1]);
  ASSERT_OK(rw_server_register(server, NULL, reply_empty, NULL, &error));
  ASSERT_FAILS(rw_server_register(server, function, reply_empty, NULL, &error), RW_ALREADY_EXISTS,
               function);
  rw_buffer *reply = NULL;
  ASSERT_FAILS(
      rw_client_call(rw_agent_client(agents[0]), rw_to_rank(1), function, NULL, 0, &reply, &error),
      RW_UNAVAILABLE, "no communicator");
}
