/* Sizes, segments and limits. */
#include <string.h>

#include "common/base/memory.h"
#include "tests/client/pair.h"

TestSuite(payload, .fini = stop_pair);

/* An odd size, so that no chunk lines up with it. */
enum { PATTERN_SIZE = (8 << 20) + 13 };
static uint8_t pattern[PATTERN_SIZE];

static void start_with_pattern(rw_options options) {
  for (size_t i = 0; i < PATTERN_SIZE; i++) {
    pattern[i] = (uint8_t)((i * 2654435761U) >> 11U);
  }
  start_pair(options);
}

static rw_buffer *of_size(size_t size) {
  return rw_buffer_wrap(&(rw_bytes){pattern, size}, 1, NULL, NULL);
}

static void assert_echoed(rw_buffer *request) {
  rw_buffer *reply = NULL;
  ASSERT_OK(rw_client_call(client, to, "echo", request, 0, &reply, &error));
  bool same = rw_buffer_count(reply) == rw_buffer_count(request);
  for (size_t i = 0; same && i < rw_buffer_count(request); i++) {
    rw_bytes sent = rw_buffer_segment(request, i);
    rw_bytes got = rw_buffer_segment(reply, i);
    same = got.size == sent.size && memcmp(got.data, sent.data, sent.size) == 0;
  }
  cr_assert(same, "%zu bytes came back changed", rw_buffer_size(request));
  rw_buffer_unref(reply);
  rw_buffer_unref(request);
}

Test(payload, of_any_size_arrives_whole) {
  start_with_pattern(test_options());
  assert_echoed(NULL);
  const size_t sizes[] = {0, 1, 65536, 65537, 262144, 262145, (4 << 20) + 1, PATTERN_SIZE};
  for (size_t i = 0; i < RW_COUNT(sizes); i++) {
    assert_echoed(of_size(sizes[i]));
  }
}

Test(payload, keeps_up_to_65536_segments) {
  start_with_pattern(test_options());
  static rw_bytes segments[RW_MAX_SEGMENTS + 1];
  for (size_t i = 0; i < RW_COUNT(segments); i++) {
    segments[i] = (rw_bytes){pattern + i, i % 7};
  }
  assert_echoed(rw_buffer_wrap(segments, RW_MAX_SEGMENTS, NULL, NULL));
  rw_buffer *too_many = rw_buffer_wrap(segments, RW_COUNT(segments), NULL, NULL);
  ASSERT_FAILS(rw_client_call(client, to, "echo", too_many, 0, NULL, &error), RW_RESOURCE_EXHAUSTED,
               "65537 segments");
  rw_buffer_unref(too_many);
}

Test(payload, several_connections_share_a_mixed_load) {
  rw_options options = test_options();
  options.connections = 3;
  options.queue_bytes = RW_MIB;
  start_with_pattern(options);
  rw_future *futures[200];
  for (size_t i = 0; i < RW_COUNT(futures); i++) {
    rw_buffer *request = of_size(i % 5 == 0 ? RW_MIB + i : i);
    futures[i] = start_call("echo", request, 0);
    rw_buffer_unref(request);
  }
  for (size_t i = 0; i < RW_COUNT(futures); i++) {
    rw_buffer *reply = NULL;
    ASSERT_OK(rw_future_result(futures[i], &reply, &error));
    cr_assert_eq(rw_buffer_size(reply), i % 5 == 0 ? RW_MIB + i : i);
    rw_buffer_unref(reply);
    rw_future_release(futures[i]);
  }
}

static void post(void *semaphore) { sem_post(semaphore); }

Test(payload, that_is_cancelled_on_its_way_is_released_and_its_credit_returns) {
  rw_options options = test_options();
  options.queue_bytes = RW_MIB;
  start_with_pattern(options);
  round_trip();
  for (int i = 0; i < 20; i++) {
    rw_buffer *request = rw_buffer_wrap(&(rw_bytes){pattern, PATTERN_SIZE}, 1, post, &released);
    rw_future *future = start_call("echo", request, 0);
    rw_buffer_unref(request);
    for (int trips = 0; trips < i % 4; trips++) {
      round_trip();
    }
    rw_future_cancel(future);
    rw_future_release(future);
    await(&released);
  }
  assert_echoed(of_size(PATTERN_SIZE));
}

Test(payload, past_a_limit_is_refused_by_whichever_end_has_the_limit) {
  rw_options options = test_options();
  options.max_client_payload = 3 * RW_MIB;
  options.max_payload = 6 * RW_MIB;
  start_server(options);
  options.max_payload = 4 * RW_MIB;
  start_client(options, rw_server_address(server));
  const struct {
    size_t request;
    size_t reply;
    const char *cause;
  } cases[] = {
      {(4 * RW_MIB) + 1, 0, "past the limit of 4194304"},
      {(3 * RW_MIB) + 1, 0,
       "past the server's limit of 3145728: send less, or raise its max_client"},
      {0, (6 * RW_MIB) + 1, "past the server's limit of 6291456"},
      {0, (4 * RW_MIB) + 1, "past the caller's limit of 4194304"},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    if (caller_role() == RW_ROLE_WORKER && cases[i].request == (3 * RW_MIB) + 1) {
      assert_echoed(of_size(cases[i].request)); /* that limit is not for workers */
      continue;
    }
    rw_buffer *payload = of_size(cases[i].request + cases[i].reply);
    if (cases[i].reply == 0) {
      ASSERT_FAILS(rw_client_call(client, to, "echo", payload, 0, NULL, &error),
                   RW_RESOURCE_EXHAUSTED, cases[i].cause);
      cr_assert_eq(runs, (int)i);
    } else {
      rw_future *future = start_call("keep", NULL, 0);
      await(&entered);
      rw_call_reply(kept, payload);
      ASSERT_FAILS(finish_call(future), RW_RESOURCE_EXHAUSTED, cases[i].cause);
    }
    rw_buffer_unref(payload);
    assert_echoed(of_size(3 * RW_MIB));
  }
}

Test(payload, that_a_workers_server_refuses_does_no_harm_to_the_next) {
  rw_options options = test_options();
  options.max_payload = 100 * RW_KIB;
  start_server(options);
  start_client_as(RW_ROLE_WORKER, test_options(), rw_server_address(server));
  rw_buffer *request = of_size(options.max_payload + 1);
  for (int i = 0; i < 300; i++) {
    ASSERT_FAILS(finish_call(start_call("echo", request, 0)), RW_RESOURCE_EXHAUSTED,
                 "past the server's limit of 102400");
  }
  rw_buffer_unref(request);
  assert_echoed(of_size(options.max_payload));
  cr_assert_eq(runs, 1);
}
