/* Sizes, segments and limits. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "tests/calls/pair.h"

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

static void check_pattern(rw_call *call, void *context) {
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  const uint64_t *words = bytes.data;
  bool whole = bytes.size == *(size_t *)context;
  for (size_t i = 0; whole && i < bytes.size / sizeof *words; i += 511) {
    whole = words[i] == (i % ((size_t)511 * 1024) == 0 ? i + 1 : 0);
  }
  if (whole) {
    rw_call_reply(call, NULL);
  } else {
    rw_call_fail(call, RW_DATA_LOSS, "the payload changed on its way");
  }
}

/* One segment, so that sizes and offsets pass both 2 GiB and 4 GiB. The sender's is sparse. */
Test(payload, past_4_gib_arrives_whole_between_workers) {
  size_t size = (4 * RW_GIB) + RW_MIB;
  uint64_t *words = calloc(size, 1);
  cr_assert_not_null(words);
  for (size_t i = 0; i < size / sizeof *words; i += (size_t)511 * 1024) {
    words[i] = i + 1;
  }
  rw_options options = test_options();
  rw_agent *agent = NULL;
  ASSERT_OK(rw_agent_create(&options, &agent, &error));
  ASSERT_OK(rw_server_register(rw_agent_server(agent), "check", check_pattern, &size, &error));
  ASSERT_OK(rw_agent_start(agent, &error));
  rw_buffer *request = rw_buffer_wrap(&(rw_bytes){words, size}, 1, free, words);
  ASSERT_OK(rw_client_call(rw_agent_client(agent), rw_to_rank(0), "check", request, RW_NO_TIMEOUT,
                           NULL, &error));
  rw_buffer_unref(request);
  ASSERT_OK(rw_agent_shutdown(agent, 0, &error));
  rw_agent_destroy(agent);
}
