/* The structures that the client's files share. The client's lock guards them all, and every
 * function here needs it unless it says otherwise. */
#pragma once

#include <upb/mem/arena.h>

#include "client/client.h"
#include "common/base/id_chain.h"
#include "common/base/map.h"
#include "common/base/mutex.h"
#include "common/link/link.h"
#include "common/membership/heartbeat.h"
#include "common/membership/worker_table.h"
#include "common/runtime/runtime.h"

typedef struct rw_peer rw_peer;
typedef struct rw_connection rw_connection;
typedef TAILQ_HEAD(rw_future_list, rw_future) rw_future_list;

/* Serial calls wait apart from the others, so that neither kind holds the other up. */
typedef enum rw_call_kind { RW_UNORDERED, RW_SERIAL, RW_CALL_KINDS } rw_call_kind;

/* A call. Until it completes it is on one list: its peer's `held` or `unsent`, its connection's
 * `sent`, or its peer's `in_doubt`. It only moves forward through them, so it is sent at most once.
 */
struct rw_future {
  atomic_int references;
  rw_client *client;
  rw_peer *peer;
  rw_connection *connection; /* while it is on `sent` */
  rw_future_list *list;
  TAILQ_ENTRY(rw_future) order;

  rw_id_entry entry;
  rw_call_kind kind;
  rw_id_chain_entry serial; /* by its key, until it is sent */
  uint32_t generation;
  rw_buffer *request; /* until it is sent */
  unsigned queue;     /* see rw_queue_of */
  int64_t cost;
  rw_time timeout;
  rw_time deadline;
  rw_time first_wait; /* when a thread first waited for it; or 0 */
  rw_time traced_at;  /* its start, if a trace was being recorded then; or 0 */
  rw_timer timer;

  rw_reply_fn done;
  void *context;
  rw_task task;

  pthread_cond_t completion;
  bool slept_on;
  atomic_bool stop_polling; /* it has completed, or the polling thread will not complete it */
  atomic_bool completed;    /* then the next two are final, and need no lock */
  rw_buffer *reply;
  rw_error *error; /* NULL on success */

  const char *label; /* for errors: `function`, or the label that is stored behind it */
  char function[];
};

struct rw_connection {
  rw_link link;
  rw_peer *peer;
  TAILQ_ENTRY(rw_connection) order;
  rw_future_list sent;
  uint64_t session_id;   /* 0 unless it can go on over a new stream */
  rw_transport *session; /* likewise NULL; is or lies under the link's transport */
  int64_t credit[RW_QUEUES];
  uint64_t features;      /* the server's */
  bool granted[RW_LANES]; /* the lane's first credit has come */
  bool ready;             /* the server has accepted its present stream */
  bool has_cancelled;     /* a call; the server may not have heard that yet */
  bool detached;          /* it is closing, and no longer on its peer's list */
};

struct rw_peer {
  rw_client *client;
  rw_worker_row worker;
  SLIST_ENTRY(rw_peer) peers;
  size_t calls;
  rw_future_list held; /* serial calls behind one of their key that has not been sent */
  rw_future_list unsent[RW_CALL_KINDS][RW_QUEUES];
  int64_t unsent_bytes[RW_CALL_KINDS][RW_QUEUES]; /* with those that are held */
  unsigned queues_used; /* those from this one on have always been empty */
  rw_id_table serial_chains;
  rw_connection *serial_connection; /* the one that carries all serial calls; or NULL */
  /* Sent on a connection that has ended. They wait to learn whether the worker is gone. */
  rw_future_list in_doubt;

  TAILQ_HEAD(, rw_connection) connections;
  int ready_connections;
  rw_connection *dialling; /* one at a time */
  bool reached;            /* this incarnation has accepted a connection */
  bool shares;             /* the last that it accepted is shared memory */
  bool cannot_share;
  uint64_t ended_session; /* the last that we have given up; or 0 */
  /* While no connection is ready. These times are on the detector's clock. */
  bool connecting;
  rw_time connecting_since;
  rw_time dialled_at;
  int unanswered_dials;
  rw_time retry_at;
  int failures;
  char last_failure[256];

  rw_detector_entry liveness; /* watched while it has calls, or `answer_due` */
  bool answer_due;            /* we have dialled or sent a request, and heard nothing since */
  bool pinged;
  bool replaced_streams; /* in this silence */
};

/* Its futures keep it alive, so that they can be used after rw_client_destroy. */
struct rw_client {
  rw_runtime *runtime; /* gone once the client is destroyed */
  bool owns_runtime;
  rw_activity *activity; /* a reference to the runtime's */
  rw_trace *trace;       /* that activity's */
  atomic_size_t references;

  rw_mutex lock;
  pthread_cond_t changed; /* a queue has room, or a connection has closed */
  upb_Arena *arena;       /* holds the peers */
  rw_map peers_by_name;
  rw_id_table futures; /* by id, until they complete */
  SLIST_HEAD(, rw_peer) peers;
  uint64_t last_id;
  size_t busy; /* calls that have not completed, or whose callback has not returned */
  size_t open_connections;
  int dials;         /* the peers that are `dialling` */
  rw_time last_dial; /* on the detector's clock */
  size_t waiting_for_room;
  rw_error refusal; /* unless its code is RW_OK, why calls fail */
  bool stopped;

  rw_detector detector;
  rw_timer ticker;
  bool ticking;
};

/* future.c */

/* Queues a new call on its peer, and starts its timer. */
void rw_future_enqueue(rw_future *future);
void rw_future_move(rw_future *future, rw_future_list *list);
/* Completes a call, which may free it. `reply` is taken over. */
void rw_future_complete(rw_future *future, rw_buffer *reply, const rw_error *error);
/* Puts the function's name before the message. */
void rw_future_name_error(const rw_future *future, rw_error *error);
void rw_future_fail_all(rw_future_list *list, const rw_error *error);
/* Completes it with an error that says which call failed, and then `cause`. */
void rw_future_fail(rw_future *future, rw_status code, const char *cause);

/* peer.c */

/* The peer for the worker in `row`. Calls to an earlier process of that name fail. */
rw_peer *rw_peer_get(rw_client *client, const rw_worker_row *row);
/* Dials or writes, as the peer's queued calls of that kind need, and releases the lock. */
void rw_peer_pump_and_unlock(rw_peer *peer, rw_call_kind kind);
/* Fails every call, and closes the connections. */
void rw_peer_abandon(rw_peer *peer, const rw_error *error);
/* Acts on what the table now says of the worker. */
void rw_peer_review(rw_peer *peer);
void rw_peer_connected(rw_connection *connection);
void rw_peer_interrupted(rw_connection *connection, rw_status code, const char *details);
void rw_peer_disconnected(rw_connection *connection, rw_status code, const char *details);
void rw_peer_heard(rw_peer *peer);
/* Takes the lock itself. */
void rw_peers_tick(rw_timer *ticker);

/* connection.c */

rw_connection *rw_connection_dial(rw_peer *peer);
/* Dials a new stream for one that is interrupted. */
void rw_connection_resume(rw_connection *connection);
/* Ends the present stream of a member's connection, as a break would. */
void rw_connection_cancel_stream(const rw_connection *connection);
/* Whether it has credit for an unsent call of that kind, and may carry it. */
bool rw_connection_can_send(const rw_connection *connection, rw_call_kind kind);
/* Tells the server that nobody waits for `future`, which is on this connection. */
void rw_connection_withdraw(rw_connection *connection, const rw_future *future);
