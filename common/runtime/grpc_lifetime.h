/* gRPC's process-wide state. It lives from the first runtime to the last, so a process, or a child
 * that it forks in between, can start afresh. */
#pragma once

#include <rankwire/error.h>
#include <stdbool.h>

RW_MUST_USE rw_status rw_grpc_acquire(rw_error *error);
void rw_grpc_release(void);

/* Around a call into gRPC that may still be returning when its runtime is destroyed. */
void rw_grpc_enter(void);
void rw_grpc_exit(void);

/* True in a child that was forked while gRPC was live. Our threads do not exist there and our locks
 * may be held, so every public function asks this before it touches either. */
bool rw_is_forked_child(void);
RW_MUST_USE rw_status rw_check_not_forked(rw_error *error);
