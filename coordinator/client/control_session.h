/* A worker's session with its coordinator: it dials, beats, resumes after a broken stream, and
 * turns to a standby or decides that the coordinator is gone. It runs on the heartbeat thread and
 * the polling thread. */
#pragma once

#include "common/base/mutex.h"
#include "common/grpc/fragments.h"
#include "common/membership/heartbeat.h"
#include "common/membership/session.h"
#include "common/membership/worker_table.h"
#include "common/net/port_prober.h"
#include "coordinator/client/endpoints.h"
#include "proto/coordinator.upb.h"

typedef struct rw_control_session rw_control_session;

/* What a worker says of itself. */
typedef struct rw_hello {
  rw_address coordinator;
  rw_endpoint_list *endpoint_list; /* whom to try after that one, borrowed; or NULL */
  uint64_t group; /* 0 unless a Welcome has said that the job outlives its coordinator */
  rw_worker_row worker;
  int32_t world_size;
  uint64_t instance; /* 0 unless the job starts from a table */
  bool from_table;
  bool join_running;
  rw_launch launch;
  bool bulk; /* the second session, for large messages: it judges nothing */
} rw_hello;

/* These run with the lock. */
typedef struct rw_control_session_events {
  /* An attempt to connect has ended, well or not. */
  void (*attempted)(rw_control_session *control_session);
  /* A heartbeat is about to leave. */
  void (*beat)(rw_control_session *control_session, rankwire_v1_Beat *beat, upb_Arena *arena);
  /* A counted message, once and in order. It lives in `arena`, which the callee may keep by setting
   * `*arena` to NULL. */
  void (*received)(rw_control_session *control_session, const rankwire_v1_ToWorker *message,
                   upb_Arena **arena);
  /* The last event. The coordinator has refused us; or, if `refusal` is NULL, it is gone, and
   * `cause` says how we know. */
  void (*ended)(rw_control_session *control_session, const rw_error *refusal, const char *cause);
} rw_control_session_events;

/* Embedded in its owner, and guarded by the owner's lock. */
struct rw_control_session {
  rw_runtime *runtime;
  rw_mutex *lock;
  const rw_control_session_events *events;
  rw_hello self;
  rw_session session;
  rw_prober *prober;
  rw_timer ticker;
  pthread_cond_t stream_closed; /* or `inquiry` has ended */
  rw_task inquiry;              /* asks a coordinator that has never had us why it hung up */
  char *dropped;                /* gRPC's account of that, until `inquiry` has ended; or NULL */

  rw_stream *stream;      /* NULL between attempts */
  rw_fragments fragments; /* only the stream's events touch it */
  bool welcomed;          /* on this stream */
  bool refused;           /* this stream was told to try again */
  bool turned_away;       /* so was the last that ended */
  bool over_quota; /* the last that ended was refused by a quota, which `last_failure` names */
  bool joined;     /* on any stream */
  bool in_rank_zero;
  uint64_t max_value;
  rw_time interval; /* between heartbeats */
  bool beat_unanswered;
  bool ended;
  bool removed;     /* the refusal that ended it is that of the whole job */
  bool path_probed; /* in this silence */
  bool path_works;
  bool has_queued; /* for a new leader, since the last Welcome */
  int attempts;
  size_t rejections; /* coordinators in a row with which there can be no trust */
  char last_failure[256];

  /* These times are on the watch's clock. */
  rw_watch watch;
  rw_pulse pulse;
  rw_time dialled_at;
  rw_time retry_at;
  rw_time beat_at;
  rw_time rebuffed_since; /* something answers at the address, and hangs up; or RW_NEVER */
};

/* With the lock. */
void rw_control_session_start(rw_control_session *control_session, rw_runtime *runtime,
                              const rw_hello *self, const rw_control_session_events *events,
                              rw_mutex *lock);
/* With the lock. Sends an encoded FromWorker with a Request, now or once connected. */
void rw_control_session_send(rw_control_session *control_session, rw_buffer *message);
/* With the lock. Ends the session without an event. */
void rw_control_session_end(rw_control_session *control_session);
/* Without the lock. Ends it, and frees what it holds. */
void rw_control_session_finish(rw_control_session *control_session);
