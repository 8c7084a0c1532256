/* Loads NCCL, tells it which interface to use, and turns its results into errors. */
#include "gpu/nccl_library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/mutex.h"

static rw_mutex lock = RW_MUTEX(RW_LOCK_NCCL_LIBRARY);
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
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s has no %s: use NCCL 2.27 or later",
                   rw_library_path(library), missing);
  }
  rw_library_bind(library, "ncclCommRevoke", (void *)&nccl->ncclCommRevoke);
  nccl->ncclGetVersion(&nccl->version);
  nccl->path = rw_library_path(library);
  return RW_OK;
}

rw_status rw_nccl_load(const rw_nccl **nccl, rw_error *error) {
  rw_lock(&lock);
  rw_status status = loaded.path != NULL ? RW_OK : load(&loaded, error);
  rw_unlock(&lock);
  *nccl = &loaded;
  return status;
}

/* Until 2.27 an unfinished call's state lies in the thread-local storage of the thread that made
 * it. An abort from another thread writes there, though that one may have moved on, or ended. */
rw_status rw_nccl_check_version(const rw_nccl *nccl, rw_error *error) {
  if (nccl->version >= NCCL_VERSION(2, 27, 0)) {
    return RW_OK;
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "NCCL %d.%d.%d in %s cannot safely abort a communicator: use NCCL 2.27 or later",
                 nccl->version / 10000, nccl->version / 100 % 100, nccl->version % 100, nccl->path);
}

static bool file_names_interface(const char *path) {
  static const char setting[] = "NCCL_SOCKET_IFNAME=";
  FILE *file = fopen(path, "re");
  if (file == NULL) {
    return false;
  }
  char line[1024];
  bool found = false;
  while (!found && fgets(line, sizeof line, file) != NULL) {
    found = strncmp(line, setting, strlen(setting)) == 0;
  }
  (void)fclose(file);
  return found;
}

bool rw_nccl_needs_interface(const char *ifname, char value[IF_NAMESIZE + 1]) {
  if (ifname[0] == '\0' || getenv("NCCL_SOCKET_IFNAME") != NULL) {
    return false;
  }
  /* Without the sign, "eth1" would match eth10 too. */
  (void)snprintf(value, IF_NAMESIZE + 1, "=%s", ifname);
  const char *named = getenv("NCCL_CONF_FILE");
  const char *home = getenv("HOME");
  char usual[PATH_MAX];
  (void)snprintf(usual, sizeof usual, "%s/.nccl.conf", home == NULL ? "" : home);
  return !file_names_interface(named != NULL && named[0] != '\0' ? named : usual) &&
         !file_names_interface("/etc/nccl.conf");
}

void rw_nccl_use_interface(const char *ifname) {
  char value[IF_NAMESIZE + 1];
  if (rw_nccl_needs_interface(ifname, value)) {
    setenv("NCCL_SOCKET_IFNAME", value, 0);
  }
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
