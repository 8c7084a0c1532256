/* Memory that may be read only for a while, as a language binding's arrays may. Each test unmaps it
 * at the first moment that is allowed, so a later read crashes. */
#include <string.h>
#include <sys/mman.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "tests/client/pair.h"

TestSuite(lifetime, .fini = stop_pair);

enum { SIZE = 4 << 20, FILL = 0x5a };

static rw_buffer *map_buffer(rw_lifetime lifetime) {
  void *data = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  rw_buffer *buffer = rw_buffer_wrap(&(rw_bytes){memset(data, FILL, SIZE), SIZE}, 1, NULL, NULL);
  rw_buffer_set_lifetime(buffer, lifetime);
  return buffer;
}

/* The addresses stay taken, so that no later mapping hides a read. */
static void revoke_buffer(rw_buffer *buffer) {
  void *data = (void *)rw_buffer_segment(buffer, 0).data;
  cr_assert_eq(mmap(data, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), data);
  rw_buffer_unref(buffer);
}

static void assert_filled(rw_future *future) {
  rw_buffer *reply = NULL;
  ASSERT_OK(rw_future_result(future, &reply, &error));
  const uint8_t *data = rw_buffer_segment(reply, 0).data;
  cr_assert(rw_buffer_size(reply) == SIZE && data[0] == FILL &&
            memcmp(data, data + 1, SIZE - 1) == 0);
  rw_buffer_unref(reply);
  rw_future_release(future);
}

static void reply_and_revoke(rw_call *call, void *context) {
  (void)context;
  rw_buffer *reply = map_buffer(RW_UNTIL_RETURN);
  rw_call_reply(call, reply);
  revoke_buffer(reply);
}

Test(lifetime, a_request_and_a_reply_are_copied_if_they_last_only_until_the_return) {
  start_pair(test_options());
  ASSERT_OK(rw_server_register(server, "reply", reply_and_revoke, NULL, &error));
  /* The first finds no connection, and so no shared memory either. */
  for (int i = 0; i < 2; i++) {
    rw_buffer *request = map_buffer(RW_UNTIL_RETURN);
    rw_future *future = start_call("echo", request, 0);
    revoke_buffer(request);
    assert_filled(future);
    assert_filled(start_call("reply", NULL, 0));
  }
}

Test(lifetime, a_request_is_not_read_once_its_call_is_cancelled) {
  start_pair(test_options());
  for (int i = 0; i < 40; i++) {
    rw_buffer *request = map_buffer(RW_UNTIL_COMPLETED);
    rw_future *future = start_call("echo", request, 0);
    for (int trips = 0; trips < i % 4; trips++) {
      round_trip();
    }
    rw_future_cancel(future);
    revoke_buffer(request);
    rw_future_release(future);
  }
  rw_buffer *request = map_buffer(RW_UNTIL_COMPLETED);
  assert_filled(start_call("echo", request, 0));
  revoke_buffer(request);
}
