/* Remembers a job's last few losses and recoveries, for its status. */
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

enum { KEPT = 32 };

struct rw_recent_event {
  rankwire_v1_JobEvent_Kind kind;
  rw_time at;
  char text[RW_ERROR_SIZE / 2];
};

void rw_recent_events_add(rw_job *job, rankwire_v1_JobEvent_Kind kind, const char *format, ...) {
  if (job->events == NULL) {
    job->events = gpr_malloc(KEPT * sizeof *job->events);
  }
  struct rw_recent_event *event = &job->events[job->event_count++ % KEPT];
  va_list arguments;
  va_start(arguments, format);
  rw_text_clean(event->text, sizeof event->text, rw_text_format(format, arguments).text);
  va_end(arguments);
  event->kind = kind;
  event->at = job->detector.awake;
}

void rw_recent_events_describe(const rw_job *job, rankwire_v1_JobStatus *status, upb_Arena *arena) {
  for (size_t i = RW_MAX(job->event_count, KEPT) - KEPT; i < job->event_count; i++) {
    const struct rw_recent_event *event = &job->events[i % KEPT];
    rankwire_v1_JobEvent *shown = rankwire_v1_JobStatus_add_events(status, arena);
    rankwire_v1_JobEvent_set_kind(shown, (int32_t)event->kind);
    rankwire_v1_JobEvent_set_age(shown, (float)rw_seconds(job->detector.awake - event->at));
    rankwire_v1_JobEvent_set_text(shown, rw_view_copy(event->text, arena));
  }
}
