/* Where the members of the rings that this worker is the root of meet. Safe from any thread.
 *
 * The outcome of a set-up is its outcome: an encoded Response with the ids, or with a failure. */
#pragma once

#include <rankwire/client.h>
#include <rankwire/server.h>

#include "common/runtime/runtime.h"
#include "proto/ring.upb.h"

#define RW_RING_FUNCTION "rankwire.ring"
#define RW_RING_HEALTH_FUNCTION "rankwire.ring.health"

typedef struct rw_ring_root rw_ring_root;

/* Free it with rw_ring_root_destroy, after the runtime. */
rw_ring_root *rw_ring_root_create(rw_runtime *runtime, rw_client *client);
void rw_ring_root_destroy(rw_ring_root *self);

/* The handler of RW_RING_FUNCTION, whose context is the ring root. */
void rw_ring_root_handle(rw_call *call, void *context);

/* The request in a call; or NULL, having failed the call. */
rankwire_v1_RingRequest *rw_ring_request_of(rw_call *call, upb_Arena *arena);

/* Makes `outcome` that of the request's set-up, unless that has one or this is NULL. Returns a
 * reference to the one that stands, or NULL. */
rw_buffer *rw_ring_root_offer(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                              rw_buffer *result);

/* A request for NCCL ids that waits for them to be made, or NULL. */
const rankwire_v1_RingRequest *rw_ring_root_next_waiting(rw_ring_root *self, upb_Arena *arena);

/* This worker is regrouping from `generation`, so nobody should wait for it there; 0 for none. */
void rw_ring_root_set_regrouping(rw_ring_root *self, uint64_t generation);

rw_buffer *rw_ring_result_of_ids(const rw_buffer *ids);
/* With `withdrawn` it is one member's alone, and the set-up stays open. */
rw_buffer *rw_ring_result_of_failure(const rw_error *failure, bool withdrawn);
/* The caller owns `*ids`. `ids` and `withdrawn` may be NULL. */
RW_MUST_USE rw_status rw_ring_result_read(const rw_buffer *result, rw_buffer **ids, bool *withdrawn,
                                          rw_error *error);
