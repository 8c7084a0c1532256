/* Lists each member's waiters, charges them to the quotas, and ends them early. */
#include "coordinator/core/waiters.h"

rw_status rw_waiters_check_room(const rw_job *job, size_t footprint, rw_error *error) {
  RW_TRY(rw_usage_check(job->config.usage, RW_QUOTA_WAITING_REQUESTS, 1, error));
  return rw_usage_check(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, footprint, error);
}

void rw_waiter_add(rw_job *job, rw_waiter *waiter) {
  const double longest = 1e9;
  rw_time span = rw_span(waiter->timeout);
  waiter->limit = waiter->timeout > 0 && waiter->timeout < longest
                      ? (rw_wait_limit){span, job->detector.awake + span}
                      : (rw_wait_limit){RW_NEVER, RW_NEVER};
  waiter->usage = job->config.usage;
  rw_usage_add(waiter->usage, RW_QUOTA_WAITING_REQUESTS, 1);
  rw_usage_add(waiter->usage, RW_QUOTA_BYTES_IN_FLIGHT, (int64_t)waiter->footprint);
  LIST_INSERT_HEAD(&waiter->member->waiters, waiter, of_member);
  if (waiter->group != NULL) {
    LIST_INSERT_HEAD(&waiter->group->waiters, waiter, of_group);
  }
}

void rw_waiter_remove(rw_waiter *waiter) {
  rw_usage_add(waiter->usage, RW_QUOTA_WAITING_REQUESTS, -1);
  rw_usage_add(waiter->usage, RW_QUOTA_BYTES_IN_FLIGHT, -(int64_t)waiter->footprint);
  LIST_REMOVE(waiter, of_member);
  if (waiter->group != NULL) {
    LIST_REMOVE(waiter, of_group);
  }
}

void rw_waiter_fail(rw_job *job, rw_waiter *waiter, const rw_error *reason) {
  rw_member_respond(job, waiter->member, waiter->id, reason);
  waiter->kind->drop(job, waiter);
}

/* Shortened to fit in an error message. */
static upb_StringView subject_of(const rw_waiter *waiter) {
  return (upb_StringView){waiter->subject.data, RW_MIN(waiter->subject.size, (size_t)RW_MAX_NAME)};
}

static bool is_selected(const rw_waiter *waiter, unsigned which) {
  if (waiter->group != NULL) {
    return false; /* a loss ends it, and until then any thread may set its key */
  }
  unsigned in_main = waiter->endless ? RW_WAIT_MAIN_THREAD_ENDLESS : RW_WAIT_MAIN_THREAD;
  return (which & (waiter->main_thread ? in_main : RW_WAIT_OTHER_THREAD)) != 0;
}

bool rw_waiters_any(const rw_member *member, unsigned which) {
  const rw_waiter *waiter = LIST_FIRST(&member->waiters);
  while (waiter != NULL && !is_selected(waiter, which)) {
    waiter = LIST_NEXT(waiter, of_member);
  }
  return waiter != NULL;
}

void rw_waiters_find_first_limit(const rw_member *member, unsigned which, rw_wait_limit *first) {
  LIST_EACH (waiter, &member->waiters, of_member) {
    if (is_selected(waiter, which) && waiter->limit.deadline < first->deadline) {
      *first = waiter->limit;
    }
  }
}

void rw_waiters_fail(rw_job *job, rw_member *member, unsigned which, rw_time timeout,
                     const rw_error *cause) {
  LIST_EACH_SAFE (waiter, &member->waiters, of_member) {
    if (is_selected(waiter, which) && waiter->limit.timeout == timeout) {
      upb_StringView subject = subject_of(waiter);
      rw_error error = *cause;
      /* A program that gave a timeout is ready for that outcome, and may be for no other. */
      error.code = waiter->endless ? error.code : RW_DEADLINE_EXCEEDED;
      rw_error_prefix(&error, "nobody is left to %s \"%.*s\"", waiter->kind->verb,
                      RW_VIEW(subject));
      rw_waiter_fail(job, waiter, &error);
    }
  }
}

rw_waiter *rw_waiters_find(const rw_member *member, uint64_t id) {
  rw_waiter *waiter = LIST_FIRST(&member->waiters);
  while (waiter != NULL && waiter->id != id) {
    waiter = LIST_NEXT(waiter, of_member);
  }
  return waiter;
}

bool rw_waiters_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_waiter *waiter = rw_waiters_find(member, id);
  if (waiter == NULL) {
    return false;
  }
  upb_StringView subject = subject_of(waiter);
  rw_error error = rw_error_of(RW_DEADLINE_EXCEEDED, "nobody %s \"%.*s\"%s", waiter->kind->past,
                               RW_VIEW(subject), job->whole.lost > 0 ? "; a worker is lost" : "");
  rw_waiter_fail(job, waiter, &error);
  return true;
}

void rw_waiters_end_generation(rw_job *job, rw_group *group, const rw_error *reason) {
  LIST_EACH_SAFE (waiter, &group->waiters, of_group) {
    rw_waiter_fail(job, waiter, reason);
  }
}

void rw_waiters_member_gone(rw_job *job, rw_member *member) {
  LIST_EACH_SAFE (waiter, &member->waiters, of_member) {
    rw_error error;
    rw_worker_fail_gone(&member->row, &error);
    rw_waiter_fail(job, waiter, &error);
  }
}
