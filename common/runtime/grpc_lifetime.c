/* Initializes and shuts down gRPC, and handles a fork while it is live. */
#include "common/runtime/grpc_lifetime.h"

#include <dirent.h>
#include <fcntl.h>
#include <grpc/grpc.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/block_cache.h"
#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"
#include "common/net/descriptor_limit.h"
#include "common/net/fork_sockets.h"
#include "common/runtime/grpc_flags.h"
#include "common/tls/pem.h"

static rw_mutex lifetime_lock = RW_MUTEX(RW_LOCK_GRPC_LIFETIME);
static int users;
static size_t foreign_threads;
static atomic_int threads_inside;
static bool forked; /* written only while the child has a single thread */

static bool is_grpc_thread(const char *id) {
  char path[NAME_MAX + sizeof "/proc/self/task//comm"];
  char name[32] = "";
  (void)snprintf(path, sizeof path, "/proc/self/task/%s/comm", id);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): /proc does not block.
  bool named = descriptor >= 0 && read(descriptor, name, sizeof name - 1) > 0;
  if (descriptor >= 0) {
    close(descriptor);
  }
  return named && (strcmp(name, "event_engine\n") == 0 || strcmp(name, "lifeguard\n") == 0);
}

static size_t count_grpc_threads(void) {
  DIR *threads = opendir("/proc/self/task");
  if (threads == NULL) {
    return 0;
  }
  size_t count = 0;
  for (const struct dirent *entry = readdir(threads); entry != NULL; entry = readdir(threads)) {
    count += is_grpc_thread(entry->d_name);
  }
  closedir(threads);
  return count;
}

/* gRPC does not join its threads, and a child that is forked next must not inherit a lock that one
 * of them holds. The wait is bounded, since another copy of gRPC names its threads alike. */
static void await_grpc_threads(void) {
  rw_time deadline = rw_after(RW_SECOND);
  while (count_grpc_threads() > foreign_threads && rw_now() < deadline) {
    usleep(200);
  }
}

static void before_fork(void) {
  rw_lock(&lifetime_lock);
  rw_sockets_before_fork();
}

static void in_parent(void) {
  rw_sockets_after_fork(false);
  rw_unlock(&lifetime_lock);
}

static void in_child(void) {
  rw_sockets_after_fork(users > 0 && !forked);
  forked = users > 0;
  rw_unlock(&lifetime_lock);
}

RW_AT_FORK(RW_LOCK_GRPC_LIFETIME, before_fork, in_parent, in_child)

rw_status rw_grpc_acquire(rw_error *error) {
  static bool initialized_before;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_descriptors_check_spare(error));
  rw_lock(&lifetime_lock);
  if (users++ == 0) {
    foreign_threads = count_grpc_threads();
    sigset_t mask = rw_signals_block();
    if (!initialized_before) {
      rw_openssl_init();
      rw_grpc_flags_set();
    }
    grpc_init();
    rw_signals_restore(&mask);
    initialized_before = true;
    rw_block_cache_enable(true);
  }
  rw_unlock(&lifetime_lock);
  return RW_OK;
}

void rw_grpc_release(void) {
  rw_lock(&lifetime_lock);
  if (--users == 0) {
    while (threads_inside > 0) {
      sched_yield();
    }
    grpc_shutdown_blocking();
    await_grpc_threads();
    rw_block_cache_enable(false);
  }
  rw_unlock(&lifetime_lock);
}

void rw_grpc_enter(void) { threads_inside++; }

void rw_grpc_exit(void) { threads_inside--; }

bool rw_is_forked_child(void) { return forked; }

rw_status rw_check_not_forked(rw_error *error) {
  if (!forked) {
    return RW_OK;
  }
  return rw_fail(
      error, RW_FAILED_PRECONDITION,
      "this process was forked while an agent was live, so it cannot use Rankwire: "
      "fork before the agent starts or after it has ended, or spawn the process instead");
}
