/* The requests that wait for what another worker has yet to provide: a key, an item of a queue, or
 * a version of a snapshot. They are withdrawn, and found to be deadlocked, in the same way. */
#pragma once

#include "coordinator/core/job_internal.h"

/* Each `which` below is a set of these, and selects some of a member's waiters. */
enum {
  RW_WAIT_MAIN_THREAD = 1, /* in the thread that started its agent, with a timeout */
  RW_WAIT_MAIN_THREAD_ENDLESS = 2,
  RW_WAIT_OTHER_THREAD = 4,
};

/* A wait's timeout, and when that expires by the job's clock. Both are RW_NEVER if it has none. */
typedef struct rw_wait_limit {
  rw_time timeout, deadline;
} rw_wait_limit;

typedef struct rw_waiter rw_waiter;

typedef struct rw_waiter_kind {
  /* For messages: what somebody is to do to the subject, and the same in the past tense. */
  const char *verb;
  const char *past;
  /* Takes it off its owner's list, calls rw_waiter_remove, and frees it. */
  void (*drop)(rw_job *job, rw_waiter *waiter);
} rw_waiter_kind;

/* Embedded in its owner, which sets the first group of fields as the request says. */
struct rw_waiter {
  const rw_waiter_kind *kind;
  rw_member *member;
  uint64_t id;
  upb_StringView subject; /* the key or the name that is missing */
  size_t footprint;
  bool main_thread;
  bool endless;
  double timeout;  /* seconds; 0 if there is none, or it is not known */
  rw_group *group; /* if it belongs to the generation of that; or NULL */

  rw_wait_limit limit;
  rw_usage *usage;
  LIST_ENTRY(rw_waiter) of_member;
  LIST_ENTRY(rw_waiter) of_group;
};

/* Whether the quotas have room for one more, of this footprint. */
RW_MUST_USE rw_status rw_waiters_check_room(const rw_job *job, size_t footprint, rw_error *error);
void rw_waiter_add(rw_job *job, rw_waiter *waiter);
void rw_waiter_remove(rw_waiter *waiter);

/* NULL if the request is none of the member's waiters. */
rw_waiter *rw_waiters_find(const rw_member *member, uint64_t id);
/* Answers it, and frees it. */
void rw_waiter_fail(rw_job *job, rw_waiter *waiter, const rw_error *reason);

/* Returns whether the request was one of the member's waiters. */
bool rw_waiters_withdraw(rw_job *job, rw_member *member, uint64_t id);
/* `member` has just become LOST or COMPLETED. */
void rw_waiters_member_gone(rw_job *job, rw_member *member);

/* Fails those that belong to the generation of the group. */
void rw_waiters_end_generation(rw_job *job, rw_group *group, const rw_error *reason);

bool rw_waiters_any(const rw_member *member, unsigned which);
/* Replaces `*first` if one of the selected waits times out before it. */
void rw_waiters_find_first_limit(const rw_member *member, unsigned which, rw_wait_limit *first);
/* Fails the selected waits that have this timeout. */
void rw_waiters_fail(rw_job *job, rw_member *member, unsigned which, rw_time timeout,
                     const rw_error *cause);
