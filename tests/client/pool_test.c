/* Handlers, slots and queues. */
#include <pthread.h>
#include <string.h>

#include "tests/client/pair.h"

TestSuite(pool, .fini = stop_pair);

static rw_options with_threads(int threads) {
  rw_options options = test_options();
  options.threads = threads;
  return options;
}

Test(pool, runs_as_many_handlers_at_once_as_it_has_slots_and_keeps_polling) {
  start_pair(with_threads(3));
  rw_future *futures[5];
  for (int i = 0; i < 5; i++) {
    futures[i] = start_call("hold", NULL, 0);
  }
  for (int i = 0; i < 3; i++) {
    await(&entered);
  }
  round_trip();
  cr_assert_eq(runs, 3);
  for (int i = 0; i < 5; i++) {
    sem_post(&released);
  }
  for (int i = 0; i < 5; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
}

Test(pool, a_blocked_handler_does_not_hold_up_the_next_call) {
  start_pair(test_options());
  rw_future *blocked = start_call("hold", NULL, 0);
  ASSERT_OK(finish_call(start_call("echo", NULL, 0)));
  sem_post(&released);
  ASSERT_OK(finish_call(blocked));
}

Test(pool, a_call_that_is_cancelled_in_the_queue_never_runs) {
  start_pair(with_threads(1));
  rw_future *blocked = start_call("hold", NULL, 0);
  await(&entered);
  rw_future *queued = start_call("echo", NULL, 0);
  round_trip();
  cr_assert(rw_future_cancel(queued));
  round_trip();
  sem_post(&released);
  ASSERT_OK(finish_call(blocked));
  ASSERT_OK(finish_call(start_call("echo", NULL, 0)));
  cr_assert_eq(runs, 2);
  rw_future_release(queued);
}

static void descend(rw_call *call, void *context) {
  (void)context;
  int depth = 0;
  memcpy(&depth, rw_buffer_segment(rw_call_request(call), 0).data, sizeof depth);
  runs++;
  rw_buffer *request = rw_buffer_copy(&(int){depth - 1}, sizeof depth);
  rw_error failure;
  if (depth > 0 && rw_client_call(client, to, "descend", request, 0, NULL, &failure) != RW_OK) {
    rw_call_fail(call, failure.code, failure.message);
  } else {
    rw_call_reply(call, NULL);
  }
  rw_buffer_unref(request);
}

Test(pool, nested_calls_go_deeper_than_it_has_slots_through_a_full_queue) {
  rw_options options = with_threads(1);
  options.queue_bytes = 4096;
  start_pair(options);
  ASSERT_OK(rw_server_register(server, "descend", descend, NULL, &error));
  rw_buffer *request = rw_buffer_copy(&(int){20}, sizeof(int));
  rw_future *futures[20];
  for (int i = 0; i < 20; i++) {
    futures[i] = start_call("descend", request, 0);
  }
  for (int i = 0; i < 20; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
  cr_assert_eq(runs, 20 * 21);
  rw_buffer_unref(request);
}

static void call_again(rw_buffer *reply, const rw_error *failure, void *outcome) {
  (void)failure;
  *(rw_status *)outcome = rw_client_call(client, to, "echo", reply, 0, NULL, NULL);
  sem_post(&entered);
}

Test(pool, a_callback_may_make_a_blocking_call) {
  start_pair(with_threads(1));
  rw_status outcome = RW_UNKNOWN;
  ASSERT_OK(rw_client_start(client, to, "echo", NULL, 0, call_again, &outcome, NULL, &error));
  await(&entered);
  cr_assert_eq(outcome, RW_OK);
}

Test(pool, a_full_queue_holds_the_sender_back_and_loses_nothing) {
  enum { SIZE = 10000, MOST = 100 };
  rw_options options = with_threads(1);
  options.queue_bytes = (uint64_t)5 * SIZE;
  start_pair(options);
  rw_future *blocked = start_call("hold", NULL, 0);
  await(&entered);
  static const char zeros[SIZE];
  rw_buffer *request = rw_buffer_copy(zeros, SIZE);
  /* The server's queue takes five of them, and then ours takes five. */
  rw_future *futures[MOST];
  int count = 0;
  for (; count < 10; count++) {
    futures[count] = start_call("echo", request, 0);
  }
  ASSERT_FAILS(rw_client_start(client, to, "echo", request, 0.1, NULL, NULL, NULL, &error),
               RW_DEADLINE_EXCEEDED, "queue is full");
  sem_post(&released);
  for (; count < MOST; count++) {
    futures[count] = start_call("echo", request, 0);
  }
  ASSERT_OK(finish_call(blocked));
  for (int i = 0; i < MOST; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
  cr_assert_eq(runs, MOST + 1);
  rw_buffer_unref(request);
}

static void count_down(void *held) { --*(atomic_int *)held; }

static void reply_large(rw_call *call, void *context) {
  static const char zeros[1 << 20];
  atomic_int *held = context;
  runs++;
  int now = ++held[0];
  held[1] = now > held[1] ? now : held[1];
  rw_buffer *reply = rw_buffer_wrap(&(rw_bytes){zeros, sizeof zeros}, 1, count_down, held);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

Test(pool, handlers_wait_while_too_many_replies_are_unsent) {
  rw_options options = with_threads(1);
  options.queue_bytes = 1 << 20;
  start_pair(options);
  atomic_int held[2] = {0}; /* replies in the server's memory: now, and at most */
  ASSERT_OK(rw_server_register(server, "large", reply_large, held, &error));
  rw_future *futures[200];
  for (int i = 0; i < 200; i++) {
    futures[i] = start_call("large", NULL, 0);
  }
  for (int i = 0; i < 200; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
  stop_pair();
  cr_assert_eq(runs, 200);
  cr_assert_leq(held[1], 10);
}

static void *stop_server(void *unused) {
  rw_server_stop(server);
  return unused;
}

Test(pool, stopping_lets_a_call_finish_and_refuses_new_ones) {
  rw_options options = test_options();
  options.close_wait = 600;
  start_pair(options);
  rw_future *future = start_call("hold", NULL, 0);
  await(&entered);
  pthread_t thread;
  pthread_create(&thread, NULL, stop_server, NULL);
  rw_status status = RW_OK;
  for (int tries = 0; status == RW_OK && tries < 1000000; tries++) {
    status = finish_call(start_call("echo", NULL, 0));
  }
  ASSERT_FAILS(status, RW_UNAVAILABLE, "stopping");
  sem_post(&released);
  ASSERT_OK(finish_call(future));
  pthread_join(thread, NULL);
}

Test(pool, stopping_cancels_what_outlasts_the_close_wait) {
  rw_options options = test_options();
  options.close_wait = 0.05;
  start_pair(options);
  rw_future *future = start_call("keep", NULL, 0);
  await(&entered);
  rw_server_stop(server);
  cr_assert(rw_call_cancelled(kept));
  ASSERT_FAILS(finish_call(future), RW_UNAVAILABLE, "stopped before the call had finished");
  rw_call_reply(kept, NULL);
}

static void *reply_to_kept(void *unused) {
  rw_call_reply(kept, NULL);
  return unused;
}

Test(pool, a_server_can_be_destroyed_while_another_thread_replies) {
  rw_options options = test_options();
  options.close_wait = 1e-6;
  for (int round = 0; round < 50; round++) {
    start_pair(options);
    rw_future *future = start_call("keep", NULL, 0);
    await(&entered);
    pthread_t thread;
    pthread_create(&thread, NULL, reply_to_kept, NULL);
    rw_server_destroy(server);
    server = NULL;
    rw_status status = finish_call(future);
    cr_assert(status == RW_OK || status == RW_UNAVAILABLE, "%s", error.message);
    stop_pair();
    pthread_join(thread, NULL);
  }
}
