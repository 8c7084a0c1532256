/* The NCCL library. */
#ifndef RW_AGENT_GPU_NCCL_LIBRARY_H
#define RW_AGENT_GPU_NCCL_LIBRARY_H

#include <nccl.h>

#include "agent/gpu/library.h"

#define RW_NCCL_FUNCTIONS(EACH) \
  EACH(ncclGetVersion)          \
  EACH(ncclGetErrorString)      \
  EACH(ncclGetLastError)        \
  EACH(ncclGetUniqueId)         \
  EACH(ncclCommInitRankConfig)  \
  EACH(ncclCommGetAsyncError)   \
  EACH(ncclCommFinalize)        \
  EACH(ncclCommDestroy)         \
  EACH(ncclCommAbort)

typedef struct rw_nccl {
  RW_NCCL_FUNCTIONS(RW_FUNCTION_POINTER)
  RW_FUNCTION_POINTER(ncclCommRevoke) /* NULL before NCCL 2.28 */
  int version;                        /* 22902 for 2.29.2 */
  const char *path;
} rw_nccl;

/* Loads it, once. After a failure, a later call tries again. */
RW_MUST_USE rw_status rw_nccl_load(const rw_nccl **nccl, rw_error *error);

/* The error for a `result` that is neither ncclSuccess nor ncclInProgress. */
rw_status rw_nccl_fail(const rw_nccl *nccl, ncclResult_t result, rw_error *error);

#endif
