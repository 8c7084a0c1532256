/* Asking a coordinator about its jobs, from outside any of them. */
#pragma once

#include "common/runtime/runtime.h"
#include "proto/coordinator.upb.h"

/* The job that it concerns is the one in the runtime's settings, or else any. */
typedef struct rw_status_query {
  rw_runtime *runtime;
  const rw_endpoints *coordinators; /* asked one by one, until one leads */
  const char *tenant;               /* NULL for any */
  const char *launch;               /* the same */
} rw_status_query;

/* These block, for the connect timeout of each coordinator; RW_UNAVAILABLE at once if nothing
 * listens. Their results live in `arena`. */

/* RW_NOT_FOUND if no job matches, and RW_INVALID_ARGUMENT if several do. */
RW_MUST_USE rw_status rw_status_fetch(const rw_status_query *query, upb_Arena *arena,
                                      const rankwire_v1_JobStatus **status, rw_error *error);
/* The same with a launcher's report, or NULL. */
RW_MUST_USE rw_status rw_status_report_node(const rw_status_query *query,
                                            rankwire_v1_NodeReport *node, upb_Arena *arena,
                                            const rankwire_v1_JobStatus **status, rw_error *error);
RW_MUST_USE rw_status rw_status_list(const rw_status_query *query, upb_Arena *arena,
                                     const rankwire_v1_JobList **list, rw_error *error);
RW_MUST_USE rw_status rw_status_remove(const rw_status_query *query, rw_error *error);
/* `worker` is a name, or else a rank. `*evicted` is that worker as it was just before. */
RW_MUST_USE rw_status rw_status_evict(const rw_status_query *query, const char *worker,
                                      upb_Arena *arena, const rankwire_v1_Worker **evicted,
                                      rw_error *error);

/* Whether one of these failed because its coordinator does not lead. */
bool rw_status_is_standby(const rw_error *failure);
