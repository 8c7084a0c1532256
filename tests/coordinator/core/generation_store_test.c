/* Store requests that belong to one generation. */
#include <criterion/criterion.h>

#include "tests/coordinator/core/fixture.h"

static fixture *on;
static uint64_t last_id = 1;

static void set_up(void) { on = fixture_create(3); }

static void tear_down(void) { fixture_destroy(on); }

TestSuite(generation_store, .init = set_up, .fini = tear_down);

static rankwire_v1_Request *request_in(rankwire_v1_FromWorker *message) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, ++last_id);
  return request;
}

/* `second` is another key for DELETE_PREFIX, and otherwise a value; or NULL. Returns whether it was
 * answered at once. */
static bool ask(rw_rank rank, uint64_t generation, int32_t operation, const char *key,
                const char *second) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_StoreRequest *store =
      rankwire_v1_Request_mutable_store(request_in(message), on->arena);
  rankwire_v1_StoreRequest_set_operation(store, operation);
  rankwire_v1_StoreRequest_set_generation(store, generation);
  rankwire_v1_StoreRequest_set_main_thread(store, true);
  rankwire_v1_StoreRequest_add_keys(store, rw_view(key), on->arena);
  if (second != NULL) {
    (operation == rankwire_v1_StoreRequest_DELETE_PREFIX
         ? rankwire_v1_StoreRequest_add_keys
         : rankwire_v1_StoreRequest_add_values)(store, rw_view(second), on->arena);
  }
  uint64_t before = on->workers[rank].answers;
  fixture_send(on, rank, message);
  return on->workers[rank].answers > before;
}

static bool get(rw_rank rank, uint64_t generation, const char *key) {
  return ask(rank, generation, rankwire_v1_StoreRequest_GET, key, NULL);
}

static void regroup_all(void) {
  uint64_t generation = rw_job_generation(on->job);
  for (rw_rank rank = 0; rank < 3; rank++) {
    rankwire_v1_FromWorker *message = fixture_message(on);
    rankwire_v1_Regroup_set_generation(
        rankwire_v1_Request_mutable_regroup(request_in(message), on->arena), generation);
    fixture_send(on, rank, message);
  }
}

Test(generation_store, a_loss_ends_its_waits_at_once_even_after_a_takeover_and_no_others) {
  cr_assert_not(get(0, 1, "key"));
  cr_assert_not(get(1, 0, "key"));
  fixture_take_over(on);
  uint64_t answers[] = {on->workers[0].answers, on->workers[1].answers};
  rw_job_exited(on->job, 2, "was killed");
  cr_assert_eq(on->workers[0].answers, answers[0] + 1);
  cr_assert_eq(on->workers[0].outcome.code, RW_WORKER_LOST);
  cr_assert_eq(on->workers[0].losses_at_failure, 1);
  cr_assert_eq(on->workers[1].answers, answers[1]);
  cr_assert(get(0, 1, "other"));
  cr_assert_eq(on->workers[0].outcome.code, RW_WORKER_LOST);
}

Test(generation_store, a_regroup_ends_its_waits_and_refuses_its_writes) {
  cr_assert_not(get(0, 1, "key"));
  uint64_t answers = on->workers[0].answers;
  regroup_all();
  cr_assert_eq(on->workers[0].answers, answers + 2);
  cr_assert(ask(1, 1, rankwire_v1_StoreRequest_SET, "key", "late"));
  cr_assert_eq(on->workers[1].outcome.code, RW_ABORTED);
  cr_assert_not(get(2, 2, "key"));
}

Test(generation_store, a_prefix_is_deleted_with_its_queues_and_that_is_saved) {
  cr_assert(ask(0, 1, rankwire_v1_StoreRequest_SET, "a/1/key", ""));
  cr_assert(ask(0, 1, rankwire_v1_StoreRequest_QUEUE_PUSH, "a/1/queue", "item"));
  cr_assert(ask(0, 1, rankwire_v1_StoreRequest_SET, "a/2/key", ""));
  cr_assert(ask(0, 1, rankwire_v1_StoreRequest_SET, "a", ""));
  fixture_save(on, true);
  cr_assert(ask(0, 1, rankwire_v1_StoreRequest_DELETE_PREFIX, "a/", "a/2"));
  fixture_take_over(on);
  cr_assert(get(0, 1, "a/2/key") && get(0, 1, "a"));
  cr_assert_not(get(1, 1, "a/1/key"));
  cr_assert_not(ask(2, 1, rankwire_v1_StoreRequest_QUEUE_POP, "a/1/queue", NULL));
}
