/* gRPC's process-wide state. It lives from the first node to the last, so a process, or a child
 * that it forks in between, can start afresh. */
#ifndef RW_COMMON_RUNTIME_GRPC_LIFETIME_H
#define RW_COMMON_RUNTIME_GRPC_LIFETIME_H

#include <rankwire/error.h>
#include <stdbool.h>

RW_MUST_USE rw_status rw_runtime_acquire(rw_error *error);
void rw_runtime_release(void);

/* Around a call into gRPC that may still be returning when its node is destroyed. */
void rw_runtime_enter(void);
void rw_runtime_exit(void);

/* True in a child that was forked while gRPC was live. Our threads do not exist there and our locks
 * may be held, so every public function asks this before it touches either. */
bool rw_runtime_forked(void);
RW_MUST_USE rw_status rw_runtime_check(rw_error *error);

#endif
