/* Workers and errors as the coordinator's messages carry them. */
#pragma once

#include <rankwire/buffer.h>

#include "common/base/memory.h"
#include "common/membership/worker_table.h"
#include "proto/coordinator.upb.h"

/* A larger message goes on the bulk stream. */
#define RW_MAX_MAIN_MESSAGE (64 * RW_KIB)
/* The bytes of the values in one response, and of the keys in one request. */
#define RW_MAX_RESPONSE RW_GIB
#define RW_MAX_KEY_BYTES (16 * RW_MIB)

/* A compare-and-set carries two values. */
static inline size_t rw_max_request_size(uint64_t max_value) {
  return (2 * max_value) + RW_MAX_KEY_BYTES + RW_MAX_MAIN_MESSAGE;
}

/* The snapshot that holds one rank's shard of a version that a group has published. */
#define RW_SHARD_PREFIX "rankwire.shard."
typedef struct rw_shard_name {
  char text[sizeof RW_SHARD_PREFIX + 32];
} rw_shard_name;
rw_shard_name rw_name_shard(const char *snapshot, rw_rank rank);

RW_MUST_USE rw_status rw_value_check_size(uint64_t size, uint64_t max_value, rw_error *error);

/* `message` points into the arena, not into the row or the error. */
void rw_worker_to_wire(const rw_worker_row *row, rankwire_v1_Worker *message, upb_Arena *arena);
void rw_error_to_wire(const rw_error *error, rankwire_v1_Failure *message, upb_Arena *arena);

/* For a worker that has a name and an address. Checks all but the rank. */
RW_MUST_USE rw_status rw_worker_from_wire(const rankwire_v1_Worker *message, rw_worker_row *row,
                                          rw_error *error);
rw_status rw_error_from_wire(const rankwire_v1_Failure *message, rw_error *error);

/* The id of the Request in a FromWorker, of which `start` is the beginning as we encode it; or 0.
 */
uint64_t rw_request_id_from_start(upb_StringView start);

/* The values as the segments of a buffer that the caller owns. `values` may be NULL. */
RW_MUST_USE rw_status rw_values_from_wire(const rankwire_v1_Response *response, rw_buffer **values,
                                          rw_error *error);
