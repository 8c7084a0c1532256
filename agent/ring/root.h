/* Where the members of the rings that this worker is the root of meet. Safe from any thread.
 *
 * The outcome of a set-up is its verdict: an encoded Response with the ids, or with a failure. */
#ifndef RW_AGENT_RING_ROOT_H
#define RW_AGENT_RING_ROOT_H

#include <rankwire/client.h>
#include <rankwire/server.h>

#include "common/runtime/runtime.h"
#include "proto/ring.upb.h"

#define RW_RING_FUNCTION "rankwire.ring"
#define RW_RING_HEALTH_FUNCTION "rankwire.ring.health"

typedef struct rw_desk rw_desk;

/* Free it with rw_desk_destroy, after the node. */
rw_desk *rw_desk_create(rw_node *node, rw_client *client);
void rw_desk_destroy(rw_desk *desk);

/* The handler of RW_RING_FUNCTION, whose context is the desk. */
void rw_desk_handle(rw_call *call, void *context);

/* The request in a call; or NULL, having failed the call. */
rankwire_v1_RingRequest *rw_ring_request_of(rw_call *call, upb_Arena *arena);

/* Makes `verdict` that of the request's set-up, unless that has one or this is NULL. Returns a
 * reference to the one that stands, or NULL. */
rw_buffer *rw_desk_offer(rw_desk *desk, const rankwire_v1_RingRequest *request, rw_buffer *verdict);

/* A request for NCCL ids that waits for them to be made, or NULL. */
const rankwire_v1_RingRequest *rw_desk_demand(rw_desk *desk, upb_Arena *arena);

/* This worker is regrouping from `generation`, so nobody should wait for it there; 0 for none. */
void rw_desk_set_regrouping(rw_desk *desk, uint64_t generation);

rw_buffer *rw_verdict_of_ids(const rw_buffer *ids);
/* With `withdrawn` it is one member's alone, and the set-up stays open. */
rw_buffer *rw_verdict_of_failure(const rw_error *failure, bool withdrawn);
/* The caller owns `*ids`. `ids` and `withdrawn` may be NULL. */
RW_MUST_USE rw_status rw_verdict_read(const rw_buffer *verdict, rw_buffer **ids, bool *withdrawn,
                                      rw_error *error);

#endif
