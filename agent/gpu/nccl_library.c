#include "agent/gpu/nccl_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rw_nccl loaded;

static rw_status load(rw_nccl *nccl, rw_error *error) {
  void *library = rw_library_open("libnccl.so.2", "ncclGetUniqueId");
  if (library == NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "there is no NCCL library (%s): install NCCL, and put the folder of "
                   "libnccl.so.2 in LD_LIBRARY_PATH",
                   dlerror());
  }
  const char *missing = NULL;
#define BIND(name) missing = rw_library_bind(library, #name, (void *)&nccl->name) ? missing : #name;
  RW_NCCL_FUNCTIONS(BIND)
#undef BIND
  if (missing != NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s has no %s: use NCCL 2.14 or later",
                   rw_library_path(library), missing);
  }
  rw_library_bind(library, "ncclCommRevoke", (void *)&nccl->ncclCommRevoke);
  nccl->ncclGetVersion(&nccl->version);
  nccl->path = rw_library_path(library);
  return RW_OK;
}

rw_status rw_nccl_load(const rw_nccl **nccl, rw_error *error) {
  pthread_mutex_lock(&lock);
  rw_status status = loaded.path != NULL ? RW_OK : load(&loaded, error);
  pthread_mutex_unlock(&lock);
  *nccl = &loaded;
  return status;
}

rw_status rw_nccl_fail(const rw_nccl *nccl, ncclResult_t result, rw_error *error) {
  const char *last = nccl->ncclGetLastError(NULL);
  rw_status code = RW_INTERNAL;
  if (result == ncclRemoteError || result == ncclSystemError) {
    code = RW_UNAVAILABLE;
  } else if (result == ncclInvalidUsage || result == ncclInvalidArgument) {
    code = RW_FAILED_PRECONDITION;
  }
  if (last == NULL || last[0] == '\0') {
    return rw_fail(error, code, "NCCL: %s", nccl->ncclGetErrorString(result));
  }
  return rw_fail(error, code, "NCCL: %s; its last message was \"%.*s\"",
                 nccl->ncclGetErrorString(result), (int)strcspn(last, "\n"), last);
}
