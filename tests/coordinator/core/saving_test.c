#include <criterion/criterion.h>

#include "common/base/memory.h"
#include "tests/coordinator/core/stage.h"

static uint32_t draw(uint64_t *state, uint32_t limit) {
  *state = (*state * 6364136223846793005U) + 1442695040888963407U;
  return (uint32_t)(*state >> 33U) % limit;
}

static rankwire_v1_StoreRequest *store_request(stage *on, rankwire_v1_FromWorker *message,
                                               uint64_t id, int32_t operation) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, id);
  rankwire_v1_StoreRequest *store = rankwire_v1_Request_mutable_store(request, on->arena);
  rankwire_v1_StoreRequest_set_operation(store, operation);
  return store;
}

static const rankwire_v1_FromWorker *any_request(stage *on, uint64_t id, uint64_t *random) {
  static const int value_counts[] = {1, 0, 0, 0, 0, 1, 2, 0, 1, 0, 0, 0, 0};
  static const char *const keys[] = {"", "a", "b"};
  static const char long_value[300] = "long";
  const upb_StringView values[] = {rw_view(""), rw_view("7"), {long_value, sizeof long_value}};
  rankwire_v1_FromWorker *message = stage_message(on);
  int32_t operation = (int32_t)draw(random, RW_COUNT(value_counts));
  rankwire_v1_StoreRequest *store = store_request(on, message, id, operation);
  if (operation != rankwire_v1_StoreRequest_KEY_COUNT) {
    rankwire_v1_StoreRequest_add_keys(store, rw_view(keys[draw(random, 3)]), on->arena);
  }
  for (int i = 0; i < value_counts[operation]; i++) {
    rankwire_v1_StoreRequest_add_values(store, values[draw(random, 3)], on->arena);
  }
  rankwire_v1_StoreRequest_set_amount(store, 3);
  if (draw(random, 8) == 0) {
    rankwire_v1_Request_set_withdraw(rankwire_v1_FromWorker_mutable_request(message, on->arena),
                                     id - draw(random, 10));
  }
  return message;
}

Test(saving, a_job_that_is_taken_over_answers_as_one_that_is_not) {
  for (uint64_t seed = 1; seed <= 100; seed++) {
    uint64_t random = seed;
    stage *steady = stage_create(2);
    stage *shaken = stage_create(2);
    for (uint64_t id = 20; id < 220; id++) {
      rw_rank from = (rw_rank)draw(&random, 2);
      const rankwire_v1_FromWorker *message = any_request(steady, id, &random);
      stage_send(steady, from, message);
      stage_send(shaken, from, message);
      uint32_t fate = draw(&random, 40);
      if (fate < 8) {
        stage_save(shaken, fate == 0);
      } else if (fate < 11) {
        stage_take_over(shaken);
      } else if (fate < 14) {
        stage_run(shaken, 1, id);
      }
    }
    stage_save(steady, false);
    stage_save(shaken, false);
    cr_assert(steady->actors[0].digest == shaken->actors[0].digest &&
                  steady->actors[1].digest == shaken->actors[1].digest &&
                  rw_usage_used(steady->config.usage, RW_QUOTA_STORE_BYTES) ==
                      rw_usage_used(shaken->config.usage, RW_QUOTA_STORE_BYTES),
              "seed %d", (int)seed);
    stage_destroy(steady);
    stage_destroy(shaken);
  }
}

Test(saving, heartbeats_change_nothing_and_a_stalled_worker_stays_so_until_it_moves) {
  stage *on = stage_create(1);
  stage_save(on, false);
  stage_run(on, 2 * RW_SECOND, 5);
  cr_assert_eq(stage_save(on, false), 0);
  stage_run(on, 2 * RW_SECOND, 5);
  stage_take_over(on);
  stage_run(on, RW_SECOND, 5);
  cr_assert_eq(rw_job_state_of(on->job, 0), RW_STALLED);
  stage_run(on, 1, 6);
  cr_assert_eq(rw_job_state_of(on->job, 0), RW_RUNNING);
  stage_destroy(on);
}

Test(saving, a_value_that_every_worker_gets_is_saved_once_for_all_the_answers) {
  enum { SIZE = 100 };
  static const char value[50000];
  stage *on = stage_create(SIZE);
  rankwire_v1_FromWorker *set = stage_message(on);
  rankwire_v1_StoreRequest *store = store_request(on, set, 2, rankwire_v1_StoreRequest_SET);
  rankwire_v1_StoreRequest_add_keys(store, rw_view("key"), on->arena);
  rankwire_v1_StoreRequest_add_values(store, (upb_StringView){value, sizeof value}, on->arena);
  stage_send(on, 0, set);
  stage_save(on, false);
  rankwire_v1_FromWorker *get = stage_message(on);
  rankwire_v1_StoreRequest_add_keys(store_request(on, get, 3, rankwire_v1_StoreRequest_GET),
                                    rw_view("key"), on->arena);
  size_t saved = 0;
  for (rw_rank rank = 0; rank < SIZE; rank++) {
    stage_send(on, rank, get);
    saved += stage_save(on, false);
  }
  cr_assert(saved > sizeof value && saved < 2 * sizeof value, "%zu bytes", saved);
  stage_destroy(on);
}

static size_t change_key(stage *on, int32_t operation, upb_StringView key, size_t size) {
  static const char value[50000];
  rankwire_v1_FromWorker *message = stage_message(on);
  rankwire_v1_StoreRequest *store = store_request(on, message, 2, operation);
  rankwire_v1_StoreRequest_add_keys(store, key, on->arena);
  if (operation != rankwire_v1_StoreRequest_DELETE) {
    rankwire_v1_StoreRequest_add_values(store, (upb_StringView){value, size}, on->arena);
  }
  stage_send(on, 0, message);
  return rw_usage_used(on->config.usage, RW_QUOTA_STORE_BYTES);
}

Test(saving, an_append_saves_only_what_is_new) {
  stage *on = stage_create(1);
  change_key(on, rankwire_v1_StoreRequest_SET, rw_view("key"), 50000);
  stage_save(on, false);
  change_key(on, rankwire_v1_StoreRequest_APPEND, rw_view("key"), 1);
  cr_assert_lt(stage_save(on, false), 1000);
  stage_destroy(on);
}

Test(saving, a_deleted_key_is_charged_until_it_is_saved) {
  static const char key[50000];
  stage *on = stage_create(1);
  change_key(on, rankwire_v1_StoreRequest_SET, (upb_StringView){key, sizeof key}, 0);
  cr_assert_gt(
      change_key(on, rankwire_v1_StoreRequest_DELETE, (upb_StringView){key, sizeof key}, 0),
      sizeof key);
  stage_save(on, false);
  cr_assert_eq(rw_usage_used(on->config.usage, RW_QUOTA_STORE_BYTES), 0);
  stage_destroy(on);
}

Test(saving, a_waiting_value_is_charged_once_before_and_after_a_takeover) {
  static const char value[500000];
  stage *on = stage_create(2);
  rankwire_v1_FromWorker *message = stage_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(request, on->arena);
  rankwire_v1_Request_set_id(request, 2);
  rankwire_v1_Arrival_set_round(arrival, rankwire_v1_Arrival_BROADCAST);
  rankwire_v1_Arrival_set_generation(arrival, 1);
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){value, sizeof value});
  stage_send(on, 0, message);
  stage_send(on, 1, message);
  cr_assert_eq(on->actors[1].failure, RW_INVALID_ARGUMENT, "only the root's value is charged");
  for (int turn = 0; turn < 2; turn++) {
    cr_assert_eq(rw_usage_used(on->config.usage, RW_QUOTA_BYTES_IN_FLIGHT) / sizeof value, 1);
    stage_take_over(on);
  }
  stage_destroy(on);
}

Test(saving, a_tenant_that_is_past_its_share_of_etcd_stores_no_more_and_leaves_the_others_theirs) {
  rw_quotas quotas = rw_quotas_default();
  rw_usage *ceiling = rw_usage_create_ceiling(12 * RW_MIB);
  rw_usage *tenants[] = {rw_usage_create("greedy", &quotas), rw_usage_create("modest", &quotas)};
  rw_usage_put_under(tenants[0], ceiling);
  rw_usage_put_under(tenants[1], ceiling);
  rw_usage_add(tenants[0], RW_QUOTA_BYTES_IN_FLIGHT, 2 * RW_MIB);
  cr_assert_eq(rw_usage_check(tenants[0], RW_QUOTA_STORE_BYTES, 1, NULL), RW_RESOURCE_EXHAUSTED);
  cr_assert_eq(rw_usage_check(tenants[1], RW_QUOTA_BYTES_IN_FLIGHT, RW_MIB, NULL), RW_OK);
  rw_usage_clear(tenants[0], RW_QUOTA_BYTES_IN_FLIGHT);
  cr_assert_eq(rw_usage_used(ceiling, RW_QUOTA_BYTES_IN_FLIGHT), 0);
  rw_usage_unref(tenants[0]);
  rw_usage_unref(tenants[1]);
  rw_usage_unref(ceiling);
}
