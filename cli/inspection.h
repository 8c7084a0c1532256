/* Calls from the command to the Inspector service of a job's workers. */
#pragma once

#include "cli/job_view.h"
#include "common/grpc/blocking_call.h"
#include "proto/inspect.upb.h"

typedef struct rw_inspection {
  rw_runtime *runtime;
  /* For this job: the runtime's are for "default" if the user has named none. */
  rw_credentials *credentials;
} rw_inspection;

/* `runtime` is borrowed. Close it even if this fails. */
RW_MUST_USE rw_status rw_inspection_open(rw_inspection *inspection, rw_runtime *runtime,
                                         const char *job, rw_error *error);
RW_MUST_USE rw_status rw_inspection_open_view(rw_inspection *inspection, const rw_job_view *view,
                                              rw_error *error);
void rw_inspection_close(rw_inspection *inspection);

/* A request for that worker, which may be added to. rw_inspection_encode takes over `arena`. */
rankwire_v1_InspectRequest *rw_inspection_request(const rw_inspection *inspection,
                                                  const rw_job_row *worker, upb_Arena *arena);
rw_buffer *rw_inspection_encode(const rankwire_v1_InspectRequest *request, upb_Arena *arena);

/* Blocks for `timeout` at most, and is safe from any thread. The error does not name the worker,
 * so that like failures have like text. */
RW_MUST_USE rw_status rw_inspection_call(const rw_inspection *inspection, const rw_job_row *worker,
                                         const char *method, rw_blocking_call *call,
                                         rw_time timeout, rw_error *error);

enum { RW_INSPECTIONS_AT_ONCE = 32 };
#define RW_INSPECTION_TIMEOUT (3 * RW_SECOND)

/* Runs `visit` for each index below `count`, that many at once. */
void rw_inspection_for_each(size_t count, void (*visit)(void *context, size_t index),
                            void *context);
