/* The scripted worker, with commands that take up a chosen amount of its coordinator. Values are
 * runs of zeros, given and answered by their size. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/worker/worker.h"

static rw_store *store(void) { return rw_agent_store(worker_agent); }

static rw_bytes zeros(void) {
  static char plenty[40 << 20];
  size_t size = (size_t)worker_number();
  if (size > sizeof plenty) {
    abort();
  }
  return (rw_bytes){plenty, size};
}

static rw_status answer_size(rw_status status, rw_buffer **value) {
  worker_answer("%zu", rw_buffer_size(*value));
  rw_buffer_unref(*value);
  return status;
}

static rw_status append(rw_error *error) {
  const char *key = worker_word();
  return rw_store_append(store(), key, zeros(), error);
}

static rw_status swap(rw_error *error) {
  const char *key = worker_word();
  rw_bytes expected = zeros();
  bool swapped = false;
  rw_buffer *value = NULL;
  return answer_size(rw_store_compare_set(store(), key, expected, zeros(), &swapped, &value, error),
                     &value);
}

static rw_status get_all(rw_error *error) {
  const char *keys[16];
  size_t count = 0;
  while (count < 16 && (keys[count] = worker_word())[0] != '\0') {
    count++;
  }
  rw_buffer *values = NULL;
  return answer_size(rw_store_multi_get(store(), keys, count, RW_NO_TIMEOUT, &values, error),
                     &values);
}

static rw_status share(rw_error *error) {
  rw_bytes bytes = zeros();
  rw_buffer *mine = rw_buffer_copy(bytes.data, bytes.size);
  rw_buffer *all = NULL;
  rw_status status = rw_agent_all_gather(worker_agent, NULL, mine, RW_NO_TIMEOUT, &all, error);
  rw_buffer_unref(mine);
  return answer_size(status, &all);
}

static rw_status put_many(rw_error *error) {
  size_t count = (size_t)worker_number();
  char (*names)[24] = calloc(count, sizeof *names);
  const char **keys = (const char **)calloc(count, sizeof *keys);
  rw_bytes *values = calloc(count, sizeof *values);
  for (size_t i = 0; i < count; i++) {
    (void)snprintf(names[i], sizeof names[i], "%zu", i);
    keys[i] = names[i];
    values[i] = (rw_bytes){"x", 1};
  }
  rw_status status = rw_store_multi_set(store(), keys, values, count, error);
  free(values);
  free((void *)keys);
  free(names);
  return status;
}

const worker_command worker_more_commands[] = {
    {"append", append},     /* KEY SIZE */
    {"swap", swap},         /* KEY EXPECTED DESIRED */
    {"get-all", get_all},   /* KEY...: waits, and gives their size in all */
    {"share", share},       /* SIZE: gathers, and gives the size in all */
    {"put-many", put_many}, /* COUNT: in one request */
    {0},
};
