/* Handlers that hold no slot, because they wait inside Rankwire or have kept their call. */
#include <sched.h>
#include <string.h>

#include "common/base/memory.h"
#include "tests/client/pair.h"

TestSuite(back_pressure, .fini = stop_pair);

enum { THREADS = 2, MOST_WAITING = THREADS + 256, CALLS = 1000 };

static rw_future *futures[CALLS];
static rw_call *_Atomic held[CALLS];
static atomic_int holding;

static void start_with(const char *name, rw_handler_fn handler, uint64_t queue_bytes) {
  rw_options options = test_options();
  options.threads = THREADS;
  options.queue_bytes = queue_bytes;
  start_pair(options);
  ASSERT_OK(rw_server_register(server, name, handler, NULL, &error));
}

static void start_calls(const char *function, size_t size, int count) {
  static const char zeros[RW_MIB];
  rw_buffer *request = rw_buffer_wrap(&(rw_bytes){zeros, size}, 1, NULL, NULL);
  for (int i = 0; i < count; i++) {
    futures[i] = start_call(function, request, 0);
  }
  rw_buffer_unref(request);
}

static void await_times(sem_t *semaphore, int count) {
  for (int i = 0; i < count; i++) {
    await(semaphore);
  }
}

static void wait_until_cancelled(rw_call *call, void *context) {
  (void)context;
  runs++;
  sem_post(&entered);
  rw_call_wait_cancelled(call, RW_NO_TIMEOUT);
  rw_call_reply(call, NULL);
}

Test(back_pressure, calls_queue_behind_handlers_that_wait_and_never_run_once_cancelled) {
  start_with("wait", wait_until_cancelled, 0);
  start_calls("wait", 0, CALLS);
  await_times(&entered, MOST_WAITING);
  round_trip();
  cr_assert(rw_future_cancel(futures[0]));
  await(&entered);
  for (int i = CALLS - 1; i >= 0; i--) {
    rw_future_cancel(futures[i]);
    rw_future_release(futures[i]);
  }
  stop_pair();
  cr_assert_eq(runs, MOST_WAITING + 1);
}

Test(back_pressure, a_queue_gets_the_share_of_another_that_has_become_idle) {
  start_with("wait", wait_until_cancelled, 0);
  start_calls("wait", RW_MIB, 1);
  rw_future *large = futures[0];
  await(&entered);
  start_calls("wait", 0, MOST_WAITING);
  await_times(&entered, MOST_WAITING / 2);
  round_trip();
  cr_assert_eq(runs, 1 + (MOST_WAITING / 2));
  rw_future_cancel(large);
  rw_future_release(large);
  await_times(&entered, MOST_WAITING / 2);
  for (int i = 0; i < MOST_WAITING; i++) {
    rw_future_cancel(futures[i]);
    rw_future_release(futures[i]);
  }
}

static void hold_call(rw_call *call, void *context) {
  (void)context;
  held[holding++] = call;
  sem_post(&entered);
}

Test(back_pressure, kept_calls_hold_four_windows_and_the_rest_follow_as_they_end) {
  enum { COUNT = 20, WINDOW = 4, MOST_KEPT = 4 * WINDOW };
  start_with("gather", hold_call, WINDOW * RW_MIB);
  start_calls("gather", RW_MIB, COUNT);
  await_times(&entered, MOST_KEPT);
  /* A small call has a queue of its own. */
  ASSERT_OK(finish_call(start_call("echo", NULL, 0)));
  for (int i = 0; i < COUNT; i++) {
    cr_assert_eq(holding, RW_MIN(MOST_KEPT + i, COUNT));
    rw_call *call = NULL;
    while ((call = held[i]) == NULL) {
      sched_yield();
    }
    rw_call_reply(call, NULL);
    await_times(&entered, MOST_KEPT + i < COUNT);
  }
  for (int i = 0; i < COUNT; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
}

/* The request's first byte says how much deeper to go. */
static void descend(rw_call *call, void *context) {
  (void)context;
  rw_bytes request = rw_buffer_segment(rw_call_request(call), 0);
  uint8_t *levels = (uint8_t *)request.data;
  runs++;
  rw_error failure;
  if ((*levels)-- > 0 &&
      rw_client_call(client, to, "descend", rw_call_request(call), 0, NULL, &failure) != RW_OK) {
    rw_call_fail(call, failure.code, failure.message);
  } else {
    rw_call_reply(call, NULL);
  }
}

static void assert_flood_descends(size_t size, uint8_t levels, int count) {
  static uint8_t bytes[RW_MIB];
  bytes[0] = levels;
  rw_buffer *request = rw_buffer_copy(bytes, size);
  for (int i = 0; i < count; i++) {
    futures[i] = start_call("descend", request, 0);
  }
  for (int i = 0; i < count; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
  cr_assert_eq(atomic_exchange(&runs, 0), count * (levels + 1));
  rw_buffer_unref(request);
}

Test(back_pressure, nested_calls_pass_the_calls_that_are_held_back) {
  start_with("descend", descend, 256 * RW_KIB);
  assert_flood_descends(4096, 2, CALLS);
  assert_flood_descends(100 * RW_KIB, 12, 40);
}

static void reply_with_outcome(rw_buffer *reply, const rw_error *failure, void *call) {
  if (failure != NULL) {
    rw_call_fail(call, failure->code, failure->message);
  } else {
    rw_call_reply(call, reply);
  }
}

static void forward(rw_call *call, rw_reply_fn done) {
  rw_error failure;
  if (rw_client_start(client, to, "echo", rw_call_request(call), 0, done, call, NULL, &failure)) {
    rw_call_fail(call, failure.code, failure.message);
  }
}

static void forward_again(rw_buffer *reply, const rw_error *failure, void *call) {
  (void)reply;
  (void)failure;
  forward(call, reply_with_outcome);
}

static void forward_twice(rw_call *call, void *context) {
  (void)context;
  forward(call, forward_again);
}

Test(back_pressure, a_call_from_a_callback_is_as_deep_as_the_call_that_it_follows) {
  start_with("forward", forward_twice, 16 * RW_KIB);
  start_calls("forward", 1000, 200);
  for (int i = 0; i < 200; i++) {
    ASSERT_OK(finish_call(futures[i]));
  }
  cr_assert_eq(runs, 2 * 200);
}
