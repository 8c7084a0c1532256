/* What a durable job saves, and that it answers the same after a takeover. */
#include <criterion/criterion.h>

#include "common/base/memory.h"
#include "tests/coordinator/core/fixture.h"

static uint32_t draw(uint64_t *state, uint32_t limit) {
  *state = (*state * 6364136223846793005U) + 1442695040888963407U;
  return (uint32_t)(*state >> 33U) % limit;
}

static rankwire_v1_StoreRequest *store_request(fixture *on, rankwire_v1_FromWorker *message,
                                               uint64_t id, int32_t operation) {
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Request_set_id(request, id);
  rankwire_v1_StoreRequest *store = rankwire_v1_Request_mutable_store(request, on->arena);
  rankwire_v1_StoreRequest_set_operation(store, operation);
  return store;
}

static const rankwire_v1_FromWorker *any_request(fixture *on, uint64_t id, uint64_t *random) {
  static const int value_counts[] = {1, 0, 0, 0, 0, 1, 2, 0, 1, 0, 0, 0, 0};
  static const char *const keys[] = {"", "a", "b"};
  static const char long_value[300] = "long";
  const upb_StringView values[] = {rw_view(""), rw_view("7"), {long_value, sizeof long_value}};
  rankwire_v1_FromWorker *message = fixture_message(on);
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
    fixture *steady = fixture_create(2);
    fixture *shaken = fixture_create(2);
    for (uint64_t id = 20; id < 220; id++) {
      rw_rank from = (rw_rank)draw(&random, 2);
      const rankwire_v1_FromWorker *message = any_request(steady, id, &random);
      fixture_send(steady, from, message);
      fixture_send(shaken, from, message);
      uint32_t action = draw(&random, 40);
      if (action < 8) {
        fixture_save(shaken, action == 0);
      } else if (action < 11) {
        fixture_take_over(shaken);
      } else if (action < 14) {
        fixture_run(shaken, 1, id);
      }
    }
    fixture_save(steady, false);
    fixture_save(shaken, false);
    cr_assert(steady->workers[0].digest == shaken->workers[0].digest &&
                  steady->workers[1].digest == shaken->workers[1].digest &&
                  rw_usage_used(steady->config.usage, RW_QUOTA_STORE_BYTES) ==
                      rw_usage_used(shaken->config.usage, RW_QUOTA_STORE_BYTES),
              "seed %d", (int)seed);
    fixture_destroy(steady);
    fixture_destroy(shaken);
  }
}

Test(saving, heartbeats_change_nothing_and_a_stalled_worker_stays_so_until_it_moves) {
  fixture *on = fixture_create(1);
  fixture_save(on, false);
  fixture_run(on, 2 * RW_SECOND, 5);
  cr_assert_eq(fixture_save(on, false), 0);
  fixture_run(on, 2 * RW_SECOND, 5);
  fixture_take_over(on);
  fixture_run(on, RW_SECOND, 5);
  cr_assert_eq(rw_job_state_of(on->job, 0), RW_STALLED);
  fixture_run(on, 1, 6);
  cr_assert_eq(rw_job_state_of(on->job, 0), RW_RUNNING);
  fixture_destroy(on);
}

Test(saving, a_value_that_every_worker_gets_is_saved_once_for_all_the_answers) {
  enum { SIZE = 100 };
  static const char value[50000];
  fixture *on = fixture_create(SIZE);
  rankwire_v1_FromWorker *set = fixture_message(on);
  rankwire_v1_StoreRequest *store = store_request(on, set, 2, rankwire_v1_StoreRequest_SET);
  rankwire_v1_StoreRequest_add_keys(store, rw_view("key"), on->arena);
  rankwire_v1_StoreRequest_add_values(store, (upb_StringView){value, sizeof value}, on->arena);
  fixture_send(on, 0, set);
  fixture_save(on, false);
  rankwire_v1_FromWorker *get = fixture_message(on);
  rankwire_v1_StoreRequest_add_keys(store_request(on, get, 3, rankwire_v1_StoreRequest_GET),
                                    rw_view("key"), on->arena);
  size_t saved = 0;
  for (rw_rank rank = 0; rank < SIZE; rank++) {
    fixture_send(on, rank, get);
    saved += fixture_save(on, false);
  }
  cr_assert(saved > sizeof value && saved < 2 * sizeof value, "%zu bytes", saved);
  fixture_destroy(on);
}

static size_t change_key(fixture *on, int32_t operation, upb_StringView key, size_t size) {
  static const char value[50000];
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_StoreRequest *store = store_request(on, message, 2, operation);
  rankwire_v1_StoreRequest_add_keys(store, key, on->arena);
  if (operation != rankwire_v1_StoreRequest_DELETE) {
    rankwire_v1_StoreRequest_add_values(store, (upb_StringView){value, size}, on->arena);
  }
  fixture_send(on, 0, message);
  return rw_usage_used(on->config.usage, RW_QUOTA_STORE_BYTES);
}

Test(saving, an_append_saves_only_what_is_new) {
  fixture *on = fixture_create(1);
  change_key(on, rankwire_v1_StoreRequest_SET, rw_view("key"), 50000);
  fixture_save(on, false);
  change_key(on, rankwire_v1_StoreRequest_APPEND, rw_view("key"), 1);
  cr_assert_lt(fixture_save(on, false), 1000);
  fixture_destroy(on);
}

Test(saving, a_deleted_key_is_charged_until_it_is_saved) {
  static const char key[50000];
  fixture *on = fixture_create(1);
  change_key(on, rankwire_v1_StoreRequest_SET, (upb_StringView){key, sizeof key}, 0);
  cr_assert_gt(
      change_key(on, rankwire_v1_StoreRequest_DELETE, (upb_StringView){key, sizeof key}, 0),
      sizeof key);
  fixture_save(on, false);
  cr_assert_eq(rw_usage_used(on->config.usage, RW_QUOTA_STORE_BYTES), 0);
  fixture_destroy(on);
}

Test(saving, a_waiting_value_is_charged_once_before_and_after_a_takeover) {
  static const char value[500000];
  fixture *on = fixture_create(2);
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(request, on->arena);
  rankwire_v1_Request_set_id(request, 2);
  rankwire_v1_Arrival_set_round(arrival, rankwire_v1_Arrival_BROADCAST);
  rankwire_v1_Arrival_set_generation(arrival, 1);
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){value, sizeof value});
  fixture_send(on, 0, message);
  fixture_send(on, 1, message);
  cr_assert_eq(on->workers[1].failure, RW_INVALID_ARGUMENT, "only the root's value is charged");
  for (int attempt = 0; attempt < 2; attempt++) {
    cr_assert_eq(rw_usage_used(on->config.usage, RW_QUOTA_BYTES_IN_FLIGHT) / sizeof value, 1);
    fixture_take_over(on);
  }
  fixture_destroy(on);
}

Test(saving, a_tenant_that_is_past_its_share_of_etcd_stores_no_more_and_leaves_the_others_theirs) {
  rw_quotas quotas = rw_quotas_default();
  rw_usage *etcd_budget = rw_usage_create_etcd_budget(12 * RW_MIB);
  rw_usage *tenants[] = {rw_usage_create("greedy", &quotas), rw_usage_create("modest", &quotas)};
  rw_usage_share_etcd_budget(tenants[0], etcd_budget);
  rw_usage_share_etcd_budget(tenants[1], etcd_budget);
  rw_usage_add(tenants[0], RW_QUOTA_BYTES_IN_FLIGHT, 2 * RW_MIB);
  cr_assert_eq(rw_usage_check(tenants[0], RW_QUOTA_STORE_BYTES, 1, NULL), RW_RESOURCE_EXHAUSTED);
  cr_assert_eq(rw_usage_check(tenants[1], RW_QUOTA_BYTES_IN_FLIGHT, RW_MIB, NULL), RW_OK);
  rw_usage_clear(tenants[0], RW_QUOTA_BYTES_IN_FLIGHT);
  cr_assert_eq(rw_usage_used(etcd_budget, RW_QUOTA_BYTES_IN_FLIGHT), 0);
  rw_usage_unref(tenants[0]);
  rw_usage_unref(tenants[1]);
  rw_usage_unref(etcd_budget);
}
