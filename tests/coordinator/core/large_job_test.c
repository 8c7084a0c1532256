#include <criterion/criterion.h>

#include "tests/coordinator/core/stage.h"

enum { SIZE = 3000 };

static void lose_odd_ranks(stage *on) {
  for (rw_rank rank = 1; rank < SIZE; rank += 2) {
    rw_job_exited(on->job, rank, "was killed");
  }
}

static void expect_all_heard(const stage *on) {
  for (rw_rank rank = 0; rank < SIZE; rank += 2) {
    cr_assert_eq(on->actors[rank].losses_heard, SIZE / 2);
  }
}

Test(large_job, many_losses_take_a_few_messages_for_each_survivor) {
  stage *on = stage_create(SIZE);
  on->deliveries = 0;
  lose_odd_ranks(on);
  stage_run(on, RW_SECOND / 2, 0);
  expect_all_heard(on);
  cr_assert_leq(on->deliveries, 2 * (uint64_t)SIZE);
  stage_destroy(on);
}

Test(large_job, news_that_was_still_to_be_told_outlives_the_coordinator) {
  stage *on = stage_create(SIZE);
  lose_odd_ranks(on);
  cr_assert_lt(on->actors[0].losses_heard, SIZE / 2);
  stage_take_over(on);
  stage_run(on, RW_SECOND / 2, 0);
  stage_take_over(on);
  stage_run(on, RW_SECOND / 2, 0);
  expect_all_heard(on);
  stage_destroy(on);
}

Test(large_job, a_loss_is_heard_of_before_the_barrier_that_it_fails_however_much_news_there_is) {
  stage *on = stage_create(SIZE);
  while (rw_job_state_of(on->job, 0) != RW_STALLED) {
    stage_run(on, 1, 0);
  }
  rankwire_v1_FromWorker *message = stage_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, 2);
  rankwire_v1_Arrival_set_generation(rankwire_v1_Request_mutable_arrival(request, on->arena), 1);
  stage_send(on, 0, message);
  rw_job_exited(on->job, 1, "was killed");
  cr_assert(on->actors[0].failure == RW_WORKER_LOST && on->actors[0].losses_at_failure == 1);
  stage_destroy(on);
}

Test(large_job, heartbeats_are_spaced_above_a_thousand_workers) {
  stage *small = stage_create(1000);
  stage *large = stage_create(SIZE);
  cr_assert(small->actors[0].spacing == 0 && small->actors[0].timeout == 2);
  cr_assert(large->actors[0].spacing == 1.5 && large->actors[0].timeout == 6);
  stage_destroy(small);
  stage_destroy(large);
}

/* For that long, with the heartbeats of all but rank 1. */
static void run_without_one(stage *on, rw_time span) {
  rankwire_v1_FromWorker *message = stage_message(on);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, on->arena);
  for (rw_time end = on->now + span; on->now < end;) {
    for (rw_time next = on->now + RW_SECOND; on->now < next;) {
      on->now += rw_job_tick(on->job, on->now);
    }
    for (rw_rank rank = 0; rank < SIZE; rank += rank == 0 ? 2 : 1) {
      rankwire_v1_Beat_set_received(beat, on->actors[rank].counted);
      stage_send(on, rank, message);
    }
  }
}

Test(large_job, a_worker_that_hangs_up_gets_time_to_try_the_standbys_and_a_silent_one_none) {
  stage *silent = stage_create(SIZE);
  run_without_one(silent, 7 * RW_SECOND);
  cr_assert_eq(rw_job_state_of(silent->job, 1), RW_LOST);
  stage_destroy(silent);

  stage *away = stage_create(SIZE);
  rw_job_disconnected(away->job, &away->actors[1].line);
  run_without_one(away, 16 * RW_SECOND);
  cr_assert_neq(rw_job_state_of(away->job, 1), RW_LOST);
  run_without_one(away, 3 * RW_SECOND);
  cr_assert_eq(rw_job_state_of(away->job, 1), RW_LOST);
  stage_destroy(away);
}
