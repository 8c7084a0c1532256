/* Reads a report, whatever its sender has put in it. */
#include "coordinator/diagnosis/report.h"

#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"

/* A year at most, so that sums and small multiples cannot overflow. */
static rw_time span_of(float seconds) { return RW_MIN(rw_span(seconds), RW_SECOND * 86400 * 365); }

static void read_text(char *out, size_t capacity, upb_StringView text) {
  char raw[RW_MAX_SUBJECT + 1];
  rw_view_to_string(raw, sizeof raw, text);
  rw_text_clean(out, capacity, raw);
}

static void read_wait(const rankwire_v1_Wait *wire, rw_time now, rw_reported_wait *wait) {
  rw_time left = span_of(rankwire_v1_Wait_left(wire));
  wait->kind = (rankwire_v1_Wait_Kind)rankwire_v1_Wait_kind(wire);
  wait->thread = (rankwire_v1_Wait_Thread)rankwire_v1_Wait_thread(wire);
  wait->presumed = rankwire_v1_Wait_presumed(wire);
  wait->peer = rankwire_v1_Wait_peer(wire);
  wait->request = rankwire_v1_Wait_request(wire);
  wait->group = rankwire_v1_Wait_group(wire);
  wait->sequence = rankwire_v1_Wait_sequence(wire);
  wait->since = now - span_of(rankwire_v1_Wait_waited(wire));
  wait->deadline = left == 0 ? RW_NEVER : now + left;
  read_text(wait->operation, sizeof wait->operation, rankwire_v1_Wait_operation(wire));
  read_text(wait->subject, sizeof wait->subject, rankwire_v1_Wait_subject(wire));
}

rw_report *rw_report_from_wire(const rankwire_v1_Activity *activity, rw_time now,
                               rw_find_worker_fn *find_worker, const void *context) {
  size_t wait_count = 0;
  size_t group_count = 0;
  const rankwire_v1_Wait *const *waits = rankwire_v1_Activity_waits(activity, &wait_count);
  const rankwire_v1_ProcessGroup *const *groups =
      rankwire_v1_Activity_groups(activity, &group_count);
  wait_count = RW_MIN(wait_count, (size_t)RW_MAX_REPORTED_WAITS);
  group_count = RW_MIN(group_count, (size_t)RW_MAX_REPORTED_GROUPS);
  rw_report *report = gpr_malloc(sizeof *report + (wait_count * sizeof(rw_reported_wait)) +
                                 (group_count * sizeof(rw_reported_group)));
  *report = (rw_report){.at = now,
                        .main_idle = span_of(rankwire_v1_Activity_main_idle(activity)),
                        .handlers_idle = span_of(rankwire_v1_Activity_handlers_idle(activity)),
                        .usual_step = span_of(rankwire_v1_Activity_usual_step(activity)),
                        .at_breakpoint = rankwire_v1_Activity_at_breakpoint(activity),
                        .evict_stalled = rankwire_v1_Activity_evict_stalled(activity),
                        .group_count = group_count,
                        .groups = (rw_reported_group *)(report->waits + wait_count),
                        .wait_count = wait_count};
  const rankwire_v1_Steps *steps = rankwire_v1_Activity_steps(activity);
  if (steps != NULL) {
    report->median_time = span_of(rankwire_v1_Steps_median_time(steps));
    report->median_work = span_of(rankwire_v1_Steps_median_work(steps));
    report->low_work = span_of(rankwire_v1_Steps_low_work(steps));
  }
  for (size_t i = 0; i < wait_count; i++) {
    read_wait(waits[i], now, &report->waits[i]);
    if (report->waits[i].kind == rankwire_v1_Wait_CALL) {
      report->waits[i].peer = find_worker(context, rankwire_v1_Wait_worker(waits[i]));
    }
  }
  for (size_t i = 0; i < group_count; i++) {
    report->groups[i] = (rw_reported_group){rankwire_v1_ProcessGroup_id(groups[i]),
                                            rankwire_v1_ProcessGroup_rank(groups[i]),
                                            rankwire_v1_ProcessGroup_entered(groups[i])};
  }
  return report;
}
