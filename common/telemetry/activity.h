/* What a worker's threads wait in, and how its steps go: the facts behind rankwire.v1.Activity.
 * Safe from any thread, and under any lock above RW_LOCK_ACTIVITY. */
#pragma once

#include <sys/queue.h>

#include "common/telemetry/trace.h"
#include "proto/coordinator.upb.h"

typedef struct rw_activity rw_activity;

/* One wait, in its owner's memory. The owner sets the first group of fields, which are as in
 * rankwire.v1.Wait, and leaves the rest 0. The strings are borrowed, and may be NULL. */
typedef struct rw_wait {
  rankwire_v1_Wait_Kind kind;
  rankwire_v1_Wait_Thread thread; /* BACKGROUND stands for the caller's, whichever that is */
  const char *operation;
  const char *subject;
  const char *worker;
  uint64_t request;
  uint64_t group;
  uint64_t sequence;
  int32_t peer;
  rw_time since;            /* if it goes on with an earlier wait for the same thing */
  _Atomic rw_time deadline; /* 0 or RW_NEVER if there is none. It may be set later. */

  rw_time began; /* 0 unless it is under way */
  pid_t thread_id;
  TAILQ_ENTRY(rw_wait) order;
} rw_wait;

/* It is counted, since a future may be waited for while its runtime ends. */
rw_activity *rw_activity_create(void);
rw_activity *rw_activity_ref(rw_activity *activity);
void rw_activity_unref(rw_activity *activity);

rw_trace *rw_activity_trace(rw_activity *activity);

/* The caller becomes the main thread. */
void rw_activity_start(rw_activity *activity);
bool rw_activity_in_main_thread(const rw_activity *activity);

/* Each does nothing if that has happened already. Any thread may end a wait. */
void rw_wait_begin(rw_activity *activity, rw_wait *wait);
void rw_wait_end(rw_activity *activity, rw_wait *wait);
/* Adds the waits that are under way to the trace, as if they ended now. */
void rw_activity_trace_open_waits(rw_activity *activity);

/* The progress counter has moved to `number`. */
void rw_activity_step(rw_activity *activity, uint64_t number);

enum { RW_MAX_REPORTED_WAITS = 6, RW_MAX_REPORTED_GROUPS = 64 };
enum { RW_MAX_OPERATION = 39, RW_MAX_SUBJECT = 63 };

/* This worker is `rank` of a framework's process group, and has entered `sequence` collectives
 * there, the last of which is `operation`. With NULL it has only joined the group. */
void rw_activity_enter(rw_activity *activity, uint64_t group, int32_t rank, uint64_t sequence,
                       const char *operation);
void rw_activity_leave_group(rw_activity *activity, uint64_t group);

/* A thread has stopped in a debugger, or goes on. */
void rw_activity_set_breakpoint(rw_activity *activity, bool stopped);
/* The coordinator says that some worker of the job is stopped in one. */
void rw_activity_note_pause(rw_activity *activity);
/* For a timeout of `span` that has just expired: whether it is to start again, because another
 * worker was stopped in a debugger meanwhile. */
bool rw_activity_was_paused(const rw_activity *activity, rw_time span);

void rw_activity_report(rw_activity *activity, rankwire_v1_Activity *report, upb_Arena *arena);
