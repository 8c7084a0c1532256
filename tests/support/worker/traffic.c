/* Calls that go on in the background, each checked, while a test disturbs the job. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/worker/worker.h"

static pthread_t thread;
static rw_rank peer;
static atomic_bool stopping;
static rw_error failure;

static rw_status echo_once(uint64_t number, rw_error *error) {
  rw_buffer *request = rw_buffer_copy(&number, sizeof number);
  rw_buffer *reply = NULL;
  rw_status status = rw_client_call(rw_agent_client(worker_agent), rw_to_rank(peer), "echo",
                                    request, RW_DEFAULT_TIMEOUT, &reply, error);
  rw_bytes bytes = rw_buffer_segment(reply, 0);
  if (status == RW_OK &&
      (bytes.size != sizeof number || memcmp(bytes.data, &number, sizeof number) != 0)) {
    status = worker_fail(error, "a call got another's reply");
  }
  rw_buffer_unref(reply);
  rw_buffer_unref(request);
  return status;
}

static void *keep_calling(void *unused) {
  for (uint64_t number = 1; !stopping && echo_once(number, &failure) == RW_OK; number++) {
    usleep(200);
  }
  return unused;
}

rw_status worker_traffic(rw_error *error) {
  peer = (rw_rank)worker_number();
  rw_status status = echo_once(0, error);
  if (status == RW_OK && pthread_create(&thread, NULL, keep_calling, NULL) != 0) {
    return worker_fail(error, "no thread");
  }
  return status;
}

/* Gives the failure of any call since `traffic`, or else the outcome of one more. */
rw_status worker_quiet(rw_error *error) {
  stopping = true;
  pthread_join(thread, NULL);
  *error = failure;
  return failure.code != RW_OK ? failure.code : echo_once(0, error);
}
