/* The root's side of setting a ring up: the members call it, and it answers each with the set-up's
 * result, an encoded Response that holds the ids or a failure. Safe from any thread. */
#pragma once

#include <rankwire/client.h>
#include <rankwire/server.h>

#include "common/runtime/runtime.h"
#include "proto/ring.upb.h"

#define RW_RING_FUNCTION "rankwire.ring"
#define RW_GROUP_RING_FUNCTION "rankwire.ring.group"
#define RW_RING_HEALTH_FUNCTION "rankwire.ring.health"

typedef struct rw_ring_root rw_ring_root;

/* For the rings of `workers`. It registers `function`. Free it with rw_ring_root_destroy, after the
 * runtime. */
rw_ring_root *rw_ring_root_create(rw_runtime *runtime, const rw_worker_table *workers,
                                  const char *function, rw_client *client, rw_server *server);
void rw_ring_root_destroy(rw_ring_root *self);

/* The request in a call; or NULL, having failed the call. */
rankwire_v1_RingRequest *rw_ring_request_of(rw_call *call, upb_Arena *arena);

/* Makes `result` that of the request's set-up, unless that has one or this is NULL. Returns a
 * reference to the result that the set-up then has, or NULL. */
rw_buffer *rw_ring_root_offer(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                              rw_buffer *result);

/* A member's request for GENERATED_IDS that have not been offered yet, or NULL. */
const rankwire_v1_RingRequest *rw_ring_root_next_waiting(rw_ring_root *self, upb_Arena *arena);

/* This worker is regrouping from `generation`, so nobody should wait for it there; 0 for none. */
void rw_ring_root_set_regrouping(rw_ring_root *self, uint64_t generation);

rw_buffer *rw_ring_result_of_ids(const rw_buffer *ids);
/* With `withdrawn` the failure is only one member's, and the set-up stays open. */
rw_buffer *rw_ring_result_of_failure(const rw_error *failure, bool withdrawn);
/* The caller owns `*ids`. `ids` and `withdrawn` may be NULL. */
RW_MUST_USE rw_status rw_ring_result_read(const rw_buffer *result, rw_buffer **ids, bool *withdrawn,
                                          rw_error *error);
