/* A socket mutator. Its channel argument is public, but its layout is in a header that gRPC does
 * not install, src/core/lib/iomgr/socket_mutator.h. The tests of the limits on connections fail if
 * that changes. */
#include "common/grpc/accept_hook.h"

#include <grpc/impl/channel_arg_names.h>
#include <stdbool.h>

/* gRPC orders its callbacks after our own uses of the hook, where ThreadSanitizer cannot see it. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define HAPPENS_BEFORE(address) __tsan_release(address)
#define HAPPENS_AFTER(address) __tsan_acquire(address)
#else
#define HAPPENS_BEFORE(address) (void)(address)
#define HAPPENS_AFTER(address) (void)(address)
#endif

enum { USAGE_SERVER_LISTENER = 1, USAGE_SERVER_CONNECTION = 2 };

typedef struct socket_info {
  int descriptor;
  int usage;
} socket_info;

struct rw_mutator_methods {
  bool (*mutate_without_usage)(int descriptor, void *mutator); /* unused beside `mutate` */
  int (*compare)(void *one, void *other);
  void (*destroy)(void *mutator);
  bool (*mutate)(const socket_info *info, void *mutator);
};

/* False would close the port, not the connection. */
static bool mutate(const socket_info *info, void *mutator) {
  rw_accept_hook *hook = mutator;
  HAPPENS_AFTER(hook);
  if (info->usage == USAGE_SERVER_CONNECTION) {
    hook->accepted(hook, info->descriptor);
  } else if (info->usage == USAGE_SERVER_LISTENER) {
    hook->listening(hook, info->descriptor);
  }
  HAPPENS_BEFORE(&hook->references);
  return true;
}

static int compare(void *one, void *other) { return (one > other) - (one < other); }

static void destroy(void *mutator) {
  rw_accept_hook *hook = mutator;
  HAPPENS_AFTER(&hook->references);
  hook->destroy(hook);
}

void rw_accept_hook_init(rw_accept_hook *hook) {
  static const struct rw_mutator_methods methods = {NULL, compare, destroy, mutate};
  hook->methods = &methods;
  gpr_ref_init(&hook->references, 1);
}

void rw_accept_hook_ref(rw_accept_hook *hook) { gpr_ref(&hook->references); }

void rw_accept_hook_unref(rw_accept_hook *hook) {
  HAPPENS_BEFORE(&hook->references);
  if (gpr_unref(&hook->references)) {
    destroy(hook);
  }
}

static void *copy_argument(void *hook) {
  rw_accept_hook_ref(hook);
  return hook;
}

static void release_argument(void *hook) { rw_accept_hook_unref(hook); }

grpc_arg rw_accept_hook_argument(rw_accept_hook *hook) {
  static const grpc_arg_pointer_vtable pointer = {copy_argument, release_argument, compare};
  HAPPENS_BEFORE(hook);
  return (grpc_arg){GRPC_ARG_POINTER, GRPC_ARG_SOCKET_MUTATOR, {.pointer = {hook, &pointer}}};
}
