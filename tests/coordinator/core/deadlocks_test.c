/* Which waits the coordinator ends because nobody is left to end them, and which it leaves. */
#include <criterion/criterion.h>

#include "tests/coordinator/core/fixture.h"

/* The fixture's heartbeat timeout is 2 s, and so is the grace period. */
#define WITHIN_GRACE (3 * RW_SECOND / 2)
#define PAST_GRACE (3 * RW_SECOND)
#define AGES (30 * RW_SECOND)

typedef enum thread { MAIN, MAIN_ENDLESS, OTHER } thread;

static fixture *on;
static uint64_t last_id = 1;

static double timeout = 500;

static void tear_down(void) { fixture_destroy(on); }

TestSuite(hopeless, .fini = tear_down);

static rankwire_v1_Request *request_in(rankwire_v1_FromWorker *message) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, ++last_id);
  return request;
}

static void use_store(rw_rank rank, int32_t operation, const char *key, thread from) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_StoreRequest *store =
      rankwire_v1_Request_mutable_store(request_in(message), on->arena);
  rankwire_v1_StoreRequest_set_operation(store, operation);
  rankwire_v1_StoreRequest_add_keys(store, rw_view(key), on->arena);
  rankwire_v1_StoreRequest_set_main_thread(store, from != OTHER);
  rankwire_v1_StoreRequest_set_no_timeout(store, from == MAIN_ENDLESS);
  rankwire_v1_StoreRequest_set_timeout(store, from == MAIN_ENDLESS ? 0 : timeout);
  fixture_send(on, rank, message);
}

static void get(rw_rank rank, thread from) {
  use_store(rank, rankwire_v1_StoreRequest_GET, "key", from);
}

static void regroup(rw_rank rank, int32_t min_workers) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Regroup *body = rankwire_v1_Request_mutable_regroup(request_in(message), on->arena);
  rankwire_v1_Regroup_set_generation(body, rw_job_generation(on->job));
  rankwire_v1_Regroup_set_min_workers(body, min_workers);
  rankwire_v1_Regroup_set_main_thread(body, true);
  fixture_send(on, rank, message);
}

static void shut_down(rw_rank rank) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Arrival *body = rankwire_v1_Request_mutable_arrival(request_in(message), on->arena);
  rankwire_v1_Arrival_set_round(body, rankwire_v1_Arrival_SETTLE);
  rankwire_v1_Arrival_set_generation(body, rw_job_generation(on->job));
  rankwire_v1_Arrival_set_main_thread(body, true);
  fixture_send(on, rank, message);
}

static void leave(rw_rank rank) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request_mutable_leave(request_in(message), on->arena);
  fixture_send(on, rank, message);
}

static void lose(rw_rank rank) { rw_job_exited(on->job, rank, "was killed"); }

static void report_a_call(rw_rank rank) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, on->arena);
  rankwire_v1_Beat_set_received(beat, on->workers[rank].counted);
  rankwire_v1_Beat_set_busy(beat, true);
  fixture_send(on, rank, message);
}

/* The code with which a request of rank 0 fails in that time, or RW_OK. */
static rw_status failure_after(rw_time span) {
  on->workers[0].failure = RW_OK;
  fixture_run(on, span, 0);
  return (rw_status)on->workers[0].failure;
}

Test(hopeless, a_store_wait_fails_once_the_last_survivor_waits_too) {
  on = fixture_create(3);
  get(0, MAIN_ENDLESS);
  lose(2);
  cr_assert_eq(failure_after(AGES), RW_OK);
  use_store(1, rankwire_v1_StoreRequest_QUEUE_POP, "queue", MAIN);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_OK);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_OK);
  cr_assert_eq(on->workers[1].failure, RW_DEADLINE_EXCEEDED);
  regroup(1, 0);
  cr_assert_eq(failure_after(PAST_GRACE), RW_WORKER_LOST);
}

Test(hopeless, a_worker_that_polls_keeps_the_waits_of_others_going) {
  on = fixture_create(3);
  shut_down(2);
  get(0, MAIN);
  for (int attempt = 0; attempt < 8; attempt++) {
    use_store(1, rankwire_v1_StoreRequest_GET, "cancel", MAIN);
    cr_assert_eq(failure_after(RW_SECOND), RW_OK);
    uint64_t poll = last_id;
    rankwire_v1_FromWorker *message = fixture_message(on);
    rankwire_v1_Request_set_withdraw(request_in(message), poll);
    fixture_send(on, 1, message);
  }
}

Test(hopeless, only_the_waits_with_the_timeout_that_would_pass_first_end) {
  on = fixture_create(4);
  shut_down(3);
  get(0, MAIN);
  timeout = 60;
  get(1, MAIN);
  cr_assert_eq(failure_after(RW_SECOND), RW_OK);
  get(2, MAIN);
  cr_assert_eq(failure_after(AGES), RW_OK);
  cr_assert_eq(on->workers[1].failure, RW_DEADLINE_EXCEEDED);
  cr_assert_eq(on->workers[2].failure, RW_DEADLINE_EXCEEDED);
}

Test(hopeless, without_a_loss_a_wait_that_is_nearly_over_runs_to_its_end) {
  on = fixture_create(2);
  shut_down(1);
  timeout = 3.5;
  get(0, MAIN);
  cr_assert_eq(failure_after(PAST_GRACE), RW_OK);
}

Test(hopeless, a_store_wait_fails_when_the_other_survivors_regroup) {
  on = fixture_create(3);
  lose(2);
  regroup(1, 0);
  get(0, MAIN);
  fixture_take_over(on);
  cr_assert_eq(failure_after(PAST_GRACE), RW_DEADLINE_EXCEEDED);
  cr_assert_eq(on->workers[1].failure, RW_OK);
}

Test(hopeless, without_a_loss_only_a_wait_with_a_timeout_in_the_main_thread_fails) {
  for (int way = 0; way < 3; way++) {
    for (thread from = MAIN; from <= OTHER; from++) {
      if (on != NULL) {
        fixture_destroy(on);
      }
      on = fixture_create(2);
      get(0, from);
      if (way == 2) {
        regroup(1, 0);
      } else {
        (way == 0 ? leave : shut_down)(1);
      }
      cr_assert_eq(failure_after(AGES), from == MAIN ? RW_DEADLINE_EXCEEDED : RW_OK, "%d, %d", way,
                   from);
    }
  }
}

Test(hopeless, the_waits_of_a_whole_job_or_of_a_job_of_one_go_on) {
  on = fixture_create(2);
  get(0, MAIN);
  get(1, MAIN);
  cr_assert_eq(failure_after(AGES), RW_OK);
  lose(1);
  regroup(0, 0);
  cr_assert_eq(failure_after(AGES), RW_OK);
}

Test(hopeless, calls_and_writes_keep_a_store_wait_going) {
  on = fixture_create(2);
  lose(1);
  get(0, MAIN);
  for (int attempt = 0; attempt < 6; attempt++) {
    cr_assert_eq(failure_after(WITHIN_GRACE), RW_OK);
    if (attempt % 2 == 0) {
      report_a_call(0);
    } else {
      use_store(0, rankwire_v1_StoreRequest_ADD, "other", OTHER);
    }
  }
  cr_assert_eq(failure_after(PAST_GRACE), RW_DEADLINE_EXCEEDED);
}

Test(hopeless, a_handlers_wait_fails_only_in_a_sole_survivor_that_is_not_regrouping) {
  on = fixture_create(3);
  get(0, OTHER);
  get(1, OTHER);
  lose(2);
  cr_assert_eq(failure_after(AGES), RW_OK);
  lose(1);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_OK);
  report_a_call(0);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_DEADLINE_EXCEEDED);
  get(0, OTHER);
  regroup(0, 3);
  cr_assert_eq(failure_after(AGES), RW_OK);
}

Test(hopeless, a_regroup_fails_only_if_it_needs_a_worker_that_will_not_be_replaced) {
  on = fixture_create(3);
  lose(1);
  lose(2);
  rw_job_abandon(on->job, 2);
  regroup(0, 2);
  cr_assert_eq(failure_after(AGES), RW_OK);
  rw_job_abandon(on->job, 1);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_OK);
  cr_assert_eq(failure_after(WITHIN_GRACE), RW_DEADLINE_EXCEEDED);
  regroup(0, 4);
  cr_assert_eq(failure_after(AGES), RW_OK, "it waits for newcomers");
}

Test(hopeless, a_job_that_has_shrunk_by_choice_may_wait_to_grow_again) {
  on = fixture_create(2);
  leave(1);
  rw_job_abandon(on->job, 1);
  regroup(0, 2);
  cr_assert_eq(failure_after(PAST_GRACE), RW_DEADLINE_EXCEEDED);
  regroup(0, 0);
  regroup(0, 2);
  cr_assert_eq(failure_after(AGES), RW_OK);
}

Test(hopeless, a_wait_is_left_while_a_worker_that_may_be_busy_is_cut_off) {
  on = fixture_create(3);
  lose(2);
  get(0, MAIN);
  get(1, MAIN);
  on->workers[1].silent = on->workers[1].unreachable = true;
  fixture_run(on, 2 * PAST_GRACE, 0);
  cr_assert_eq(on->workers[0].failure, RW_OK);
  on->workers[1].silent = false;
  fixture_run(on, PAST_GRACE, 0);
  cr_assert_neq(on->workers[0].failure, RW_OK);
}
