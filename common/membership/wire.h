/* Workers and errors as the coordinator's messages carry them. */
#ifndef RW_COMMON_MEMBERSHIP_WIRE_H
#define RW_COMMON_MEMBERSHIP_WIRE_H

#include "common/membership/worker_table.h"
#include "proto/coordinator.upb.h"

/* `message` points into the arena, not into the row or the error. */
void rw_worker_to_wire(const rw_worker_row *row, rankwire_v1_Worker *message, upb_Arena *arena);
void rw_error_to_wire(const rw_error *error, rankwire_v1_Failure *message, upb_Arena *arena);

/* For a worker that has a name and an address. Checks all but the rank. */
RW_MUST_USE rw_status rw_worker_from_wire(const rankwire_v1_Worker *message, rw_worker_row *row,
                                          rw_error *error);
rw_status rw_error_from_wire(const rankwire_v1_Failure *message, rw_error *error);

#endif
