/* Keeps the progress counters, and writes them into each heartbeat. */
#include "agent/heartbeat_report.h"

#include <string.h>

#include "client/client.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"
#include "common/membership/stall_detector.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/server.h"

rw_status rw_heartbeat_report_set(rw_heartbeat_report *report, const char *name, uint64_t value,
                                  rw_error *error) {
  name = name == NULL ? RW_DEFAULT_COUNTER : name;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_name_check_string("counter", name, error));
  rw_lock(&report->lock);
  size_t at = 0;
  while (at < report->count && strcmp(report->counters[at].name, name) != 0) {
    at++;
  }
  const char *monitored = report->runtime->settings.progress_name;
  bool stepped = strcmp(name, monitored[0] == '\0' ? RW_DEFAULT_COUNTER : monitored) == 0 &&
                 at < RW_MAX_COUNTERS &&
                 (at == report->count || report->counters[at].value != value);
  if (at < RW_MAX_COUNTERS) {
    rw_text_copy(report->counters[at].name, sizeof report->counters[at].name, name);
    report->counters[at].value = value;
    report->count += at == report->count;
  }
  rw_unlock(&report->lock);
  if (stepped) {
    rw_activity_step(report->runtime->activity, value);
  }
  if (at == RW_MAX_COUNTERS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "\"%s\" would be one more than the %d counters that a worker may have: use the "
                   "same names again",
                   name, RW_MAX_COUNTERS);
  }
  return RW_OK;
}

static void take_sample(rw_timer *timer) {
  rw_heartbeat_report *report = RW_CONTAINER(timer, rw_heartbeat_report, sampling);
  uint64_t calls = 0;
  size_t serving = rw_server_activity(report->server, &calls);
  size_t calling = rw_client_activity(report->client, &calls); /* until their callbacks return */
  bool busy = serving + calling > 0 || rw_watchers_is_pending(report->watchers);
  rw_lock(&report->lock);
  report->sampled_idle = !busy && calls == report->calls;
  report->calls = calls;
  rw_unlock(&report->lock);
}

void rw_heartbeat_report_init(rw_heartbeat_report *report, rw_server *server, rw_client *client,
                              rw_watchers *watchers, const rw_runtime *runtime) {
  *report = (rw_heartbeat_report){server,
                                  client,
                                  watchers,
                                  runtime,
                                  .lock = RW_MUTEX(RW_LOCK_HEARTBEAT_REPORT),
                                  .sampling.fire = take_sample};
}

void rw_heartbeat_report_fill(rw_heartbeat_report *report, rankwire_v1_Beat *beat,
                              upb_Arena *arena) {
  char problem[RW_BULK_PROBLEM_SIZE];
  if (rw_bulk_poller_problem(report->runtime->bulk_poller, problem)) {
    rankwire_v1_Beat_set_bulk_problem(beat, rw_view_copy(problem, arena));
  }
  rankwire_v1_Activity *activity = rankwire_v1_Beat_mutable_activity(beat, arena);
  rw_activity_report(report->runtime->activity, activity, arena);
  rankwire_v1_Activity_set_evict_stalled(activity, report->runtime->settings.evict_stalled);
  rw_lock(&report->lock);
  rankwire_v1_Beat_set_busy(beat, !report->sampled_idle);
  report->sampled_idle = false;
  rw_timer_start(report->runtime->heartbeats, &report->sampling, 0);
  for (size_t i = 0; i < report->count; i++) {
    rankwire_v1_Counter *counter = rankwire_v1_Beat_add_counters(beat, arena);
    rankwire_v1_Counter_set_name(counter, rw_view_copy(report->counters[i].name, arena));
    rankwire_v1_Counter_set_value(counter, report->counters[i].value);
  }
  rw_unlock(&report->lock);
}
