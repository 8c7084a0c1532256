/* The one payload that takes seconds. */
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "tests/client/pair.h"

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
#ifdef __SANITIZE_THREAD__
  cr_skip_test("ThreadSanitizer's shadow of the payload would take over 20 GiB");
#endif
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
  cr_assert_eq(transport_count_segments(getpid()), transport_is_shared() ? 2 : 0);
  ASSERT_OK(rw_agent_shutdown(agent, 0, &error));
  rw_agent_destroy(agent);
}
