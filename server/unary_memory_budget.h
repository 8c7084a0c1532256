/* Bounds the memory of each stock client's calls. gRPC tells a request's size only once it has
 * buffered all of it, so a request counts as the largest allowed while it is read, and is read only
 * when its caller has room. Until then HTTP/2's flow control holds it back. A reply counts until it
 * has left. All of this needs the server's lock. */
#pragma once

#include <sys/queue.h>

#include "server/listener.h"

/* A call's part in the budget. Embedded in the call, and zero at first. */
typedef struct rw_unary_share {
  struct rw_identity_budget *identity;
  struct rw_connection_budget *connection;
  uint64_t bytes;
  bool waiting;
  TAILQ_ENTRY(rw_unary_share) order;
} rw_unary_share;

/* There is room to read the call's request. Returns whether its request is now being read. */
typedef bool (*rw_read_fn)(rw_unary_share *share);

typedef struct rw_unary_budget rw_unary_budget;

/* It lives in `arena`. An identity may hold four times as much as one of its connections, so that a
 * slow connection does not hold the others up. */
rw_unary_budget *rw_unary_budget_create(uint64_t max_request, uint64_t per_connection,
                                        rw_read_fn read, upb_Arena *arena);

/* Queues the call until there is room to read it, which may be at once. Success or not, end with
 * rw_unary_leave. */
RW_MUST_USE rw_status rw_unary_enter(rw_unary_budget *budget, rw_unary_share *share,
                                     const rw_incoming *incoming, rw_error *error);
/* What the call holds from now on. */
void rw_unary_hold(rw_unary_budget *budget, rw_unary_share *share, uint64_t bytes);
void rw_unary_leave(rw_unary_budget *budget, rw_unary_share *share);
