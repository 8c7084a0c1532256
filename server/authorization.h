/* Who may call which gRPC method. What is not listed here is not served. */
#pragma once

#include <rankwire/identity.h>
#include <upb/base/string_view.h>

typedef enum rw_method {
  RW_METHOD_SEND,
  RW_METHOD_INVOKE,
  RW_METHOD_EXCHANGE,
  RW_METHOD_ATTEND,
  RW_METHOD_GET_STATUS,
  RW_METHOD_LIST_JOBS,
  RW_METHOD_REMOVE_JOB,
  RW_METHOD_EVICT,
  RW_METHOD_GET_STACK,
  RW_METHOD_TRACE,
  RW_METHOD_FOLLOW,
  RW_METHOD_RENEW,
  RW_METHOD_HEALTH_CHECK,
  RW_METHOD_HEALTH_WATCH,
  RW_METHOD_REFLECT,
  RW_METHOD_REFLECT_ALPHA,
  RW_METHODS,
} rw_method;

/* RW_METHODS for a path that is none of ours. */
rw_method rw_method_find(upb_StringView path);
const char *rw_method_path(rw_method method);

/* Whether the caller's role may call `method`. */
RW_MUST_USE rw_status rw_access_check_role(rw_method method, const rw_identity *caller,
                                           rw_error *error);

/* Whether the caller's identity holds in this job. The error tells no other tenant its name. */
RW_MUST_USE rw_status rw_access_check_scope(const rw_identity *caller, const char *tenant,
                                            const char *job, rw_error *error);

/* Whether the job that a request names, if it names one, is ours. */
RW_MUST_USE rw_status rw_access_check_job(upb_StringView job, const rw_identity *self,
                                          rw_error *error);
