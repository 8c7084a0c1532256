/* Keeps the list of waits and the counts of collectives, and writes them into a report. */
#include "common/telemetry/activity.h"

#include <pthread.h>
#include <rankwire/worker_table.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"
#include "common/telemetry/steps.h"
#include "common/threads/nesting.h"

typedef TAILQ_HEAD(wait_list, rw_wait) wait_list;

typedef struct process_group {
  uint64_t id;
  int32_t rank;
  uint64_t entered;
} process_group;

/* Without reports of progress, the usual step is taken from the times at which the main thread's
 * waits end, once there are this many. Those that follow within this time count as one. */
enum { FEWEST_WAITS = 5 };
static const rw_time shortest_gap = RW_SECOND / 4;

struct rw_activity {
  atomic_int references;
  _Atomic pthread_t main_thread;
  atomic_int breakpoints;
  _Atomic rw_time paused_at;
  rw_trace trace;

  rw_mutex lock;
  wait_list main_waits; /* both with the oldest first */
  wait_list other_waits;
  rw_time main_active_at;
  rw_time handlers_active_at;

  rw_steps steps;
  rw_time step_began; /* 0 before the first report of progress */
  rw_time step_waited;
  rw_time waiting_since; /* the start of the main thread's waiting that is not counted there yet */

  uint64_t waits_ended;
  rw_time gap_began;
  rw_steps gaps;

  process_group groups[RW_MAX_REPORTED_GROUPS]; /* the one that was used last comes first */
  size_t group_count;
  rw_wait last_entered; /* its `group` is 0 if there is none */
  char last_operation[RW_MAX_OPERATION + 1];
};

rw_activity *rw_activity_create(void) {
  rw_activity *activity = RW_NEW(rw_activity);
  activity->references = 1;
  rw_mutex_init(&activity->lock, RW_LOCK_ACTIVITY);
  rw_trace_init(&activity->trace);
  TAILQ_INIT(&activity->main_waits);
  TAILQ_INIT(&activity->other_waits);
  activity->main_active_at = activity->handlers_active_at = rw_now();
  return activity;
}

rw_activity *rw_activity_ref(rw_activity *activity) {
  activity->references++;
  return activity;
}

void rw_activity_unref(rw_activity *activity) {
  if (--activity->references == 0) {
    free(activity);
  }
}

rw_trace *rw_activity_trace(rw_activity *activity) { return &activity->trace; }

void rw_activity_start(rw_activity *activity) { activity->main_thread = pthread_self(); }

bool rw_activity_in_main_thread(const rw_activity *activity) {
  return pthread_equal(activity->main_thread, pthread_self());
}

static wait_list *list_of(rw_activity *activity, const rw_wait *wait) {
  return wait->thread == rankwire_v1_Wait_MAIN ? &activity->main_waits : &activity->other_waits;
}

/* Before the main thread's waits change, and at the end of a step. */
static void count_waiting(rw_activity *activity, rw_time now) {
  if (!TAILQ_EMPTY(&activity->main_waits)) {
    activity->step_waited += RW_MAX(now - activity->waiting_since, 0);
  }
  activity->waiting_since = now;
}

static void note_main_activity(rw_activity *activity, rw_time now) {
  activity->main_active_at = now;
  if (activity->waits_ended++ == 0) {
    activity->gap_began = now;
  } else if (now - activity->gap_began >= shortest_gap) {
    rw_steps_add(&activity->gaps, now - activity->gap_began, 0);
    activity->gap_began = now;
  }
}

void rw_wait_begin(rw_activity *activity, rw_wait *wait) {
  if (wait->began != 0) {
    return;
  }
  if (wait->thread == rankwire_v1_Wait_BACKGROUND && rw_activity_in_main_thread(activity)) {
    wait->thread = rankwire_v1_Wait_MAIN;
  } else if (wait->thread == rankwire_v1_Wait_BACKGROUND && rw_this_nesting.depth > 0) {
    wait->thread = rankwire_v1_Wait_HANDLER;
  }
  wait->began = rw_now();
  wait->thread_id = rw_trace_thread();
  wait->since = wait->since != 0 ? wait->since : wait->began;
  rw_lock(&activity->lock);
  count_waiting(activity, wait->began);
  TAILQ_INSERT_TAIL(list_of(activity, wait), wait, order);
  rw_unlock(&activity->lock);
}

static void trace_wait(rw_activity *activity, const rw_wait *wait, rw_time now) {
  if (rw_trace_is_recording(&activity->trace)) {
    rw_trace_add(&activity->trace,
                 &(rw_trace_span){RW_SPAN_WAIT, wait->began, now, wait->operation, wait->subject,
                                  wait->worker, wait->sequence, wait->thread_id});
  }
}

void rw_wait_end(rw_activity *activity, rw_wait *wait) {
  if (wait->began == 0) {
    return;
  }
  rw_time now = rw_now();
  trace_wait(activity, wait, now);
  rw_lock(&activity->lock);
  count_waiting(activity, now);
  TAILQ_REMOVE(list_of(activity, wait), wait, order);
  if (wait->thread == rankwire_v1_Wait_MAIN) {
    note_main_activity(activity, now);
  } else if (wait->thread == rankwire_v1_Wait_HANDLER) {
    activity->handlers_active_at = now;
  }
  rw_unlock(&activity->lock);
  wait->began = 0;
}

void rw_activity_trace_open_waits(rw_activity *activity) {
  rw_lock(&activity->lock);
  TAILQ_EACH (wait, &activity->main_waits, order) {
    trace_wait(activity, wait, rw_now());
  }
  TAILQ_EACH (wait, &activity->other_waits, order) {
    trace_wait(activity, wait, rw_now());
  }
  rw_unlock(&activity->lock);
}

void rw_activity_step(rw_activity *activity, uint64_t number) {
  rw_lock(&activity->lock);
  rw_time now = rw_now();
  rw_time began = activity->step_began;
  count_waiting(activity, now);
  if (began != 0) {
    rw_steps_add(&activity->steps, now - began, RW_MIN(activity->step_waited, now - began));
  }
  activity->step_waited = 0;
  activity->step_began = activity->main_active_at = now;
  if (!rw_activity_in_main_thread(activity)) {
    activity->handlers_active_at = now;
  }
  rw_unlock(&activity->lock);
  if (began != 0 && rw_trace_is_recording(&activity->trace)) {
    rw_trace_add(&activity->trace,
                 &(rw_trace_span){RW_SPAN_STEP, began, now, "step", .number = number});
  }
}

static size_t find_group(const rw_activity *activity, uint64_t id) {
  size_t at = 0;
  while (at < activity->group_count && activity->groups[at].id != id) {
    at++;
  }
  return at;
}

void rw_activity_enter(rw_activity *activity, uint64_t group, int32_t rank, uint64_t sequence,
                       const char *operation) {
  rw_time now = rw_now();
  rw_lock(&activity->lock);
  size_t at = RW_MIN(find_group(activity, group), (size_t)RW_MAX_REPORTED_GROUPS - 1);
  activity->group_count += at == activity->group_count;
  memmove(activity->groups + 1, activity->groups, at * sizeof *activity->groups);
  activity->groups[0] = (process_group){group, rank, sequence};
  if (operation != NULL) {
    rw_text_copy(activity->last_operation, sizeof activity->last_operation, operation);
    activity->last_entered =
        (rw_wait){rankwire_v1_Wait_COLLECTIVE, rankwire_v1_Wait_MAIN, activity->last_operation,
                  .group = group, .sequence = sequence};
    note_main_activity(activity, now);
  }
  rw_unlock(&activity->lock);
}

void rw_activity_leave_group(rw_activity *activity, uint64_t group) {
  rw_lock(&activity->lock);
  size_t at = find_group(activity, group);
  if (at < activity->group_count) {
    memmove(activity->groups + at, activity->groups + at + 1,
            (--activity->group_count - at) * sizeof *activity->groups);
  }
  if (activity->last_entered.group == group) {
    activity->last_entered.group = 0;
  }
  rw_unlock(&activity->lock);
}

void rw_activity_set_breakpoint(rw_activity *activity, bool stopped) {
  activity->breakpoints += stopped ? 1 : -1;
  activity->paused_at = rw_now();
}

void rw_activity_note_pause(rw_activity *activity) { activity->paused_at = rw_now(); }

bool rw_activity_was_paused(const rw_activity *activity, rw_time span) {
  /* What is typed into the debugger must still time out, and so must a poll. */
  return activity->breakpoints == 0 && span >= RW_SECOND && activity->paused_at != 0 &&
         rw_now() - activity->paused_at < span;
}

static upb_StringView view_of(const char *text, size_t limit, upb_Arena *arena) {
  char cleaned[RW_MAX_NAME + 1];
  rw_text_clean(cleaned, limit + 1, text == NULL ? "" : text);
  return rw_view_copy(cleaned, arena);
}

static float seconds_between(rw_time earlier, rw_time later) {
  return (float)rw_seconds(RW_MAX(later - earlier, RW_MICROSECOND));
}

static rankwire_v1_Wait *report_wait(const rw_activity *activity, const rw_wait *wait, rw_time now,
                                     rankwire_v1_Activity *report, upb_Arena *arena) {
  rankwire_v1_Wait *out = rankwire_v1_Activity_add_waits(report, arena);
  rankwire_v1_Wait_set_kind(out, (int32_t)wait->kind);
  rankwire_v1_Wait_set_thread(out, (int32_t)wait->thread);
  rankwire_v1_Wait_set_operation(out, view_of(wait->operation, RW_MAX_OPERATION, arena));
  rankwire_v1_Wait_set_subject(out, view_of(wait->subject, RW_MAX_SUBJECT, arena));
  rankwire_v1_Wait_set_worker(out, view_of(wait->worker, RW_MAX_NAME, arena));
  rankwire_v1_Wait_set_waited(out, seconds_between(wait->since, now));
  rw_time deadline = wait->deadline;
  if (deadline != 0 && deadline != RW_NEVER && activity->paused_at < wait->since) {
    rankwire_v1_Wait_set_left(out, seconds_between(now, deadline));
  }
  rankwire_v1_Wait_set_request(out, wait->request);
  rankwire_v1_Wait_set_group(out, wait->group);
  rankwire_v1_Wait_set_sequence(out, wait->sequence);
  rankwire_v1_Wait_set_peer(out, wait->peer);
  return out;
}

static void report_waits(const rw_activity *activity, rw_time now, rankwire_v1_Activity *report,
                         upb_Arena *arena) {
  if (!TAILQ_EMPTY(&activity->main_waits)) {
    report_wait(activity, TAILQ_FIRST(&activity->main_waits), now, report, arena);
  } else if (activity->last_entered.group != 0) {
    /* A thread that has done something since was not waiting then. */
    rw_wait presumed = activity->last_entered;
    presumed.since = activity->main_active_at;
    rankwire_v1_Wait_set_presumed(report_wait(activity, &presumed, now, report, arena), true);
  }
  const rw_wait *wait = TAILQ_FIRST(&activity->other_waits);
  for (int i = 1; i < RW_MAX_REPORTED_WAITS && wait != NULL; i++, wait = TAILQ_NEXT(wait, order)) {
    report_wait(activity, wait, now, report, arena);
  }
}

static void report_steps(const rw_activity *activity, rankwire_v1_Activity *report,
                         upb_Arena *arena) {
  rw_step_summary summary = rw_steps_summarize(&activity->steps);
  if (summary.median_time > 0) {
    rankwire_v1_Steps *steps = rankwire_v1_Activity_mutable_steps(report, arena);
    rankwire_v1_Steps_set_median_time(steps, (float)rw_seconds(summary.median_time));
    rankwire_v1_Steps_set_median_work(steps, (float)rw_seconds(summary.median_work));
    rankwire_v1_Steps_set_low_work(steps, (float)rw_seconds(summary.low_work));
    rankwire_v1_Activity_set_usual_step(report, (float)rw_seconds(summary.median_time));
  } else if (activity->waits_ended >= FEWEST_WAITS) {
    rw_time gap = activity->gaps.count > 1 ? rw_steps_summarize(&activity->gaps).median_time : 0;
    rankwire_v1_Activity_set_usual_step(report, (float)rw_seconds(RW_MAX(gap, shortest_gap)));
  }
}

void rw_activity_report(rw_activity *activity, rankwire_v1_Activity *report, upb_Arena *arena) {
  rw_lock(&activity->lock);
  rw_time now = rw_now();
  report_waits(activity, now, report, arena);
  report_steps(activity, report, arena);
  for (const process_group *each = activity->groups;
       each < activity->groups + activity->group_count; each++) {
    rankwire_v1_ProcessGroup *group = rankwire_v1_Activity_add_groups(report, arena);
    rankwire_v1_ProcessGroup_set_id(group, each->id);
    rankwire_v1_ProcessGroup_set_rank(group, each->rank);
    rankwire_v1_ProcessGroup_set_entered(group, each->entered);
  }
  rankwire_v1_Activity_set_main_idle(report, seconds_between(activity->main_active_at, now));
  rankwire_v1_Activity_set_handlers_idle(report,
                                         seconds_between(activity->handlers_active_at, now));
  rw_unlock(&activity->lock);
  rankwire_v1_Activity_set_at_breakpoint(report, activity->breakpoints > 0);
}
