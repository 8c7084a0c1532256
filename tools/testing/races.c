/* What ThreadSanitizer must know about gRPC, which is not built with it.
 *
 * It sees gRPC's calls into libc, such as memcpy and free, but not the atomics that order them. So
 * those calls are ignored. One suppression names code of ours: the verifier, which gRPC hands to
 * its own threads, and which never changes.
 *
 * Nor does it see a tag pass through a completion queue. The linker sends our calls here (--wrap),
 * where each tag orders the start of its own operation before its completion, and nothing else. A
 * lent buffer is ordered in the same way. */
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>
#include <stdatomic.h>
#include <stdlib.h>

/* The names are the tools', and only clang's header declares the first two. */
// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage,*-redundant-declaration)
__attribute__((visibility("default"))) const char *__tsan_default_options(void);
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void);

/* sanitizers.c says why a finding aborts. */
const char *__tsan_default_options(void) {
  return "halt_on_error=1:abort_on_error=1:allocator_may_return_null=1:second_deadlock_stack=1:"
         "atexit_sleep_ms=0:report_thread_leaks=0";
}

const char *__tsan_default_suppressions(void) {
  return "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libabsl_raw_hash_set.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_cord_internal.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libabsl_synchronization.so\n"
         "called_from_lib:libstdc++.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libssl.so\n"
         "called_from_lib:libcares.so\n"
         "called_from_lib:libabsl_random_internal_entropy_pool.so\n"
         "race:_dl_deallocate_tls\n"
         "race:common/tls/verifier.c\n";
}

/* Criterion maps its shared memory at 0x2000'0000'0000 plus rand_r() times 16 MiB, and of those
 * addresses ThreadSanitizer allows only the ones from 0x5500'0000'0000 to 0x5680'0000'0000. */
__attribute__((visibility("default"))) int rand_r(unsigned *seed) {
  *seed = (*seed * 1103515245U) + 12345U;
  return (int)(0x350000U + (*seed >> 18U));
}

#define WRAPPED(function) __typeof__(function) __real_##function, __wrap_##function

WRAPPED(grpc_call_start_batch);
WRAPPED(grpc_server_request_call);
WRAPPED(grpc_server_shutdown_and_notify);
WRAPPED(grpc_completion_queue_next);
WRAPPED(grpc_slice_new_with_user_data);

grpc_call_error __wrap_grpc_call_start_batch(grpc_call *call, const grpc_op *steps, size_t count,
                                             void *tag, void *reserved) {
  __tsan_release(tag);
  return __real_grpc_call_start_batch(call, steps, count, tag, reserved);
}

grpc_call_error __wrap_grpc_server_request_call(grpc_server *server, grpc_call **call,
                                                grpc_call_details *details,
                                                grpc_metadata_array *metadata,
                                                grpc_completion_queue *for_call,
                                                grpc_completion_queue *for_tag, void *tag) {
  __tsan_release(tag);
  return __real_grpc_server_request_call(server, call, details, metadata, for_call, for_tag, tag);
}

void __wrap_grpc_server_shutdown_and_notify(grpc_server *server, grpc_completion_queue *queue,
                                            void *tag) {
  __tsan_release(tag);
  __real_grpc_server_shutdown_and_notify(server, queue, tag);
}

grpc_event __wrap_grpc_completion_queue_next(grpc_completion_queue *queue, gpr_timespec deadline,
                                             void *reserved) {
  grpc_event event = __real_grpc_completion_queue_next(queue, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) {
    __tsan_acquire(event.tag);
  }
  return event;
}

/* All of our slices have the same one. */
static void (*_Atomic release_owner)(void *);

static void release_after_lending(void *owner) {
  __tsan_acquire(owner);
  atomic_load_explicit(&release_owner, memory_order_relaxed)(owner);
}

grpc_slice __wrap_grpc_slice_new_with_user_data(void *data, size_t size, void (*release)(void *),
                                                void *owner) {
  atomic_store_explicit(&release_owner, release, memory_order_relaxed);
  __tsan_release(owner);
  return __real_grpc_slice_new_with_user_data(data, size, release_after_lending, owner);
}
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage,*-redundant-declaration)
