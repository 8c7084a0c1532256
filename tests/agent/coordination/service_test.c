/* Services that every worker adds and removes together. */
#include "tests/agent/coordination/team.h"

static rw_service *services[MAX_MEMBERS];
static rw_call *_Atomic kept;
static atomic_int handled;

/* A request's tag. */
typedef struct outcome {
  rw_error error;
  char reply[32];
  atomic_int told;
} outcome;

TestSuite(service, .fini = team_destroy);

static rw_service **service_of(const rw_agent *agent) {
  int member = 0;
  while (agents[member] != agent) {
    member++;
  }
  return &services[member];
}

static void record_reply(rw_buffer *reply, const rw_error *failure, void *tag) {
  outcome *out = tag;
  if (failure != NULL) {
    out->error = *failure;
  }
  rw_bytes bytes = rw_buffer_segment(reply, 0);
  memcpy(out->reply, bytes.data, RW_MIN(bytes.size, sizeof out->reply - 1));
  out->told++;
}

/* An empty request is answered by the member's number, and "keep" is left in `kept`. Any other goes
 * on to the next of three members, one byte shorter, after the reply. */
static void handle(rw_call *call, void *context) {
  rw_service **own = context;
  int member = (int)(own - services);
  rw_bytes request = rw_buffer_segment(rw_call_request(call), 0);
  handled++;
  if (same_bytes(request, bytes_of("keep"))) {
    kept = call;
    return;
  }
  rw_buffer *rest = request.size > 0 ? rw_buffer_copy(request.data, request.size - 1) : NULL;
  rw_buffer *reply = rw_buffer_copy(&"012345"[member], 1);
  rw_call_reply(call, reply);
  if (rest != NULL && rw_service_send(*own, (member + 1) % 3, rest, 0, NULL, NULL, NULL) != RW_OK) {
    handled = -1000;
  }
  rw_buffer_unref(reply);
  rw_buffer_unref(rest);
}

static rw_status do_add(task *self) {
  rw_service **own = service_of(self->agent);
  return rw_service_add(self->agent, self->name, handle, (void *)own, self->timeout, own,
                        &self->error);
}

static rw_status do_remove(task *self) {
  return rw_service_remove(*service_of(self->agent), self->timeout, &self->error);
}

static void start(int size) {
  team_start(size, team_options());
  ALL(do_add, "shard");
}

static void send_to_keep(int from, rw_rank to, outcome *out) {
  ASSERT_OK(rw_service_send(services[from], to, buffer_of("keep"), 0, record_reply, out, &error));
  WAIT_UNTIL(kept != NULL, "the handler") {}
}

Test(service, each_reply_comes_back_with_its_own_tag) {
  start(3);
  static outcome outcomes[3][3];
  for (int i = 0; i < 9; i++) {
    ASSERT_OK(rw_service_send(services[i / 3], i % 3, NULL, 0, record_reply,
                              &outcomes[i / 3][i % 3], &error));
  }
  ASSERT_FAILS(rw_service_send(services[0], 3, NULL, 0, record_reply, NULL, &error), RW_NOT_FOUND,
               "3");
  ALL(do_remove);
  for (int i = 0; i < 9; i++) {
    cr_assert_eq(outcomes[i / 3][i % 3].told, 1);
    ASSERT_TEXT(outcomes[i / 3][i % 3].reply, text("%d", i % 3));
  }
  ALL(do_shutdown);
}

Test(service, an_add_waits_for_everyone_and_can_be_tried_again) {
  team_start(3, team_options());
  ASSERT_FAILS(RUN(1, do_add, "shard", BRIEF), RW_DEADLINE_EXCEEDED, "shard");
  ASSERT_RANKS("0 2");
  ALL(do_add, "shard");
  ALL(do_remove);
  ALL(do_add, "shard");
  ALL(do_remove);
}

Test(service, a_name_that_is_taken_or_too_long_is_refused) {
  start(1);
  rw_service *other = NULL;
  ASSERT_FAILS(rw_service_add(agents[0], "shard", handle, NULL, 0, &other, &error),
               RW_ALREADY_EXISTS, "shard");
  ASSERT_FAILS(rw_service_add(agents[0], text("%201s", ""), handle, NULL, 0, &other, &error),
               RW_INVALID_ARGUMENT, "200");
  ASSERT_OK(rw_service_add(agents[0], text("%200s", ""), handle, NULL, 0, &other, &error));
  ASSERT_OK(rw_service_remove(other, 0, &error));
  ALL(do_remove);
}

Test(service, removal_waits_for_a_late_reply) {
  start(2);
  static outcome out;
  send_to_keep(0, 1, &out);
  task *removals[] = {BEGIN(0, do_remove), BEGIN(1, do_remove)};
  await_waiting(removals[0]);
  await_waiting(removals[1]);
  rw_call_reply(kept, buffer_of("late"));
  ASSERT_OK(finish(removals[0]));
  ASSERT_OK(finish(removals[1]));
  cr_assert_eq(out.told, 1);
  ASSERT_TEXT(out.reply, "late");
}

Test(service, removal_waits_for_requests_that_handlers_relay) {
  start(3);
  task *removals[] = {BEGIN(1, do_remove), BEGIN(2, do_remove)};
  await_waiting(removals[0]);
  await_waiting(removals[1]);
  ASSERT_OK(rw_service_send(services[0], 1, noise(300, 1), 0, NULL, NULL, &error));
  ASSERT_OK(RUN(0, do_remove));
  cr_assert_eq(handled, 301);
  ASSERT_OK(finish(removals[0]));
  ASSERT_OK(finish(removals[1]));
}

Test(service, a_removal_that_times_out_cancels_its_requests) {
  start(2);
  static outcome out;
  send_to_keep(0, 1, &out);
  ASSERT_FAILS(RUN(0, do_remove, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "shard");
  cr_assert(out.told == 1 && out.error.code == RW_CANCELLED, "%s", out.error.message);
  cr_assert(rw_call_wait_cancelled(kept, 30));
  rw_call_reply(kept, NULL);
  static outcome too_late;
  ASSERT_OK(rw_service_send(services[1], 0, NULL, 0, record_reply, &too_late, &error));
  WAIT_UNTIL(too_late.told, "the refusal") {}
  cr_assert(too_late.error.code != RW_OK && handled == 1);
  ASSERT_FAILS(RUN(1, do_remove, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "shard");
}

Test(service, a_loss_fails_the_request_and_the_removal) {
  start(2);
  static outcome out;
  send_to_keep(0, 1, &out);
  /* A service must be freed before its agent is. */
  ASSERT_FAILS(RUN(1, do_remove, .timeout = BRIEF), RW_DEADLINE_EXCEEDED, "shard");
  member_destroy(1);
  WAIT_UNTIL(out.told, "the failure") {}
  cr_assert_not_null(strstr(out.error.message, "worker1"), "%s", out.error.message);
  WAIT_UNTIL(state_of(0, 1) == RW_LOST, "the loss") {}
  static outcome after;
  if (rw_service_send(services[0], 1, NULL, 0, record_reply, &after, &after.error) == RW_OK) {
    WAIT_UNTIL(after.told, "the second failure") {}
  }
  cr_assert_eq(after.error.code, RW_WORKER_LOST, "%s", after.error.message);
  ASSERT_FAILS(RUN(0, do_remove), RW_WORKER_LOST, "worker1");
  ASSERT_RANKS("1");
  rw_call_reply(kept, NULL);
}

Test(service, belongs_to_its_generation) {
  start(2);
  ALL(do_regroup);
  ASSERT_FAILS(rw_service_send(services[0], 1, NULL, 0, NULL, NULL, &error), RW_ABORTED,
               "regrouped");
  ASSERT_OK(RUN(0, do_remove));
  ASSERT_OK(RUN(1, do_remove));
  ALL(do_add, "shard");
  ASSERT_OK(rw_service_send(services[0], 1, NULL, 0, NULL, NULL, &error));
  ALL(do_remove);
  cr_assert_eq(handled, 1);
}
