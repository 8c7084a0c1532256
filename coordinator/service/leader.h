/* A shared coordinator that keeps its jobs in etcd, as the leader or as a standby. The code in
 * failover/ holds the election and does the storing, and calls these from one thread. */
#pragma once

#include "common/base/protobuf.h"
#include "coordinator/service/coordinator.h"

/* As rw_coordinator_create_shared. It starts as a standby. */
rw_coordinator *rw_coordinator_create_durable(rw_runtime *runtime, const rw_tenancy *tenancy);

/* Drops every job, and what was not committed. Callers are refused, and told `why`. */
void rw_coordinator_stand_by(rw_coordinator *coordinator, const char *why);

/* A standby that is elected takes the stored batches, in order, and then leads. After a failure it
 * must stand by. `group` is the same for all that share these jobs, and never 0. */
void rw_coordinator_elected(rw_coordinator *coordinator, uint64_t group);
RW_MUST_USE rw_status rw_coordinator_load(rw_coordinator *coordinator, upb_StringView batch,
                                          rw_error *error);
RW_MUST_USE rw_status rw_coordinator_lead(rw_coordinator *coordinator, rw_error *error);

/* Returns early once the leader has something to send, which waits for a commit. */
void rw_coordinator_await_work(rw_coordinator *coordinator, rw_time deadline);

/* The number of workers in all of its jobs. */
int32_t rw_coordinator_workers(rw_coordinator *coordinator);

/* An encoded rankwire.storage.Batch of the changes since the last, or with `whole` of everything.
 * It may be empty, and then counts as committed unless it is `awaited`. The caller owns it. */
RW_MUST_USE rw_status rw_coordinator_save(rw_coordinator *coordinator, bool whole,
                                          rw_buffer **batch, bool *awaited, rw_error *error);

/* That batch is stored, and this coordinator still led after it was saved. Sends the output
 * that waited for it. */
void rw_coordinator_committed(rw_coordinator *coordinator);
