/* A worker's side of the control protocol: it dials, sends heartbeats, resumes after a broken
 * stream, turns to a standby, and decides that the coordinator is gone. A state machine with no
 * I/O, thread, lock or clock: events and the time go in, and actions come out. */
#pragma once

#include "common/base/log.h"
#include "common/config/settings.h"
#include "common/membership/heartbeat.h"
#include "common/membership/session.h"
#include "common/membership/silence.h"
#include "common/membership/worker_table.h"
#include "common/net/port_prober.h"
#include "proto/coordinator.upb.h"

typedef struct rw_protocol rw_protocol;

/* protocol.c begins with the table of transitions. */
typedef enum rw_protocol_state {
  RW_PROTOCOL_IDLE,       /* not started */
  RW_PROTOCOL_BACKOFF,    /* waits to dial */
  RW_PROTOCOL_CONNECTING, /* has dialled and sent a Hello, and waits for the Welcome */
  RW_PROTOCOL_READY,      /* has had the Welcome: requests and heartbeats flow */
  RW_PROTOCOL_DRAINING,   /* this coordinator cannot serve us now; waits for the stream to close */
  RW_PROTOCOL_CHECKING_TLS, /* a first connection was dropped; asks whether TLS is the reason */
  /* The rest are final. */
  RW_PROTOCOL_STOPPED,         /* by its owner */
  RW_PROTOCOL_FAILED,          /* one end has rejected the other */
  RW_PROTOCOL_JOB_REMOVED,     /* by an administrator */
  RW_PROTOCOL_COORDINATOR_GONE /* its port refuses, or it was silent for too long */
} rw_protocol_state;

/* What a worker says of itself, and to whom. */
typedef struct rw_hello {
  rw_address coordinator;
  uint64_t group; /* 0 unless a Welcome has said that the job outlives its coordinator */
  rw_worker_row worker;
  int32_t world_size;
  uint64_t instance; /* from a Welcome, or of the table that the job starts from; or 0 */
  bool from_table;
  bool join_running;
  bool unnamed; /* as in rankwire.v1.Hello */
  rw_launch launch;
  bool bulk; /* the second stream, for large messages: silence on it means nothing */
} rw_hello;

/* What the state machine asks of its driver. None of these may call back into it. */
typedef struct rw_protocol_actions {
  /* Opens a stream to `hello.coordinator`. rw_protocol_closed must follow, even after `cancel`. */
  void (*dial)(rw_protocol *self);
  void (*send)(rw_protocol *self, rw_buffer *message); /* an encoded FromWorker, borrowed */
  void (*cancel)(rw_protocol *self);
  /* rw_protocol_tick is due after `delay`, and no longer when it was. */
  void (*set_timer)(rw_protocol *self, rw_time delay);
  /* These two are answered by rw_protocol_probed and rw_protocol_tls_checked. */
  void (*probe)(rw_protocol *self, const rw_address *address, bool suspect, uint64_t token);
  void (*check_tls)(rw_protocol *self, const char *details);
  rw_address (*next_endpoint)(rw_protocol *self);
  RW_PRINTF(2) void (*log)(rw_log_level level, const char *format, ...);
  /* Whether bytes have come from `hello.coordinator` that the driver has yet to read. */
  bool (*has_unread)(rw_protocol *self);
  bool (*host_is_overloaded)(void); /* may be NULL */
} rw_protocol_actions;

/* What it tells its owner. These may call rw_protocol_send and rw_protocol_stop. */
typedef struct rw_protocol_events {
  /* It is READY, or else a stream has closed with `code` and it will dial again. */
  void (*attempted)(rw_protocol *self, rw_status code);
  /* A heartbeat is about to leave on the main stream. May be NULL. */
  void (*beat)(rw_protocol *self, rankwire_v1_Beat *beat, upb_Arena *arena);
  /* A counted message, once and in order. To keep its arena, set `*arena` to NULL. */
  void (*received)(rw_protocol *self, const rankwire_v1_ToWorker *message, upb_Arena **arena);
  /* It has reached a final state other than STOPPED. */
  void (*ended)(rw_protocol *self, const rw_error *reason);
  /* A heartbeat of the coordinator's has come. May be NULL. */
  void (*heard_beat)(rw_protocol *self, const rankwire_v1_Beat *beat);
} rw_protocol_events;

/* Embedded in its driver, which zeroes it and sets the first group of fields. */
struct rw_protocol {
  const rw_protocol_actions *actions;
  const rw_protocol_events *events;
  const rw_settings *settings;
  const char *job;
  rw_hello hello;
  size_t endpoints; /* how many `next_endpoint` goes through; 0 if it is not to be used */

  rw_protocol_state state;
  rw_session session;
  bool joined; /* it has been READY. The next four are from the coordinator. */
  bool in_rank_zero;
  uint64_t max_value;
  rw_address leader;        /* the coordinator that sent the last Welcome */
  rw_time paced_timeout;    /* our heartbeat timeout, or the job's if that is shorter */
  rw_silence_limits limits; /* the job's; until a Welcome, its timeouts are ours */

  int attempts;            /* dials since the last Welcome */
  int overdue_dials;       /* those that we have cancelled, since then or the end of an outage */
  size_t rejections;       /* coordinators in a row with which there can be no trust */
  bool has_queued;         /* it has waited its turn at a new leader, since the last Welcome */
  char last_failure[256];  /* why an attempt failed */
  bool failure_is_refusal; /* a coordinator said so, and not the network */
  bool returning;          /* an outage has ended, so the next dial is to `leader`, and at once */

  rw_detector detector; /* the times below are on its clock */
  rw_detector_entry liveness;
  rw_time deadline;   /* to dial, in BACKOFF; to cancel the stream, unless it is READY */
  rw_time resumed_at; /* from our own last suspension; or 0 */
  /* The probes of `leader` in a silence overlap, and are numbered. */
  rw_reachability host;
  uint64_t probes_started;
  uint64_t newest_result;
  rw_time probed_at;

  rw_time beat_at; /* on the real clock, by which the coordinator expects it */
  bool beat_unanswered;
};

static inline bool rw_protocol_has_ended(const rw_protocol *self) {
  return self->state >= RW_PROTOCOL_STOPPED;
}

/* From the owner. After the end, rw_session_clear frees the messages that are kept. */
void rw_protocol_start(rw_protocol *self, rw_time now);
void rw_protocol_stop(rw_protocol *self);
/* Sends an encoded FromWorker with a Request, now or once it is READY. */
void rw_protocol_send(rw_protocol *self, rw_buffer *message);
/* Drops the stream, if there is one, and dials `coordinator` from now on. */
void rw_protocol_redirect(rw_protocol *self, const rw_address *coordinator);

/* For the driver: how long the other host may leave a segment unacknowledged. That ends a stream
 * whose packets a firewall or a gateway has begun to drop, while new connections get through. */
rw_time rw_protocol_user_timeout(const rw_protocol *self);

/* From the driver. They do nothing after the end. */
void rw_protocol_tick(rw_protocol *self, rw_time now);
/* A part of a message has come. */
void rw_protocol_heard(rw_protocol *self);
/* `message` lives in `*arena`, took `size` bytes, and is NULL if they were malformed. */
void rw_protocol_receive(rw_protocol *self, const rankwire_v1_ToWorker *message, size_t size,
                         upb_Arena **arena);
/* `details` are gRPC's. `tls_error` is NULL unless TLS rejected either end. */
void rw_protocol_closed(rw_protocol *self, rw_status code, const char *details,
                        const rw_error *tls_error);
void rw_protocol_tls_checked(rw_protocol *self, const char *details, const rw_error *tls_error);
void rw_protocol_probed(rw_protocol *self, uint64_t token, rw_probe_result result);
