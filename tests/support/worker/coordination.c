/* The commands that go through the coordinator. */
#include <inttypes.h>
#include <string.h>

#include "tests/support/worker/worker.h"

rw_status worker_barrier(rw_error *error) {
  return rw_agent_barrier(worker_agent, NULL, worker_seconds(), error);
}

rw_status worker_gather(rw_error *error) {
  rw_worker_info me;
  if (rw_worker_table_current(rw_agent_workers(worker_agent), &me, error) != RW_OK) {
    return error->code;
  }
  rw_buffer *name = rw_buffer_copy(me.name, strlen(me.name));
  rw_buffer *names = NULL;
  rw_status status = rw_agent_all_gather(worker_agent, NULL, name, worker_seconds(), &names, error);
  for (size_t i = 0; i < rw_buffer_count(names); i++) {
    rw_bytes bytes = rw_buffer_segment(names, i);
    worker_answer("%s%.*s", i == 0 ? "" : " ", (int)bytes.size, (const char *)bytes.data);
  }
  rw_buffer_unref(names);
  rw_buffer_unref(name);
  return status;
}

rw_status worker_regroup(rw_error *error) {
  uint64_t generation = 0;
  double timeout = worker_seconds();
  int32_t min_workers = (int32_t)worker_number();
  rw_status status = rw_agent_regroup(worker_agent, min_workers, timeout, &generation, error);
  worker_answer("%" PRIu64, generation);
  return status;
}

rw_status worker_barriers(rw_error *error) {
  for (long left = worker_number(); left > 0; left--) {
    int64_t sum = 0;
    if (rw_store_add(rw_agent_store(worker_agent), "arrivals", 1, NULL, error) != RW_OK ||
        rw_agent_barrier(worker_agent, NULL, RW_DEFAULT_TIMEOUT, error) != RW_OK ||
        rw_store_add(rw_agent_store(worker_agent), "arrivals", 0, &sum, error) != RW_OK ||
        rw_agent_barrier(worker_agent, NULL, RW_DEFAULT_TIMEOUT, error) != RW_OK) {
      return error->code;
    }
    if (sum % (int64_t)rw_worker_table_size(rw_agent_workers(worker_agent)) != 0) {
      return worker_fail(error, "a barrier ended early, at %" PRId64 " arrivals", sum);
    }
  }
  return RW_OK;
}
