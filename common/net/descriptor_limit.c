/* Reads, raises and checks the process's limit on file descriptors. */
#include "common/net/descriptor_limit.h"

#include <limits.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static int all_but(int fraction) {
  struct rlimit limit = {0};
  getrlimit(RLIMIT_NOFILE, &limit);
  int most = (int)RW_MIN(limit.rlim_cur, (rlim_t)INT_MAX);
  return most - (most / fraction);
}

int rw_descriptors_for_connections(void) { return all_but(16); }

int rw_descriptors_for_accepting(void) { return all_but(32); }

void rw_descriptors_raise(void) {
  struct rlimit limit = {0};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  (void)setrlimit(RLIMIT_NOFILE, &limit);
}

rw_status rw_descriptors_check(int32_t workers, int connections, rw_error *error) {
  if (workers <= connections) {
    return RW_OK;
  }
  return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                 "a job of %d workers needs as many connections, and its coordinator can take %d: "
                 "raise %s",
                 workers, connections,
                 connections < rw_descriptors_for_connections()
                     ? "`connections` in its configuration"
                     : "its hard limit on descriptors (`ulimit -Hn`)");
}

rw_status rw_descriptors_check_spare(rw_error *error) {
  int spare[16];
  size_t count = 0;
  while (count < RW_COUNT(spare) && (spare[count] = eventfd(0, EFD_CLOEXEC)) >= 0) {
    count++;
  }
  for (size_t i = 0; i < count; i++) {
    close(spare[i]);
  }
  if (count < RW_COUNT(spare)) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "this process can open only %zu more files: close some, or raise `ulimit -n`",
                   count);
  }
  return RW_OK;
}
