/* The commands for the store and for snapshots. A value of SIZE bytes has contents that depend on
 * its size alone. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/worker/worker.h"

/* Free its data. */
static rw_bytes make_value(size_t size) {
  uint8_t *data = malloc(size + 1);
  for (size_t i = 0; i < size; i++) {
    data[i] = (uint8_t)(((i + size) * 0x9e3779b1U) >> 16U);
  }
  return (rw_bytes){data, size};
}

static rw_status give(rw_status (*to)(rw_store *, const char *, rw_bytes, rw_error *),
                      rw_error *error) {
  const char *key = worker_word();
  rw_bytes value = make_value((size_t)worker_number());
  rw_status status = to(rw_agent_store(worker_agent), key, value, error);
  free((void *)value.data);
  return status;
}

/* Takes over `value`, from a call that ended with `status`. */
static rw_status answer_size(rw_status status, rw_buffer *value, rw_error *error) {
  rw_bytes got = rw_buffer_segment(value, 0);
  rw_bytes expected = make_value(got.size);
  if (status == RW_OK && memcmp(got.data, expected.data, got.size) != 0) {
    status = worker_fail(error, "the value is damaged");
  }
  worker_answer("%zu", got.size);
  free((void *)expected.data);
  rw_buffer_unref(value);
  return status;
}

static rw_status take(rw_status (*from)(rw_store *, const char *, double, rw_buffer **, rw_error *),
                      rw_error *error) {
  const char *key = worker_word();
  rw_buffer *value = NULL;
  rw_status status = from(rw_agent_store(worker_agent), key, worker_seconds(), &value, error);
  return answer_size(status, value, error);
}

rw_status worker_publish(rw_error *error) {
  const char *name = worker_word();
  rw_bytes bytes = make_value((size_t)worker_number());
  rw_buffer *value = rw_buffer_wrap(&bytes, 1, free, (void *)bytes.data);
  uint64_t version = 0;
  rw_status status = rw_agent_publish(worker_agent, name, value, &version, error);
  worker_answer("%" PRIu64, version);
  rw_buffer_unref(value);
  return status;
}

rw_status worker_fetch(rw_error *error) {
  const char *name = worker_word();
  uint64_t newer_than = (uint64_t)worker_number();
  uint64_t version = 0;
  rw_buffer *value = NULL;
  rw_status status =
      rw_agent_fetch(worker_agent, name, newer_than, worker_seconds(), &version, &value, error);
  worker_answer("%" PRIu64 " ", version);
  return answer_size(status, value, error);
}

rw_status worker_unpublish(rw_error *error) {
  return rw_agent_unpublish(worker_agent, worker_word(), error);
}

rw_status worker_put(rw_error *error) { return give(rw_store_set, error); }
rw_status worker_push(rw_error *error) { return give(rw_store_queue_push, error); }
rw_status worker_get(rw_error *error) { return take(rw_store_get, error); }
rw_status worker_pop(rw_error *error) { return take(rw_store_queue_pop, error); }

rw_status worker_delete(rw_error *error) {
  return rw_store_delete(rw_agent_store(worker_agent), worker_word(), NULL, error);
}

rw_status worker_add(rw_error *error) {
  const char *key = worker_word();
  int64_t sum = 0;
  rw_status status = rw_store_add(rw_agent_store(worker_agent), key, worker_number(), &sum, error);
  worker_answer("%" PRId64, sum);
  return status;
}

rw_status worker_count_until(rw_error *error) {
  rw_store *store = rw_agent_store(worker_agent);
  const char *key = worker_word();
  const char *end = worker_word();
  int64_t adds = 0;
  int64_t last = 0;
  for (bool over = false; !over; adds++) {
    int64_t sum = 0;
    if (rw_store_add(store, key, 1, &sum, error) != RW_OK ||
        (adds % 16 == 0 && rw_store_check(store, &end, 1, &over, error) != RW_OK)) {
      return error->code;
    }
    if (sum <= last) {
      return worker_fail(error, "the sum went from %" PRId64 " to %" PRId64, last, sum);
    }
    last = sum;
  }
  worker_answer("%" PRId64, adds);
  return RW_OK;
}

rw_status worker_keys(rw_error *error) {
  int64_t count = 0;
  rw_status status = rw_store_key_count(rw_agent_store(worker_agent), &count, error);
  worker_answer("%" PRId64, count);
  return status;
}
