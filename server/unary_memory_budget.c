/* Counts the bytes of unary calls by connection and identity, and starts the reads that fit. */
#include "server/unary_memory_budget.h"

#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"

/* gRPC holds up to a flow-control window for each call that waits. As many may wait as one
 * connection can have open, so that a burst of small calls is never refused. */
enum { MAX_WAITING = 1024, CONNECTION_SHARES = 4 };

typedef struct rw_connection_budget {
  char *peer; /* its address and port */
  size_t calls;
  uint64_t bytes;
} rw_connection_budget;

typedef struct rw_identity_budget {
  uint64_t bytes;
  size_t waiting;
  TAILQ_HEAD(, rw_unary_share) queue;
  rw_map connections; /* by peer */
} rw_identity_budget;

struct rw_unary_budget {
  uint64_t max_request;
  uint64_t per_connection;
  rw_read_fn read;
  /* Only these may call a worker: a worker or a client, of its job or of any job of its tenant. */
  rw_identity_budget identities[4];
};

rw_unary_budget *rw_unary_budget_create(uint64_t max_request, uint64_t per_connection,
                                        rw_read_fn read, upb_Arena *arena) {
  rw_unary_budget *budget = upb_Arena_Malloc(arena, sizeof *budget);
  *budget = (rw_unary_budget){max_request, per_connection, .read = read};
  for (size_t i = 0; i < RW_COUNT(budget->identities); i++) {
    TAILQ_INIT(&budget->identities[i].queue);
  }
  return budget;
}

static void set_bytes(rw_unary_share *share, uint64_t bytes) {
  share->identity->bytes += bytes - share->bytes;
  share->connection->bytes += bytes - share->bytes;
  share->bytes = bytes;
}

static void stop_waiting(rw_unary_share *share) {
  if (share->waiting) {
    share->waiting = false;
    share->identity->waiting--;
    TAILQ_REMOVE(&share->identity->queue, share, order);
  }
}

static void read_what_fits(const rw_unary_budget *budget, rw_identity_budget *identity) {
  rw_unary_share *share = TAILQ_FIRST(&identity->queue);
  while (share != NULL && identity->bytes < CONNECTION_SHARES * budget->per_connection) {
    rw_unary_share *following = TAILQ_NEXT(share, order);
    if (share->connection->bytes < budget->per_connection) {
      stop_waiting(share);
      set_bytes(share, budget->read(share) ? budget->max_request : 0);
    }
    share = following;
  }
}

static rw_connection_budget *join_connection(rw_identity_budget *identity, grpc_call *call) {
  char *peer = grpc_call_get_peer(call);
  rw_connection_budget *connection = rw_map_get(&identity->connections, RW_TEXT_KEY(peer));
  if (connection != NULL) {
    free(peer);
  } else {
    connection = RW_NEW(rw_connection_budget);
    connection->peer = peer;
    rw_map_put(&identity->connections, RW_TEXT_KEY(peer), connection);
  }
  connection->calls++;
  return connection;
}

rw_status rw_unary_enter(rw_unary_budget *budget, rw_unary_share *share,
                         const rw_incoming *incoming, rw_error *error) {
  const rw_identity *caller = &incoming->caller;
  rw_identity_budget *identity =
      &budget->identities[(caller->role == RW_ROLE_WORKER ? 2 : 0) + (caller->job[0] != '\0')];
  if (identity->waiting == MAX_WAITING) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "%d requests of this identity already wait to be read, and the call did not "
                   "run: make fewer at once",
                   MAX_WAITING);
  }
  *share = (rw_unary_share){identity, join_connection(identity, incoming->call), .waiting = true};
  identity->waiting++;
  TAILQ_INSERT_TAIL(&identity->queue, share, order);
  if (share->connection->bytes < budget->per_connection) {
    read_what_fits(budget, identity);
  }
  return RW_OK;
}

void rw_unary_hold(rw_unary_budget *budget, rw_unary_share *share, uint64_t bytes) {
  bool less = bytes < share->bytes;
  set_bytes(share, bytes);
  if (less) {
    read_what_fits(budget, share->identity);
  }
}

void rw_unary_leave(rw_unary_budget *budget, rw_unary_share *share) {
  if (share->connection == NULL) {
    return;
  }
  stop_waiting(share);
  rw_unary_hold(budget, share, 0);
  if (--share->connection->calls == 0) {
    rw_map_remove(&share->identity->connections, RW_TEXT_KEY(share->connection->peer));
    free(share->connection->peer);
    free(share->connection);
  }
}
