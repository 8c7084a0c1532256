/* What each rank of a generated job says of itself, so that any member can check the table. */
#pragma once

#include "common/membership/worker_table.h"
#include "proto/coordinator.upb.h"

typedef struct expected_table expected_table;

/* Release it with free(). */
expected_table *expected_table_create(int32_t world_size);

rw_worker_row expected_table_row(const expected_table *ranks, rw_rank rank, uint16_t port);

/* Ends the process unless the table has exactly the first `size` ranks, all running. */
void expected_table_check(const expected_table *ranks, const rankwire_v1_Table *table,
                          int32_t size);
