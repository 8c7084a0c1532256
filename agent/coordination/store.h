/* Any operation of the store, with what the public functions leave out, for a language binding. */
#pragma once

#include <rankwire/store.h>

#include "proto/coordinator.upb.h"

/* The first group of fields is as in rankwire.v1.StoreRequest. */
typedef struct rw_store_operation {
  rankwire_v1_StoreRequest_Operation code;
  const char *const *keys;
  size_t key_count;
  const rw_bytes *values;
  size_t value_count;
  int64_t amount;
  double timeout;
  uint64_t generation; /* of the agent's group; or 0 */

  /* Where the answer goes. `*result` is NULL if it has no value, unless that is a list of none. */
  bool *flag;
  int64_t *number;
  rw_buffer **result;
} rw_store_operation;

RW_MUST_USE rw_status rw_store_run(rw_store *store, rw_store_operation operation, rw_error *error);

/* The operation that errors and Python call `name`, such as "queue_push"; or false. */
bool rw_store_find_operation(const char *name, rankwire_v1_StoreRequest_Operation *code);
