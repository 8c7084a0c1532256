/* One caller and one server on simulated time: the real link, frames, session transport and bulk
 * transfers at both ends, and a faulty network between them. The owners of the two links, and the
 * gRPC streams, are modelled. A seed decides all of it. */
#pragma once

#include "common/base/error.h"
#include "common/link/link.h"
#include "common/transport/stream/session_transport.h"

/* How long the server keeps a session that has no stream. */
#define EXPIRY (RW_SECOND / 2)
/* The status with which either end finishes. */
#define FINISHED RW_ABORTED

enum { MAX_CALLS = 400, MAX_CONNECTIONS = 3 };

/* Events that the seeds must reach between them, or some check would pass without being tried. */
/* clang-format off */
#define MILESTONES(X)                                                                             \
  X(answered) X(answered_after_resume) X(large_after_resume) X(bulk_after_resume) X(refused)      \
  X(withdrawn_unsent) X(withdrawn_on_its_way) X(cancelled_while_interrupted) X(reply_abandoned)   \
  X(reply_skipped) X(message_lost) X(broke_before_first_message) X(broke_while_resuming)          \
  X(old_stream_looked_alive) X(stale_stream_adopted) X(session_not_found) X(expired)              \
  X(finished_with_replies) X(finished_with_requests) X(ended_while_interrupted) X(no_session)     \
  X(kept_to_the_limit) X(preempted) X(arrived_on_connection) X(connection_broke)                  \
  X(connection_silent)
/* clang-format on */

typedef struct milestones {
#define DECLARE(name) uint64_t name;
  MILESTONES(DECLARE)
#undef DECLARE
} milestones;

typedef enum side { CALLER, SERVER, SIDES } side;

typedef struct stream stream;

/* What the owners of both links have. */
typedef struct end {
  rw_mutex lock;
  rw_link link;
  rw_transport *session; /* NULL at a server that has declined it */
  rw_bulk_poller *poller;
  size_t window;
  bool started;
  bool interrupted;
  bool stopping; /* it has called rw_link_finish or rw_link_abort */
  bool closed;
  bool destroyed;
  rw_time busy_until; /* it reads nothing before then */
  rw_time deadline;   /* while it is interrupted: the caller's next attempt, the server's expiry */
} end;

/* The size, the segments and the bytes of a payload all follow from this. */
typedef struct payload {
  uint64_t seed;
  size_t size;
  size_t segments;
} payload;

typedef struct call {
  payload request;
  payload reply;
  /* At the caller. */
  uint8_t *memory; /* of a request that lasts RW_UNTIL_COMPLETED */
  bool sent;
  bool reply_announced;
  bool reply_arrived;
  bool completed;
  bool cancelled;
  uint64_t resumes; /* of the caller, before it was sent */
  /* At the server. */
  bool announced;
  bool awaited; /* it is neither answered nor cancelled */
  bool arrived;
  bool replied;
  rw_status code;
} call;

typedef struct connection {
  uint64_t ids[SIDES];
  bool silent; /* nothing gets through, and neither end is told */
} connection;

typedef struct simulation {
  uint64_t seed;
  uint64_t random;
  bool tracing;
  milestones reached;

  bool heavy; /* enough is sent to fill the session */
  bool mostly_large;
  bool declines_session; /* as a server does for a caller outside the job */
  bool offers_bulk;
  bool silences; /* its bulk connections fall silent, and never break */
  bool faulty;   /* faults are still being injected */
  bool doomed;   /* something has happened that the session need not outlast */

  end ends[SIDES];
  bool ready; /* the caller may send requests */
  uint64_t resumes;
  call calls[MAX_CALLS]; /* by id */
  size_t started_calls;
  size_t planned_calls;
  int payloads; /* that have been made and not released */

  LIST_HEAD(, stream) streams;
  int dialled;
  connection connections[MAX_CONNECTIONS];
  bool serving_connection;
} simulation;

extern simulation sim;

#define CHECK(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))
#define REACHED(name, condition) (sim.reached.name += (bool)(condition))

/* seed.c */

RW_PRINTF(1) _Noreturn void sim_fail(const char *format, ...);
RW_PRINTF(1) void sim_trace(const char *format, ...);
/* The next number below `bound` of a sequence that depends only on `*state`. */
uint64_t sim_next(uint64_t *state, uint64_t bound);
uint64_t sim_below(uint64_t bound);
bool sim_chance(unsigned percent);
/* An instant that is mostly now, sometimes soon, and now and then up to `longest` away. */
rw_time sim_later(rw_time longest);
const char *sim_name(side at);

/* payloads.c */

payload payload_choose(void);
/* Unless `memory` is NULL, the buffer lasts RW_UNTIL_COMPLETED, and lies in `*memory`. */
rw_buffer *payload_make(const payload *plan, uint8_t **memory);
/* Overwrites and frees that memory. */
void payload_revoke(const payload *plan, uint8_t **memory);
bool payload_matches(const payload *plan, const rw_buffer *buffer);

/* streams.c */

/* The caller's end of a new stream. The other goes to server_accept. */
rw_transport *stream_dial(bool resumes);
/* Lets one thing happen at this end of some stream. */
void streams_step(side at);
void streams_break_one(void);

/* connections.c */

void connections_add_one(void);
void connections_step(side at);
void connections_break_one(void);

/* ends.c */

end *end_of(rw_link *link);
bool end_is_open(side at);
/* With the lock. */
void end_start(side at, rw_transport *transport, const rw_link_events *events);
void end_use_bulk(side at);
void end_interrupted(rw_link *link, const char *details);
void end_resumed(rw_link *link);
void end_closed(rw_link *link, rw_status code, const char *details);
void end_destroy(rw_link *link);
/* Without the lock. */
void end_stop(side at, bool in_order);
/* What another thread may do whenever this end's lock is free. */
void end_preempt(side at);

/* caller.c */

void caller_dial(void);
void caller_step(void);
void caller_cancel_one(void);
/* With the lock. */
void caller_fail_all(void);

/* server.c */

/* Takes over the stream, and returns RW_OK; or else the status with which to dismiss it. */
rw_status server_accept(rw_transport *transport, bool resumes);
void server_step(void);
