/* The functions of NCCL, which is loaded on first use. */
#pragma once

#include <nccl.h>
#include <net/if.h>

#include "gpu/dynamic_loader.h"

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

/* Fails for an NCCL that can make ids, but is too old for communicators. */
RW_MUST_USE rw_status rw_nccl_check_version(const rw_nccl *nccl, rw_error *error);

/* NCCL takes its interface only from NCCL_SOCKET_IFNAME, and reads that once. Returns whether that
 * variable should now be set to `value`: an interface was named, and the user has not told NCCL of
 * one, in the environment or in NCCL's configuration files. */
bool rw_nccl_needs_interface(const char *ifname, char value[IF_NAMESIZE + 1]);
/* Sets the variable if so. Call it before NCCL's first use. */
void rw_nccl_use_interface(const char *ifname);

/* The error for a `result` that is neither ncclSuccess nor ncclInProgress. */
rw_status rw_nccl_fail(const rw_nccl *nccl, ncclResult_t result, rw_error *error);
