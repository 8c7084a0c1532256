/* The life of one call. */
#include <string.h>

#include "tests/client/pair.h"

static void start_default(void) { start_pair(test_options()); }

TestSuite(call, .init = start_default, .fini = stop_pair);

static rw_buffer *text(const char *value) { return rw_buffer_copy(value, strlen(value)); }

static bool holds(const rw_buffer *buffer, const char *value) {
  rw_bytes bytes = rw_buffer_segment(buffer, 0);
  return bytes.size == strlen(value) && memcmp(bytes.data, value, bytes.size) == 0;
}

Test(call, reaches_a_worker_by_name_and_by_rank) {
  rw_target targets[] = {rw_to_name("server"), rw_to_rank(0)};
  rw_buffer *request = text("hello");
  for (size_t i = 0; i < 2; i++) {
    rw_buffer *reply = NULL;
    ASSERT_OK(rw_client_call(client, targets[i], "echo", request, 0, &reply, &error));
    cr_assert(holds(reply, "hello"));
    rw_buffer_unref(reply);
  }
  rw_buffer_unref(request);
}

Test(call, bad_arguments_are_named_and_do_no_harm) {
  ASSERT_FAILS(rw_client_call(client, rw_to_name("nobody"), "echo", NULL, 0, NULL, &error),
               RW_NOT_FOUND, "\"nobody\"");
  ASSERT_FAILS(rw_client_call(client, rw_to_rank(7), "echo", NULL, 0, NULL, &error), RW_NOT_FOUND,
               "rank 7");
  ASSERT_FAILS(rw_client_call(client, to, "ecoh", NULL, 0, NULL, &error), RW_NOT_FOUND,
               "no function named \"ecoh\"");
  ASSERT_FAILS(rw_client_call(client, to, "", NULL, 0, NULL, &error), RW_INVALID_ARGUMENT, "name");
  ASSERT_FAILS(rw_client_call(client, to, "echo", NULL, -1, NULL, &error), RW_INVALID_ARGUMENT,
               "timeout");
  ASSERT_FAILS(rw_server_register(server, "echo", echo, NULL, &error), RW_ALREADY_EXISTS, "echo");
  ASSERT_FAILS(rw_server_start(server, &error), RW_FAILED_PRECONDITION, "once");
  ASSERT_OK(rw_client_call(client, to, "echo", NULL, 0, NULL, &error));
}

Test(call, with_no_name_goes_to_the_default_handler) {
  ASSERT_FAILS(finish_call(start_call(NULL, NULL, 0)), RW_NOT_FOUND, "no default handler");
  ASSERT_OK(rw_server_register(server, NULL, echo, NULL, &error));
  ASSERT_OK(finish_call(start_call(NULL, NULL, 0)));
}

Test(call, is_answered_later_from_another_thread_and_shows_its_caller_and_deadline) {
  rw_future *future = start_call("keep", NULL, 1000);
  await(&entered);
  cr_assert_not(rw_future_wait(future, 0));
  cr_assert_str_eq(rw_call_function(kept), "keep");
  cr_assert_eq(rw_call_identity(kept)->role, caller_role());
  cr_assert_str_eq(rw_call_identity(kept)->job, "default");
  cr_assert_null(rw_call_worker(kept));
  cr_assert(rw_call_time_left(kept) > 900 && rw_call_time_left(kept) <= 1000.001);
  cr_assert_not(rw_call_cancelled(kept));
  rw_buffer *reply = text("late");
  rw_call_reply(kept, reply);
  rw_buffer_unref(reply);
  ASSERT_OK(rw_future_result(future, &reply, &error));
  cr_assert(holds(reply, "late"));
  cr_assert_not(rw_future_cancel(future));
  rw_buffer_unref(reply);
  rw_future_release(future);
}

Test(call, fails_with_the_handlers_code_and_message) {
  rw_future *future = start_call("keep", NULL, RW_NO_TIMEOUT);
  await(&entered);
  cr_assert_eq(rw_call_time_left(kept), RW_NO_TIMEOUT);
  rw_call_fail(kept, RW_OUT_OF_RANGE, "row 9\nof 3");
  ASSERT_FAILS(finish_call(future), RW_OUT_OF_RANGE,
               "calling \"keep\" on worker \"server\" (rank 0): row 9\\x0aof 3");
}

Test(call, a_loss_that_a_handler_passes_on_is_not_taken_for_its_own) {
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  rw_call_fail(kept, RW_WORKER_LOST, "rank 5 is lost");
  ASSERT_FAILS(finish_call(future), RW_UNAVAILABLE, "rank 5 is lost");
}

Test(call, that_is_cancelled_tells_its_handler) {
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  cr_assert(rw_future_cancel(future));
  cr_assert(rw_call_wait_cancelled(kept, 60));
  rw_call_reply(kept, NULL);
  round_trip();
  ASSERT_FAILS(finish_call(future), RW_CANCELLED, "cancelled");
}

Test(call, that_times_out_says_so_and_runs_at_most_once) {
  round_trip();
  ASSERT_FAILS(finish_call(start_call("keep", NULL, 0.5)), RW_DEADLINE_EXCEEDED, "after 0.5 s");
  await(&entered);
  cr_assert(rw_call_wait_cancelled(kept, 60));
  rw_call_reply(kept, NULL);
  round_trip();
  cr_assert_eq(runs, 1);
}

enum { RACERS = 4000 };
static atomic_int completions[RACERS];
static sem_t completed;

static void count_completion(rw_buffer *reply, const rw_error *failure, void *counter) {
  *(atomic_int *)counter += (reply == NULL) != (failure == NULL) ? 1 : 100;
  sem_post(&completed);
}

Test(call, completes_exactly_once_when_reply_timeout_and_cancellation_race) {
  sem_init(&completed, 0, 0);
  round_trip();
  for (int i = 0; i < RACERS; i++) {
    rw_future *future = NULL;
    ASSERT_OK(rw_client_start(client, to, "echo", NULL, 1e-5 * (1 + (i % 100)), count_completion,
                              &completions[i], &future, &error));
    if (i % 3 == 0) {
      rw_future_cancel(future);
    }
    rw_future_release(future);
  }
  for (int i = 0; i < RACERS; i++) {
    await(&completed);
  }
  stop_pair();
  for (int i = 0; i < RACERS; i++) {
    cr_assert_eq(completions[i], 1, "call %d", i);
  }
  cr_assert_leq(runs, RACERS);
}

Test(call, outlives_its_client_and_its_server) {
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  stop_pair();
  cr_assert(rw_call_cancelled(kept));
  rw_call_reply(kept, NULL);
  ASSERT_FAILS(finish_call(future), RW_CANCELLED, "stopped");
}
