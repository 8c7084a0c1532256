/* Named groups. Members 0 and 1 are trainers, 2 and 3 rollout workers, and the rest join later. */
#include "agent/extension.h"
#include "common/membership/worker_table.h"
#include "common/runtime/runtime.h"
#include "tests/agent/coordination/team.h"

enum { SIZE = 4, LATE = 4 };

TestSuite(group, .fini = team_destroy);

#define IN_GROUP(member, ...) BEGIN(member, __VA_ARGS__, .in_group = true)

static rw_worker_info me(rw_agent *agent) {
  rw_worker_info info = {0};
  (void)!rw_worker_table_current(rw_agent_workers(agent), &info, NULL);
  return info;
}

/* Fails on the worker that the request names. */
static void say_name(rw_call *call, void *agent) {
  rw_worker_info self = me(agent);
  if (same_bytes(rw_buffer_segment(rw_call_request(call), 0), bytes_of(self.name))) {
    rw_call_fail(call, RW_ABORTED, "not me");
    return;
  }
  rw_buffer *reply = rw_buffer_copy(self.name, strlen(self.name));
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void create_in(const char *group, int member, rw_options options) {
  options.group = group;
  options.connect_retries = 0; /* which counts only with a connect_timeout */
  options.connect_timeout = 30;
  member_create(member, options);
  ASSERT_OK(rw_server_register(rw_agent_server(agents[member]), "name", say_name, agents[member],
                               &error));
}

static void start_job(void) {
  for (int member = 0; member < SIZE; member++) {
    create_in(member < 2 ? "trainer" : "rollout", member, placed(team_options(), member, SIZE));
  }
  ALL(do_start);
}

static void add_newcomer(const char *group, int member) {
  rw_options options = team_options();
  options.master = master;
  create_in(group, member, options);
  ASSERT_OK(RUN(member, do_start));
}

static void add_replacement(int member) {
  rw_options options = placed(team_options(), member, SIZE);
  options.join_running = true;
  create_in("rollout", member, options);
  ASSERT_OK(RUN(member, do_start));
}

/* As the member sees it: "rollout0:RUNNING rollout1:LOST". */
static const char *listing(int member, const char *group) {
  rw_worker_info rows[MAX_MEMBERS];
  size_t count = rw_worker_table_group(rw_agent_workers(agents[member]), group, rows, MAX_MEMBERS);
  const char *all = "";
  for (size_t i = 0; i < count; i++) {
    all = text("%s%s%s:%s", all, i == 0 ? "" : " ", rows[i].name,
               rw_worker_state_name(rows[i].state));
  }
  return all;
}

static void await_listing(int member, const char *group, const char *expected) {
  WAIT_UNTIL(strcmp(listing(member, group), expected) == 0,
             text("\"%s\", not \"%s\"", expected, listing(member, group))) {}
}

static rw_status call_name(int member, const char *callee, double timeout) {
  rw_buffer *reply = NULL;
  rw_status status = rw_client_call(rw_agent_client(agents[member]), rw_to_name(callee), "name",
                                    NULL, timeout, &reply, &error);
  if (status == RW_OK) {
    ASSERT_TEXT(text_of(reply), callee);
  }
  rw_buffer_unref(reply);
  return status;
}

/* The members are digits. Each gives its name. */
static void assert_gathers(const char *members, const char *expected) {
  task *started[MAX_MEMBERS];
  size_t count = strlen(members);
  for (size_t i = 0; i < count; i++) {
    int member = members[i] - '0';
    rw_worker_info self = me(agents[member]);
    started[i] = IN_GROUP(member, do_all_gather, .value = buffer_of(self.name));
  }
  for (size_t i = 0; i < count; i++) {
    ASSERT_OK(finish(started[i]));
    ASSERT_TEXT(text_of(started[i]->result), expected);
  }
}

Test(group, a_loss_fails_its_own_group_and_the_job_and_no_other) {
  start_job();
  ASSERT_TEXT(table_of(3), "trainer0:RUNNING trainer1:RUNNING rollout0:RUNNING rollout1:RUNNING");
  cr_assert(me(agents[3]).rank == 3 && me(rw_agent_group(agents[3])).rank == 1);
  assert_gathers("23", "rollout0|rollout1");
  task *trainer = IN_GROUP(0, do_barrier);
  task *rollout = IN_GROUP(3, do_barrier);
  await_waiting(trainer);
  await_waiting(rollout);

  member_destroy(2);
  ASSERT_FAILS(finish(rollout), RW_WORKER_LOST,
               "in group \"rollout\": worker \"rollout0\" (rank 0)");
  ASSERT_RANKS("0");
  ASSERT_FAILS(RUN(1, do_barrier), RW_WORKER_LOST, "worker \"rollout0\" (rank 2)");
  ASSERT_OK(finish(IN_GROUP(1, do_barrier)));
  ASSERT_OK(finish(trainer));

  /* A value of this size goes from worker to worker. */
  rw_buffer *large = noise(2 * RW_MIB, 1);
  task *root = IN_GROUP(1, do_broadcast, .number = 1, .value = large);
  task *receiver = IN_GROUP(0, do_broadcast, .number = 1);
  ASSERT_OK(finish(root));
  ASSERT_OK(finish(receiver));
  cr_assert(same_bytes(rw_buffer_segment(receiver->result, 0), rw_buffer_segment(large, 0)));

  await_listing(0, "rollout", "rollout0:LOST rollout1:RUNNING");
  ASSERT_OK(finish(IN_GROUP(3, do_regroup)));
  assert_gathers("3", "rollout1");
  await_listing(0, "rollout", "rollout1:RUNNING");
  cr_assert_eq(rw_agent_generation(rw_agent_group(agents[3])), 2);
  cr_assert(rw_agent_generation(agents[3]) == 1 &&
            rw_agent_generation(rw_agent_group(agents[0])) == 1);

  ALL(do_shutdown);
  ASSERT_TEXT(table_of(0),
              "trainer0:COMPLETED trainer1:COMPLETED rollout0:LOST rollout1:COMPLETED");
  cr_assert_eq(me(rw_agent_group(agents[0])).state, RW_COMPLETED);
}

Test(group, a_replacement_and_a_newcomer_are_in_at_once_and_get_ranks_at_a_regroup) {
  start_job();
  ASSERT_OK(call_name(1, "rollout0", 0));
  ASSERT_OK(call_name(2, "trainer1", 0));
  member_destroy(2);
  await_listing(0, "rollout", "rollout0:LOST rollout1:RUNNING");
  add_replacement(2);
  ASSERT_OK(call_name(2, "trainer1", 0));
  add_newcomer("rollout", LATE);
  ASSERT_OK(call_name(LATE, "rollout0", 0));
  ASSERT_OK(rw_store_add(rw_agent_store(agents[LATE]), "count", 1, NULL, &error));
  await_listing(1, "rollout", "rollout0:RUNNING rollout1:RUNNING rollout2:RUNNING");
  ASSERT_OK(call_name(1, "rollout0", 0));
  ASSERT_OK(call_name(1, "rollout2", 0));
  ASSERT_FAILS(rw_client_call(rw_agent_client(agents[1]), rw_to_name("rollout2"), "none", NULL, 0,
                              NULL, &error),
               RW_NOT_FOUND, "on worker \"rollout2\": no function");
  char group[RW_MAX_GROUP_NAME + 1];
  ASSERT_OK(rw_worker_table_group_of(rw_agent_workers(agents[1]), "rollout2", group, &error));
  ASSERT_TEXT(group, "rollout");
  cr_assert_eq(me(agents[LATE]).rank, RW_NO_RANK);

  ASSERT_FAILS(finish(IN_GROUP(LATE, do_barrier, .timeout = BRIEF)), RW_DEADLINE_EXCEEDED,
               "waiting for a regroup in group \"rollout\"");
  ASSERT_FAILS(finish(IN_GROUP(3, do_barrier)), RW_WORKER_LOST, "rollout0");
  task *waiting[] = {IN_GROUP(2, do_barrier), IN_GROUP(LATE, do_barrier)};
  ASSERT_OK(finish(IN_GROUP(3, do_regroup)));
  ASSERT_OK(finish(IN_GROUP(3, do_barrier)));
  ASSERT_OK(finish(waiting[0]));
  ASSERT_OK(finish(waiting[1]));
  assert_gathers("234", "rollout0|rollout1|rollout2");
  assert_gathers("01", "trainer0|trainer1");

  /* The shutdown waits for the newcomer, which can still call the others. */
  task *leaving[SIZE];
  for (int member = 0; member < SIZE; member++) {
    leaving[member] = BEGIN(member, do_shutdown);
  }
  await_waiting(leaving[0]);
  ASSERT_OK(call_name(LATE, "trainer0", 0));
  ASSERT_OK(RUN(LATE, do_shutdown));
  for (int member = 0; member < SIZE; member++) {
    ASSERT_OK(finish(leaving[member]));
  }
  ASSERT_TEXT(listing(1, "rollout"), "rollout0:COMPLETED rollout1:COMPLETED rollout2:COMPLETED");
}

Test(group, a_newcomer_waits_for_a_callee_that_has_yet_to_hear_of_it) {
  start_job();
  rw_worker_table *table = rw_agent_runtime(agents[1])->workers;
  rw_worker_self before = rw_worker_table_self(table);
  add_newcomer("rollout", LATE);
  WAIT_UNTIL(rw_worker_table_self(table).joined > before.joined, "the update") {}

  /* The callee's table goes back to a time when another process had that name. */
  rw_worker_self after = rw_worker_table_self(table);
  rw_worker_row row;
  ASSERT_OK(rw_worker_table_find(table, "rollout2", 0, &row, &error));
  rw_worker_row former = row;
  former.incarnation++;
  ASSERT_OK(rw_worker_table_put(table, &former, &error));
  rw_worker_table_set_self(table, &before);
  rw_future *patient = NULL;
  ASSERT_OK(rw_client_start(rw_agent_client(agents[LATE]), rw_to_name("trainer1"), "name", NULL, 0,
                            NULL, NULL, &patient, &error));
  WAIT_UNTIL(call_name(LATE, "trainer1", BRIEF) != RW_DEADLINE_EXCEEDED ||
                 strstr(error.message, "has yet to hear") != NULL,
             "a refusal") {}
  ASSERT_FAILS(call_name(LATE, "trainer1", BRIEF), RW_DEADLINE_EXCEEDED, "has yet to hear");

  ASSERT_OK(rw_worker_table_put(table, &row, &error));
  rw_worker_table_set_self(table, &after);
  ASSERT_OK(rw_future_result(patient, NULL, &error));
  rw_future_release(patient);
}

static void add_outcome(const rw_worker_info *worker, rw_buffer *reply, const rw_error *failure,
                        void *context) {
  const char **all = context;
  *all = text("%s%s=%s;", *all, worker->name,
              failure == NULL ? text_of(reply) : rw_status_name(failure->code));
}

static rw_status call_group(const char *group, const char *request, double timeout,
                            const char **outcomes) {
  *outcomes = "";
  return rw_agent_call_group(agents[0], group, "name", buffer_of(request), timeout, add_outcome,
                             (void *)outcomes, &error);
}

Test(group, one_call_goes_to_every_live_worker_and_a_guest_disturbs_nothing) {
  const char *outcomes = NULL;
  start_job();
  add_newcomer("rollout", LATE);
  add_newcomer("notebook", LATE + 1);
  member_destroy(2);
  await_listing(0, "rollout", "rollout0:LOST rollout1:RUNNING rollout2:RUNNING");
  ASSERT_OK(call_group("rollout", "rollout1", 0, &outcomes));
  ASSERT_TEXT(outcomes, "rollout1=ABORTED;rollout2=rollout2;");
  ASSERT_OK(call_group("trainer", "", 0, &outcomes));
  ASSERT_TEXT(outcomes, "trainer0=trainer0;trainer1=trainer1;");
  ASSERT_OK(call_group("notebook", "", 0, &outcomes));
  ASSERT_TEXT(outcomes, "notebook0=notebook0;");
  ASSERT_FAILS(call_group("nobody", "", 0, &outcomes), RW_NOT_FOUND,
               "no worker is in the group \"nobody\"");
  ASSERT_FAILS(call_group(NULL, "", 0, &outcomes), RW_INVALID_ARGUMENT, "cannot be named");
  ASSERT_FAILS(call_group("trainer", "", -1, &outcomes), RW_INVALID_ARGUMENT, "timeout");

  const rw_worker_table *table = rw_agent_workers(agents[0]);
  rw_worker_info first;
  cr_assert_eq(rw_worker_table_group(table, "rollout", NULL, 0), 3);
  cr_assert_eq(rw_worker_table_group(table, "rollout", &first, 1), 3);
  ASSERT_TEXT(first.name, "rollout0");
  cr_assert_eq(
      rw_worker_table_group(table, NULL, &first, 1) + rw_worker_table_group(table, "", &first, 1),
      0);

  member_destroy(LATE + 1);
  await_listing(0, "notebook", "");
  assert_gathers("01", "trainer0|trainer1");
  ALL(do_shutdown);
}

static rw_status do_publish_shard(task *self) {
  return rw_agent_publish_shard(self->agent, "weights", self->value, self->timeout,
                                &self->generation, &self->error);
}

static void assert_fetches(int member, uint64_t expected_version, const char *expected) {
  uint64_t version = 0;
  rw_buffer *value = NULL;
  ASSERT_OK(rw_agent_fetch(agents[member], "weights", 0, 0, &version, &value, &error));
  cr_assert_eq(version, expected_version);
  ASSERT_TEXT(text_of(value), expected);
  rw_buffer_unref(value);
}

Test(group, shards_make_one_version_or_none) {
  start_job();
  member_destroy(2);
  for (uint64_t version = 1; version <= 2; version++) {
    task *last = IN_GROUP(1, do_publish_shard, .value = buffer_of(version == 1 ? "b" : "d"));
    await_waiting(last);
    ASSERT_OK(finish(IN_GROUP(0, do_publish_shard, .value = buffer_of(version == 1 ? "a" : "c"))));
    ASSERT_OK(finish(last));
    cr_assert_eq(last->generation, version);
    assert_fetches(3, version, version == 1 ? "a|b" : "c|d");
  }
  task *good = IN_GROUP(1, do_publish_shard, .value = buffer_of("f"));
  ASSERT_FAILS(finish(IN_GROUP(0, do_publish_shard, .value = buffer_of("e"), .timeout = -1)),
               RW_INVALID_ARGUMENT, "timeout");
  ASSERT_FAILS(finish(good), RW_INVALID_ARGUMENT, "publishing \"weights\" in group \"trainer\"");
  ASSERT_FAILS(finish(IN_GROUP(3, do_publish_shard, .value = buffer_of("g"))), RW_WORKER_LOST,
               "rollout0");
  add_newcomer("rollout", LATE);
  assert_fetches(LATE, 2, "c|d");
  assert_fetches(0, 2, "c|d");
}

Test(group, a_worker_outside_any_has_no_handle_and_one_alone_has_its_own) {
  member_create(0, team_options());
  cr_assert_null(rw_agent_group(agents[0]));
  create_in("solo", 1, team_options());
  ASSERT_OK(RUN(1, do_start));
  assert_gathers("1", "solo0");
  ASSERT_OK(finish(IN_GROUP(1, do_shutdown)));
}
