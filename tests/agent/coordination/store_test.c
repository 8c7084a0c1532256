/* The job's key-value store. */
#include <sys/socket.h>

#include "common/net/address.h"
#include "tests/agent/coordination/team.h"

#define KEYS(...) (const char *[]){__VA_ARGS__}, RW_COUNT(((const char *[]){__VA_ARGS__}))

/* Those of members 0 and 1. */
static rw_store *near;
static rw_store *far;

static void start_with(rw_options options) {
  team_start(2, options);
  near = rw_agent_store(agents[0]);
  far = rw_agent_store(agents[1]);
}

static void start(void) { start_with(team_options()); }

TestSuite(store, .fini = team_destroy);

static const char *consume(rw_buffer *buffer) {
  const char *contents = buffer == NULL ? "(none)" : text_of(buffer);
  rw_buffer_unref(buffer);
  return contents;
}

static void set(const char *key, const char *value) {
  ASSERT_OK(rw_store_set(near, key, bytes_of(value), &error));
}

static const char *get(const char *key) {
  rw_buffer *value = NULL;
  ASSERT_OK(rw_store_get(far, key, 0, &value, &error));
  return consume(value);
}

static void push(const char *key, const char *value) {
  ASSERT_OK(rw_store_queue_push(near, key, bytes_of(value), &error));
}

static const char *try_pop(const char *key) {
  rw_buffer *value = NULL;
  ASSERT_OK(rw_store_queue_try_pop(far, key, &value, &error));
  return consume(value);
}

static int64_t key_count(void) {
  int64_t count = -1;
  ASSERT_OK(rw_store_key_count(far, &count, &error));
  return count;
}

static int64_t queue_size(const char *key) {
  int64_t size = -1;
  ASSERT_OK(rw_store_queue_size(far, key, &size, &error));
  return size;
}

static bool present(const char *const *keys, size_t count) {
  bool found = false;
  ASSERT_OK(rw_store_check(far, keys, count, &found, &error));
  return found;
}

static const char *compare_set(const char *expected, const char *desired) {
  bool swapped = false;
  rw_buffer *current = NULL;
  ASSERT_OK(rw_store_compare_set(far, "key", bytes_of(expected), bytes_of(desired), &swapped,
                                 &current, &error));
  return text("%s %s", swapped ? "swapped" : "kept", consume(current));
}

static rw_status do_get(task *self) {
  return rw_store_get(rw_agent_store(self->agent), self->name, 0, &self->result, &self->error);
}

static rw_status do_get_both(task *self) {
  return rw_store_multi_get(rw_agent_store(self->agent), KEYS("a", "b"), 0, &self->result,
                            &self->error);
}

static rw_status do_wait(task *self) {
  return rw_store_wait(rw_agent_store(self->agent), &self->name, 1, 0, &self->error);
}

static rw_status do_pop(task *self) {
  return rw_store_queue_pop(rw_agent_store(self->agent), self->name, self->timeout, &self->result,
                            &self->error);
}

static const char *result_of(task *started) {
  ASSERT_OK(finish(started));
  return text_of(started->result);
}

Test(store, sets_appends_checks_counts_and_deletes) {
  start();
  set("a", "old");
  set("a", "new");
  ASSERT_OK(rw_store_set(near, "empty", (rw_bytes){NULL, 0}, &error));
  ASSERT_OK(rw_store_append(near, "a", bytes_of("er"), &error));
  ASSERT_OK(rw_store_append(near, "b", bytes_of("first"), &error));
  ASSERT_TEXT(get("a"), "newer");
  ASSERT_TEXT(get("b"), "first");
  ASSERT_TEXT(get("empty"), "");
  ASSERT_OK(rw_store_get(far, "a", 0, NULL, &error));
  cr_assert(present(KEYS("a", "empty")) && present(NULL, 0) && !present(KEYS("a", "c")));
  cr_assert_eq(key_count(), 3);
  for (int i = 0; i < 2; i++) {
    bool existed = i != 0;
    ASSERT_OK(rw_store_delete(near, "a", &existed, &error));
    cr_assert_eq(existed, i == 0);
  }
  cr_assert(key_count() == 2 && !present(KEYS("a")));
}

Test(store, add_keeps_decimal_text_and_refuses_what_is_no_number_or_overflows) {
  start();
  int64_t sum = 0;
  ASSERT_OK(rw_store_add(near, "n", -3, &sum, &error));
  cr_assert_eq(sum, -3);
  ASSERT_TEXT(get("n"), "-3");
  set("n", "9223372036854775806");
  ASSERT_OK(rw_store_add(far, "n", 1, &sum, &error));
  cr_assert_eq(sum, INT64_MAX);
  ASSERT_FAILS(rw_store_add(far, "n", 1, &sum, &error), RW_OUT_OF_RANGE, "\"n\"");
  ASSERT_TEXT(get("n"), "9223372036854775807");
  ASSERT_OK(rw_store_add(far, "low", INT64_MIN, NULL, &error));
  ASSERT_FAILS(rw_store_add(far, "low", -1, NULL, &error), RW_OUT_OF_RANGE, "\"low\"");
  const char *texts[] = {"seven", "7x", "1.5", "", "-", "99999999999999999999"};
  for (size_t i = 0; i < RW_COUNT(texts); i++) {
    set("n", texts[i]);
    ASSERT_FAILS(rw_store_add(far, "n", 1, &sum, &error), RW_INVALID_ARGUMENT, "\"n\"");
    ASSERT_TEXT(get("n"), texts[i]);
  }
}

Test(store, compare_set_swaps_only_what_was_expected) {
  start();
  ASSERT_TEXT(compare_set("a", "b"), "kept (none)");
  cr_assert_eq(key_count(), 0);
  ASSERT_TEXT(compare_set("", "a"), "swapped a");
  ASSERT_TEXT(compare_set("", "a"), "kept a");
  ASSERT_TEXT(compare_set("ab", "c"), "kept a");
  ASSERT_TEXT(compare_set("a", ""), "swapped ");
  ASSERT_TEXT(compare_set("", "d"), "swapped d");
}

Test(store, a_thousand_keys_travel_in_one_request) {
  start();
  const char *keys[1000];
  rw_bytes values[RW_COUNT(keys)];
  for (size_t i = 0; i < RW_COUNT(keys); i++) {
    keys[i] = text("%100zu", i);
    values[i] = bytes_of(text("%zu", i * i));
  }
  ASSERT_OK(rw_store_multi_set(near, keys, values, RW_COUNT(keys), &error));
  cr_assert_eq(key_count(), 1000);
  rw_buffer *found = NULL;
  ASSERT_OK(rw_store_multi_get(far, keys, RW_COUNT(keys), 0, &found, &error));
  cr_assert_eq(rw_buffer_count(found), RW_COUNT(keys));
  for (size_t i = 0; i < RW_COUNT(keys); i++) {
    cr_assert(same_bytes(rw_buffer_segment(found, i), values[i]));
  }
  rw_buffer_unref(found);
}

Test(store, a_value_has_64_mib_at_most) {
  start();
  rw_bytes excess = rw_buffer_segment(noise((64 << 20) + 1, 1), 0);
  rw_bytes most = {excess.data, excess.size - 1};
  ASSERT_OK(rw_store_set(far, "big", most, &error));
  ASSERT_FAILS(rw_store_set(far, "big", excess, &error), RW_RESOURCE_EXHAUSTED, "max_value");
  ASSERT_FAILS(rw_store_append(far, "big", bytes_of("x"), &error), RW_RESOURCE_EXHAUSTED,
               "max_value");
  rw_buffer *found = NULL;
  ASSERT_OK(rw_store_get(near, "big", 0, &found, &error));
  cr_assert(same_bytes(rw_buffer_segment(found, 0), most));
  rw_buffer_unref(found);
}

Test(store, a_request_past_a_limit_changes_nothing) {
  rw_options options = team_options();
  options.max_value = 8;
  start_with(options);
  rw_bytes values[] = {bytes_of("12345"), bytes_of("6789")};
  ASSERT_FAILS(rw_store_multi_set(far, (const char *[]){"a", "b"}, values, 2, &error),
               RW_RESOURCE_EXHAUSTED, "max_value");
  ASSERT_FAILS(rw_store_queue_push(far, "a", bytes_of("123456789"), &error), RW_RESOURCE_EXHAUSTED,
               "max_value");
  values[1].size = 1;
  ASSERT_FAILS(
      rw_store_multi_set(far, (const char *[]){"a", text("%4097s", "")}, values, 2, &error),
      RW_INVALID_ARGUMENT, "4096");
  ASSERT_FAILS(rw_store_set(far, NULL, values[0], &error), RW_INVALID_ARGUMENT, "key");
  cr_assert(key_count() == 0 && queue_size("a") == 0);
  set(text("%4096s", ""), "12345678");
  ASSERT_TEXT(get(text("%4096s", "")), "12345678");
}

Test(store, every_way_to_write_wakes_the_waiters) {
  start();
  const char *keys[] = {"set", "add", "append", "key"};
  task *getters[RW_COUNT(keys)];
  for (size_t i = 0; i < RW_COUNT(keys); i++) {
    getters[i] = BEGIN_ASIDE(1, do_get, keys[i]);
    await_waiting(getters[i]);
  }
  task *waiters[] = {BEGIN_ASIDE(0, do_wait, "set"), BEGIN_ASIDE(1, do_wait, "queue")};
  await_waiting(waiters[0]);
  await_waiting(waiters[1]);
  cr_assert_eq(key_count(), 0);
  set("set", "1");
  ASSERT_OK(rw_store_add(near, "add", 1, NULL, &error));
  ASSERT_OK(rw_store_append(near, "append", bytes_of("1"), &error));
  ASSERT_TEXT(compare_set("", "1"), "swapped 1");
  push("queue", "1");
  for (size_t i = 0; i < RW_COUNT(keys); i++) {
    ASSERT_TEXT(result_of(getters[i]), "1");
  }
  ASSERT_OK(finish(waiters[0]));
  ASSERT_OK(finish(waiters[1]));
}

Test(store, multi_get_waits_until_all_keys_are_there_at_once) {
  start();
  set("a", "deleted");
  task *both = BEGIN(1, do_get_both);
  await_waiting(both);
  ASSERT_OK(rw_store_delete(near, "a", NULL, &error));
  set("b", "2");
  await_waiting(both);
  set("a", "1");
  ASSERT_TEXT(result_of(both), "1|2");
}

Test(store, a_timeout_names_the_missing_key) {
  start();
  set("here", "1");
  ASSERT_FAILS(rw_store_get(far, "absent", BRIEF, NULL, &error), RW_DEADLINE_EXCEEDED, "absent");
  ASSERT_FAILS(rw_store_wait(far, KEYS("here", "absent"), BRIEF, &error), RW_DEADLINE_EXCEEDED,
               "absent");
  cr_assert_eq(key_count(), 1);
}

Test(store, a_queue_keeps_its_order_beside_the_value) {
  start();
  push("q", "1");
  push("q", "");
  push("q", "3");
  cr_assert(queue_size("q") == 3 && key_count() == 0 && present(KEYS("q")));
  set("q", "value");
  ASSERT_OK(rw_store_delete(near, "q", NULL, &error));
  ASSERT_TEXT(result_of(BEGIN(0, do_pop, "q")), "1");
  ASSERT_TEXT(try_pop("q"), "");
  ASSERT_TEXT(try_pop("q"), "3");
  ASSERT_TEXT(try_pop("q"), "(none)");
  cr_assert(queue_size("q") == 0 && !present(KEYS("q")));
}

Test(store, a_queue_serves_its_waiters_in_order) {
  start();
  task *pops[4];
  for (int i = 0; i < 4; i++) {
    pops[i] = BEGIN_ASIDE(i % 2, do_pop, "q");
    await_waiting(pops[i]);
  }
  for (int i = 0; i < 4; i++) {
    push("q", text("%d", i));
  }
  for (int i = 0; i < 4; i++) {
    ASSERT_TEXT(result_of(pops[i]), text("%d", i));
  }
}

Test(store, a_pop_that_times_out_loses_no_item) {
  start();
  ASSERT_FAILS(RUN(1, do_pop, "q", BRIEF), RW_DEADLINE_EXCEEDED, "\"q\"");
  push("q", "after");
  ASSERT_TEXT(try_pop("q"), "after");
  /* The timeouts sweep across the moment of the push. */
  for (int i = 1; i <= 100; i++) {
    task *pop = BEGIN(1, do_pop, "q", i * 5e-6);
    push("q", text("%d", i));
    ASSERT_TEXT(finish(pop) == RW_OK ? text_of(pop->result) : try_pop("q"), text("%d", i));
  }
  cr_assert_eq(queue_size("q"), 0);
}

Test(store, a_wait_outlasts_a_loss_and_a_regroup) {
  team_start(3, team_options());
  task *getter = BEGIN_ASIDE(1, do_get, "late");
  await_waiting(getter);
  member_destroy(2);
  ALL(do_regroup);
  ASSERT_OK(rw_store_set(rw_agent_store(agents[0]), "late", bytes_of("here"), &error));
  ASSERT_TEXT(result_of(getter), "here");
}

static rw_options impatient(void) {
  rw_options options = team_options();
  options.heartbeat_timeout = 1;
  return options;
}

Test(store, a_wait_fails_when_nobody_is_left_to_set_the_key) {
  team_start(3, impatient());
  task *getter = BEGIN(0, do_get, "checkpoint");
  task *regroup = BEGIN(1, do_regroup);
  member_destroy(2);
  ASSERT_FAILS(finish(getter), RW_DEADLINE_EXCEEDED, "nobody is left to set \"checkpoint\"");
  ASSERT_RANKS("2");
  ASSERT_OK(RUN(0, do_regroup));
  ASSERT_OK(finish(regroup));
}

Test(store, a_shutdown_ends_a_wait_unless_that_has_no_timeout) {
  start_with(impatient());
  task *shutdown = BEGIN(1, do_shutdown);
  ASSERT_FAILS(RUN(0, do_pop, "work"), RW_DEADLINE_EXCEEDED, "rank 1 called shutdown");
  ASSERT_RANKS("");
  task *serving = BEGIN(0, do_pop, "work", RW_NO_TIMEOUT);
  ASSERT_FAILS(finish(BEGIN_ASIDE(0, do_pop, "outlast", 1.6)), RW_DEADLINE_EXCEEDED, "outlast");
  push("work", "item");
  ASSERT_TEXT(result_of(serving), "item");
  ASSERT_OK(RUN(0, do_shutdown));
  ASSERT_OK(finish(shutdown));
}

/* Shuts down the sockets of this process that are connected to the coordinator. */
static int cut_control_connections(void) {
  int count = 0;
  for (int descriptor = 0; descriptor < 1024; descriptor++) {
    struct sockaddr_storage raw = {0};
    socklen_t size = sizeof raw;
    rw_address peer;
    if (getpeername(descriptor, (struct sockaddr *)&raw, &size) == 0 &&
        rw_address_from_socket((struct sockaddr *)&raw, &peer) &&
        strcmp(rw_address_format(&peer).text, master) == 0) {
      count += shutdown(descriptor, SHUT_RDWR) == 0;
    }
  }
  return count;
}

static atomic_bool enough;

/* Counts its successes in `context`. With a value, it pushes that instead. */
static rw_status write_until_enough(task *self) {
  rw_store *store = rw_agent_store(self->agent);
  while (!enough) {
    rw_status status =
        self->value == NULL
            ? rw_store_add(store, "n", 1, NULL, &self->error)
            : rw_store_queue_push(store, "q", rw_buffer_segment(self->value, 0), &self->error);
    if (status != RW_OK) {
      return status;
    }
    ++*(atomic_int *)self->context;
  }
  return RW_OK;
}

Test(store, requests_apply_once_while_the_connections_are_cut) {
  start();
  static atomic_int added;
  static atomic_int pushed;
  task *writers[5];
  for (int i = 0; i < 4; i++) {
    writers[i] = BEGIN_ASIDE(i % 2, write_until_enough, .context = &added);
  }
  writers[4] = BEGIN_ASIDE(1, write_until_enough, .value = noise(70000, 1), .context = &pushed);
  for (int cuts = 0; cuts < 8; cuts++) {
    int add_goal = added + 20;
    int push_goal = pushed + 2;
    WAIT_UNTIL(added >= add_goal && pushed >= push_goal, "the writers to go on") {}
    cr_assert_gt(cut_control_connections(), 0);
  }
  enough = true;
  for (size_t i = 0; i < RW_COUNT(writers); i++) {
    ASSERT_OK(finish(writers[i]));
  }
  ASSERT_TEXT(get("n"), text("%d", added));
  cr_assert_eq(queue_size("q"), pushed);
  ALL(do_shutdown);
}
