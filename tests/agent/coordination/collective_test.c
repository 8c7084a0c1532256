/* Barriers, all-gathers and broadcasts. */
#include "tests/agent/coordination/team.h"

TestSuite(collective, .fini = team_destroy);

Test(collective, a_barrier_holds_everyone_until_the_last_arrives) {
  team_start(3, team_options());
  for (int round = 0; round < 3; round++) {
    task *first = BEGIN(round, do_barrier);
    task *second = BEGIN((round + 1) % 3, do_barrier);
    await_waiting(second);
    await_waiting(first);
    ASSERT_OK(RUN((round + 2) % 3, do_barrier));
    ASSERT_OK(finish(first));
    ASSERT_OK(finish(second));
  }
  ALL(do_shutdown);
}

Test(collective, a_world_of_one_needs_no_settings) {
  member_create(0, team_options());
  ALL(do_start);
  ALL(do_barrier);
  task *gather = BEGIN(0, do_all_gather, .value = buffer_of("alone"));
  ASSERT_OK(finish(gather));
  ASSERT_TEXT(text_of(gather->result), "alone");
  ASSERT_OK(rw_store_set(rw_agent_store(agents[0]), "key", bytes_of("value"), &error));
  ALL(do_regroup);
  cr_assert_eq(rw_agent_generation(agents[0]), 2);
  ALL(do_shutdown);
}

Test(collective, all_gather_gives_one_segment_for_each_rank) {
  team_start(3, team_options());
  rw_buffer *pieces = rw_buffer_wrap((rw_bytes[]){{"tw", 2}, {"", 0}, {"o", 1}}, 3, NULL, NULL);
  task *gathers[] = {BEGIN(2, do_all_gather, .value = pieces), BEGIN(1, do_all_gather),
                     BEGIN(0, do_all_gather, .value = buffer_of("zero"))};
  for (size_t i = 0; i < RW_COUNT(gathers); i++) {
    ASSERT_OK(finish(gathers[i]));
    ASSERT_TEXT(text_of(gathers[i]->result), "zero||two");
  }
  rw_buffer_unref(pieces);
}

Test(collective, broadcast_gives_the_value_of_the_root_alone) {
  team_start(3, team_options());
  const char *values[] = {"zero", "", "two"};
  for (int root = 0; root < 3; root++) {
    task *casts[3];
    for (int i = 0; i < 3; i++) {
      casts[i] = BEGIN(i, do_broadcast, .number = root, .value = buffer_of(values[i]));
    }
    for (int i = 0; i < 3; i++) {
      ASSERT_OK(finish(casts[i]));
      ASSERT_TEXT(text_of(casts[i]->result), values[root]);
    }
  }
  ASSERT_FAILS(RUN(0, do_broadcast, .number = 3), RW_INVALID_ARGUMENT, "root");
  ASSERT_FAILS(RUN(0, do_broadcast, .number = -1), RW_INVALID_ARGUMENT, "root");
}

Test(collective, values_arrive_whole_on_both_sides_of_max_value) {
  rw_options options = team_options();
  options.max_value = 200000;
  team_start(3, options);
  rw_buffer *values[] = {noise(options.max_value, 1), noise(1, 2), noise(options.max_value + 1, 3)};
  task *tasks[3];
  for (int i = 0; i < 3; i++) {
    tasks[i] = BEGIN(i, do_all_gather, .value = values[i]);
  }
  for (int i = 0; i < 3; i++) {
    ASSERT_OK(finish(tasks[i]));
    for (size_t rank = 0; rank < 3; rank++) {
      cr_assert(same_bytes(rw_buffer_segment(tasks[i]->result, rank),
                           rw_buffer_segment(values[rank], 0)));
    }
  }
  for (int root = 0; root < 3; root++) {
    for (int i = 0; i < 3; i++) {
      tasks[i] = BEGIN(i, do_broadcast, .number = root, .value = values[i]);
    }
    for (int i = 0; i < 3; i++) {
      ASSERT_OK(finish(tasks[i]));
      cr_assert(
          same_bytes(rw_buffer_segment(tasks[i]->result, 0), rw_buffer_segment(values[root], 0)));
    }
  }
}

/* Under this max_value a larger value fails, since the name of its snapshot does not fit. */
enum { TOO_SMALL_FOR_A_NAME = 10 };

static void assert_in_step(const char *name) {
  task *gathers[] = {BEGIN(0, do_all_gather, name, .value = buffer_of("a")),
                     BEGIN(1, do_all_gather, name, .value = buffer_of("b")),
                     BEGIN(2, do_all_gather, name, .value = buffer_of("c"))};
  for (size_t i = 0; i < RW_COUNT(gathers); i++) {
    ASSERT_OK(finish(gathers[i]));
    ASSERT_TEXT(text_of(gathers[i]->result), "a|b|c");
  }
}

Test(collective, a_value_that_fails_on_one_worker_fails_for_the_early_and_the_late) {
  rw_options options = team_options();
  options.max_value = TOO_SMALL_FOR_A_NAME;
  team_start(3, options);
  task *early = BEGIN(0, do_all_gather, "step");
  await_waiting(early);
  ASSERT_FAILS(RUN(1, do_all_gather, "step", .value = noise(101, 0)), RW_RESOURCE_EXHAUSTED,
               "max_value");
  ASSERT_FAILS(finish(early), RW_RESOURCE_EXHAUSTED, "rank 1 could not take part: 36 bytes");
  ASSERT_RANKS("1");
  assert_in_step("other");

  task *ahead[] = {BEGIN(0, do_all_gather, "step", .value = buffer_of("a")),
                   BEGIN(1, do_all_gather, "step", .value = buffer_of("b"))};
  await_waiting(ahead[0]);
  await_waiting(ahead[1]);
  ASSERT_FAILS(RUN(2, do_all_gather, "step"), RW_RESOURCE_EXHAUSTED, "rank 1 could not take part");
  ASSERT_RANKS("1");
  ASSERT_OK(RUN(2, do_all_gather, "step", .value = buffer_of("c")));
  ASSERT_OK(finish(ahead[0]));
  ASSERT_OK(finish(ahead[1]));
  ASSERT_TEXT(text_of(ahead[1]->result), "a|b|c");
}

Test(collective, failures_in_a_row_reach_a_slow_worker_in_order_and_each_once) {
  rw_options options = team_options();
  options.max_value = TOO_SMALL_FOR_A_NAME;
  team_start(3, options);
  ASSERT_FAILS(RUN(1, do_broadcast, .number = 1, .value = noise(101, 0)), RW_RESOURCE_EXHAUSTED,
               "max_value");
  ASSERT_FAILS(RUN(1, do_broadcast, .number = 7), RW_INVALID_ARGUMENT, "the root is rank 7");
  ASSERT_FAILS(RUN(0, do_barrier, .timeout = NAN), RW_INVALID_ARGUMENT, "timeout");
  ASSERT_FAILS(RUN(0, do_broadcast), RW_INVALID_ARGUMENT, "rank 1 could not take part: the root");
  ASSERT_FAILS(RUN(0, do_barrier, .timeout = NAN), RW_INVALID_ARGUMENT, "timeout");
  ASSERT_FAILS(RUN(2, do_broadcast, .number = 1), RW_RESOURCE_EXHAUSTED, "rank 1 could not");
  ASSERT_FAILS(RUN(2, do_broadcast), RW_INVALID_ARGUMENT, "rank 1 could not");
  for (int i = 1; i < 3; i++) {
    ASSERT_FAILS(RUN(i, do_barrier), RW_INVALID_ARGUMENT, "rank 0 could not");
  }
  assert_in_step(NULL);
}

Test(collective, more_failures_than_are_kept_end_the_collectives_until_a_regroup) {
  team_start(3, team_options());
  for (int i = 0; i <= 1024; i++) {
    ASSERT_FAILS(rw_agent_broadcast(agents[1], NULL, -1, NULL, 0, NULL, &error),
                 RW_INVALID_ARGUMENT, "root");
  }
  ASSERT_FAILS(RUN(0, do_barrier), RW_ABORTED, "out of step: regroup");
  ALL(do_regroup);
  assert_in_step(NULL);
}

Test(collective, a_timeout_lists_the_absent_and_is_withdrawn) {
  team_start(3, team_options());
  ASSERT_FAILS(RUN(1, do_barrier, "epoch", BRIEF), RW_DEADLINE_EXCEEDED, "epoch");
  ASSERT_RANKS("0 2");
  /* The second of these is large enough for the bulk stream. */
  rw_buffer *stale[] = {buffer_of("stale"), noise(1 << 20, 0)};
  task *patient = BEGIN(0, do_all_gather, "epoch", .value = buffer_of("a"));
  await_waiting(patient);
  for (size_t i = 0; i < RW_COUNT(stale); i++) {
    ASSERT_FAILS(RUN(1, do_all_gather, "epoch", BRIEF, stale[i]), RW_DEADLINE_EXCEEDED, "2");
    ASSERT_RANKS("2");
  }
  task *late = BEGIN(2, do_all_gather, "epoch", .value = buffer_of("c"));
  await_waiting(late);
  ASSERT_OK(RUN(1, do_all_gather, "epoch", .value = buffer_of("b")));
  ASSERT_OK(finish(late));
  ASSERT_OK(finish(patient));
  ASSERT_TEXT(text_of(patient->result), "a|b|c");
}

Test(collective, a_timeout_before_the_bulk_stream_is_open_lists_the_absent_too) {
  team_start(2, team_options());
  ASSERT_FAILS(RUN(1, do_all_gather, "epoch", 1e-6, noise(1 << 20, 0)), RW_DEADLINE_EXCEEDED,
               "epoch");
  ASSERT_RANKS("0");
}

static void assert_both_fail(task *left, task *right, const char *piece) {
  ASSERT_FAILS(finish(left), RW_FAILED_PRECONDITION, piece);
  ASSERT_FAILS(finish(right), RW_FAILED_PRECONDITION, piece);
}

Test(collective, different_operations_or_roots_under_one_name_are_refused) {
  team_start(2, team_options());
  assert_both_fail(BEGIN(0, do_barrier, "epoch"), BEGIN(1, do_all_gather, "epoch"), "epoch");
  assert_both_fail(BEGIN(0, do_broadcast, "epoch", .number = 0),
                   BEGIN(1, do_broadcast, "epoch", .number = 1), "epoch");
  ALL(do_barrier, "epoch");
}

Test(collective, a_worker_that_comes_late_to_a_mismatch_is_refused_too) {
  team_start(3, team_options());
  task *barrier = BEGIN(0, do_barrier, "epoch");
  task *gather = BEGIN(1, do_all_gather, "epoch");
  await_waiting(barrier);
  await_waiting(gather);
  ASSERT_FAILS(RUN(2, do_barrier, "epoch"), RW_FAILED_PRECONDITION, "epoch");
  assert_both_fail(barrier, gather, "epoch");
}

static rw_options impatient(void) {
  rw_options options = team_options();
  options.heartbeat_timeout = 1;
  return options;
}

Test(collective, main_threads_that_wait_under_different_names_get_an_error) {
  team_start(2, impatient());
  assert_both_fail(BEGIN(0, do_barrier, "load"), BEGIN(1, do_barrier, "save"), "save");
  ALL(do_barrier, "load");
}

Test(collective, a_barrier_against_a_shutdown_is_an_error) {
  team_start(2, impatient());
  task *shutdown = BEGIN(1, do_shutdown);
  ASSERT_FAILS(RUN(0, do_barrier, "extra"), RW_FAILED_PRECONDITION, "rank 1 is in shutdown");
  ASSERT_OK(RUN(0, do_shutdown));
  ASSERT_OK(finish(shutdown));
}

Test(collective, other_threads_wait_under_other_names_for_as_long_as_they_like) {
  team_start(2, impatient());
  task *left = BEGIN_ASIDE(0, do_all_gather, "left", .value = buffer_of("l0"));
  task *right = BEGIN_ASIDE(1, do_all_gather, "right", .value = buffer_of("r1"));
  ASSERT_FAILS(RUN(0, do_barrier, "outlast", 1.6), RW_DEADLINE_EXCEEDED, "outlast");
  ASSERT_OK(RUN(0, do_all_gather, "right", .value = buffer_of("r0")));
  ASSERT_OK(RUN(1, do_all_gather, "left", .value = buffer_of("l1")));
  ASSERT_OK(finish(left));
  ASSERT_OK(finish(right));
  ASSERT_TEXT(text_of(left->result), "l0|l1");
  ASSERT_TEXT(text_of(right->result), "r0|r1");
}

Test(collective, a_second_thread_under_one_name_is_refused_and_spoils_nothing) {
  team_start(2, team_options());
  task *first = BEGIN_ASIDE(1, do_all_gather, .value = buffer_of("first"));
  await_waiting(first);
  ASSERT_FAILS(RUN(1, do_all_gather, .value = buffer_of("second")), RW_FAILED_PRECONDITION,
               "another thread");
  ASSERT_OK(RUN(0, do_all_gather, .value = buffer_of("zero")));
  ASSERT_OK(finish(first));
  ASSERT_TEXT(text_of(first->result), "zero|first");
}

Test(collective, a_loss_fails_those_that_wait_and_those_that_follow) {
  team_start(3, team_options());
  task *waiting[] = {BEGIN(0, do_barrier), BEGIN(1, do_all_gather, "other")};
  await_waiting(waiting[0]);
  await_waiting(waiting[1]);
  member_destroy(2);
  for (int i = 0; i < 2; i++) {
    ASSERT_FAILS(finish(waiting[i]), RW_WORKER_LOST, "worker2");
    ASSERT_RANKS("2");
    ASSERT_FAILS(RUN(i, do_broadcast), RW_WORKER_LOST, "worker2");
    ASSERT_RANKS("2");
  }
}

Test(collective, the_loss_of_the_coordinators_host_names_rank_zero) {
  team_start(2, team_options());
  task *waiting = BEGIN(1, do_barrier);
  await_waiting(waiting);
  member_destroy(0);
  ASSERT_FAILS(finish(waiting), RW_WORKER_LOST, "rank 0");
  ASSERT_RANKS("0");
  ASSERT_FAILS(RUN(1, do_regroup), RW_WORKER_LOST, "rank 0");
  ASSERT_FAILS(rw_store_key_count(rw_agent_store(agents[1]), NULL, &error), RW_WORKER_LOST,
               "rank 0");
}

Test(collective, a_leave_fails_the_collectives_but_not_the_shutdown) {
  team_start(3, team_options());
  task *waiting = BEGIN(0, do_barrier);
  await_waiting(waiting);
  ASSERT_OK(RUN(2, do_leave));
  member_destroy(2);
  ASSERT_FAILS(finish(waiting), RW_UNAVAILABLE, "worker2");
  ASSERT_FAILS(RUN(1, do_all_gather), RW_UNAVAILABLE, "worker2");
  ASSERT_TEXT(table_of(1), "worker0:RUNNING worker1:RUNNING worker2:COMPLETED");
  ALL(do_shutdown);
}

Test(collective, bad_names_and_timeouts_are_refused) {
  team_start(1, team_options());
  ASSERT_FAILS(RUN(0, do_barrier, text("%256s", "")), RW_INVALID_ARGUMENT, "255");
  ASSERT_FAILS(RUN(0, do_barrier, "two\nlines"), RW_INVALID_ARGUMENT, "name");
  ASSERT_FAILS(RUN(0, do_barrier, .timeout = NAN), RW_INVALID_ARGUMENT, "timeout");
  ALL(do_barrier, text("%255s", "x"), RW_NO_TIMEOUT);
}
