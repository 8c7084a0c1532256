/* A job of thousands of workers: its heartbeat timing, and how its table updates are batched. */
#include <criterion/criterion.h>

#include "tests/coordinator/core/fixture.h"

enum { SIZE = 3000 };

static void lose_odd_ranks(fixture *on) {
  for (rw_rank rank = 1; rank < SIZE; rank += 2) {
    rw_job_exited(on->job, rank, "was killed");
  }
}

static void expect_all_heard(const fixture *on) {
  for (rw_rank rank = 0; rank < SIZE; rank += 2) {
    cr_assert_eq(on->workers[rank].losses_heard, SIZE / 2);
  }
}

Test(large_job, many_losses_take_a_few_messages_for_each_survivor) {
  fixture *on = fixture_create(SIZE);
  on->deliveries = 0;
  lose_odd_ranks(on);
  fixture_run(on, RW_SECOND / 2, 0);
  expect_all_heard(on);
  cr_assert_leq(on->deliveries, 2 * (uint64_t)SIZE);
  fixture_destroy(on);
}

Test(large_job, table_updates_that_were_not_yet_sent_outlive_the_coordinator) {
  fixture *on = fixture_create(SIZE);
  lose_odd_ranks(on);
  cr_assert_lt(on->workers[0].losses_heard, SIZE / 2);
  fixture_take_over(on);
  fixture_run(on, RW_SECOND / 2, 0);
  fixture_take_over(on);
  fixture_run(on, RW_SECOND / 2, 0);
  expect_all_heard(on);
  fixture_destroy(on);
}

Test(large_job,
     a_loss_is_heard_of_before_the_barrier_that_it_fails_however_many_updates_there_are) {
  fixture *on = fixture_create(SIZE);
  while (rw_job_state_of(on->job, 0) != RW_STALLED) {
    fixture_run(on, 1, 0);
  }
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, 2);
  rankwire_v1_Arrival_set_generation(rankwire_v1_Request_mutable_arrival(request, on->arena), 1);
  fixture_send(on, 0, message);
  rw_job_exited(on->job, 1, "was killed");
  cr_assert(on->workers[0].failure == RW_WORKER_LOST && on->workers[0].losses_at_failure == 1);
  fixture_destroy(on);
}

Test(large_job, heartbeats_are_spaced_above_a_thousand_workers) {
  fixture *small = fixture_create(1000);
  fixture *large = fixture_create(SIZE);
  cr_assert(small->workers[0].spacing == 0 && small->workers[0].timeout == 2);
  cr_assert(large->workers[0].spacing == 1.5 && large->workers[0].timeout == 6);
  fixture_destroy(small);
  fixture_destroy(large);
}

/* For that long, with the heartbeats of all but rank 1. */
static void run_without_one(fixture *on, rw_time span) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, on->arena);
  for (rw_time end = on->now + span; on->now < end;) {
    for (rw_time next = on->now + RW_SECOND; on->now < next;) {
      fixture_tick(on);
    }
    for (rw_rank rank = 0; rank < SIZE; rank += rank == 0 ? 2 : 1) {
      rankwire_v1_Beat_set_received(beat, on->workers[rank].counted);
      fixture_send(on, rank, message);
    }
  }
}

Test(large_job, a_worker_that_hangs_up_gets_time_to_try_the_standbys_and_a_silent_one_none) {
  fixture *silent = fixture_create(SIZE);
  run_without_one(silent, 7 * RW_SECOND);
  cr_assert_eq(rw_job_state_of(silent->job, 1), RW_LOST);
  fixture_destroy(silent);

  fixture *away = fixture_create(SIZE);
  rw_job_disconnected(away->job, &away->workers[1].stream);
  run_without_one(away, 16 * RW_SECOND);
  cr_assert_neq(rw_job_state_of(away->job, 1), RW_LOST);
  run_without_one(away, 3 * RW_SECOND);
  cr_assert_eq(rw_job_state_of(away->job, 1), RW_LOST);
  fixture_destroy(away);
}
