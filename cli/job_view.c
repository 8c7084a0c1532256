/* Fetches a job's status or a list of jobs from a coordinator, and makes it fit to print. */
#include "cli/job_view.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/config/setting_text.h"

rw_status rw_job_view_find(const rw_options *options, rw_endpoints *coordinators, bool *given,
                           rw_error *error) {
  rw_value named = rw_value_of("--coordinator", options->coordinator);
  named = rw_value_or(named, rw_value_from_variable("RANKWIRE_COORDINATOR"));
  named = rw_value_or(named, rw_value_from_variable("RANKWIRE_MASTER"));
  if (named.size > 0) {
    *given = true;
    return rw_endpoints_parse(named.source, named.text, "", coordinators, error);
  }
  *coordinators = (rw_endpoints){1, {{.host = "127.0.0.1", .port = RW_DEFAULT_PORT}}};
  return RW_OK;
}

rw_status rw_job_view_open(rw_job_view *view, const rw_options *options, rw_role role,
                           rw_error *error) {
  bool given = false;
  RW_TRY(rw_job_view_find(options, &view->coordinators, &given, error));
  RW_TRY(rw_runtime_create(options, role, &view->runtime, error));
  view->arena = rw_arena_create();
  rw_status status = rw_job_view_refresh(view, error);
  if (status == RW_UNAVAILABLE && !given) {
    return rw_fail(error, status,
                   "no job answers at %s: give --coordinator the address that `rankwire run` "
                   "printed, or that of the job's RANKWIRE_MASTER",
                   rw_endpoints_format(&view->coordinators).text);
  }
  return status;
}

static rw_status fetch(const rw_job_view *view, upb_Arena *arena, const rankwire_v1_JobStatus **job,
                       const rankwire_v1_JobList **list, rw_error *error) {
  rw_status_query about = {view->runtime, &view->coordinators, view->tenant, view->launch};
  if (view->listing != RW_LIST_ALWAYS) {
    rw_status status = rw_status_fetch(&about, arena, job, error);
    bool named = view->runtime->settings.job[0] != '\0';
    bool not_one = status == RW_INVALID_ARGUMENT || (status == RW_NOT_FOUND && !named);
    if (!not_one || view->listing == RW_LIST_NEVER) {
      return status;
    }
  }
  return rw_status_list(&about, arena, list, error);
}

rw_status rw_job_view_refresh(rw_job_view *view, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_JobStatus *job = NULL;
  const rankwire_v1_JobList *list = NULL;
  rw_status status = fetch(view, arena, &job, &list, error);
  if (status != RW_OK) {
    upb_Arena_Free(arena);
    return status;
  }
  upb_Arena_Free(view->arena);
  view->arena = arena;
  view->status = job;
  view->worker_count = view->candidate_count = view->job_count = 0;
  if (job != NULL) {
    view->workers = rankwire_v1_JobStatus_workers(job, &view->worker_count);
    view->candidates = rankwire_v1_JobStatus_candidates(job, &view->candidate_count);
  } else {
    view->jobs = rankwire_v1_JobList_jobs(list, &view->job_count);
  }
  return RW_OK;
}

void rw_job_view_close(rw_job_view *view) {
  if (view->runtime != NULL) {
    upb_Arena_Free(view->arena);
    rw_runtime_destroy(view->runtime);
  }
}

void rw_job_view_text(char out[RW_MAX_NAME + 1], upb_StringView text) {
  char raw[RW_MAX_NAME + 1];
  rw_view_to_string(raw, sizeof raw, text);
  rw_text_clean(out, sizeof raw, raw);
}

rw_text_line rw_job_view_line(upb_StringView text) {
  rw_text_line raw;
  rw_text_line line;
  rw_view_to_string(raw.text, sizeof raw.text, text);
  rw_text_clean(line.text, sizeof line.text, raw.text);
  return line;
}

static double known(bool given, double value) {
  return given && isfinite(value) && value >= 0 ? value : NAN;
}

static void read_diagnosis(const rankwire_v1_WorkerStatus *status, rw_job_row *row) {
  rw_job_view_text(row->waits_in, rankwire_v1_WorkerStatus_waits_in(status));
  row->waited = known(row->waits_in[0] != '\0', rankwire_v1_WorkerStatus_waited(status));
  bool timed = rankwire_v1_WorkerStatus_has_step_time(status);
  row->step_time = known(timed, rankwire_v1_WorkerStatus_step_time(status));
  row->wait_share = known(timed, rankwire_v1_WorkerStatus_wait_share(status));
  row->blocking = rankwire_v1_WorkerStatus_blocking(status);
  row->slow = rankwire_v1_WorkerStatus_slow(status);
  row->at_breakpoint = rankwire_v1_WorkerStatus_at_breakpoint(status);
}

rw_job_row rw_job_view_row(const rw_job_view *view, size_t index) {
  bool member = index < view->worker_count;
  const rankwire_v1_WorkerStatus *status =
      member ? view->workers[index] : view->candidates[index - view->worker_count];
  rw_job_row row = {.rank = member ? (rw_rank)index : RW_NO_RANK};
  read_diagnosis(status, &row);
  const rankwire_v1_Worker *worker = rankwire_v1_WorkerStatus_worker(status);
  if (worker == NULL) {
    return row;
  }
  row.state = (rw_worker_state)rankwire_v1_Worker_state(worker);
  rw_job_view_text(row.name, rankwire_v1_Worker_name(worker));
  rw_job_view_text(row.group, rankwire_v1_Worker_group(worker));
  row.group_rank = rankwire_v1_Worker_group_rank(worker);
  rw_job_view_text(row.cause, rankwire_v1_Worker_cause(worker));
  upb_StringView ip = rankwire_v1_Worker_ip(worker);
  uint16_t port = (uint16_t)rankwire_v1_Worker_port(worker);
  if (ip.size == 0 || !rw_address_from_ip(ip.data, ip.size, port, &row.address)) {
    row.address = (rw_address){0};
  }
  double age = rankwire_v1_WorkerStatus_heartbeat_age(status);
  if (rankwire_v1_WorkerStatus_has_heartbeat_age(status) && isfinite(age)) {
    (void)snprintf(row.heartbeat_age, sizeof row.heartbeat_age, "%.2f", age);
  }
  if (rankwire_v1_WorkerStatus_has_progress(status)) {
    (void)snprintf(row.progress, sizeof row.progress, "%" PRIu64,
                   rankwire_v1_WorkerStatus_progress(status));
  }
  return row;
}

/* A later coordinator may know more states. */
static void copy_counts(size_t to[RW_LOST + 1], const uint32_t *counts, size_t states) {
  for (size_t state = 0; state < RW_MIN(states, (size_t)RW_LOST + 1); state++) {
    to[state] = counts[state];
  }
}

rw_job_totals rw_job_view_listed(const rankwire_v1_JobSummary *summary) {
  rw_job_totals row = {.generation = rankwire_v1_JobSummary_generation(summary)};
  rw_job_view_text(row.tenant, rankwire_v1_JobSummary_tenant(summary));
  rw_job_view_text(row.name, rankwire_v1_JobSummary_job(summary));
  rw_job_view_text(row.launch, rankwire_v1_JobSummary_launch(summary));
  size_t states = 0;
  const uint32_t *counts = rankwire_v1_JobSummary_workers(summary, &states);
  copy_counts(row.counts, counts, states);
  return row;
}

rw_job_totals rw_job_view_group(const rankwire_v1_GroupStatus *group) {
  rw_job_totals row = {.generation = rankwire_v1_GroupStatus_generation(group)};
  rw_job_view_text(row.name, rankwire_v1_GroupStatus_name(group));
  size_t states = 0;
  const uint32_t *counts = rankwire_v1_GroupStatus_workers(group, &states);
  copy_counts(row.counts, counts, states);
  return row;
}

void rw_job_view_count(const rw_job_view *view, size_t counts[RW_LOST + 1]) {
  memset(counts, 0, (RW_LOST + 1) * sizeof *counts);
  for (size_t i = 0; i < view->worker_count + view->candidate_count; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    if (row.state <= RW_LOST && (i < view->worker_count || row.group[0] != '\0')) {
      counts[row.state]++;
    }
  }
}

rw_text_line rw_job_view_states(const size_t counts[RW_LOST + 1]) {
  rw_text_line line = {""};
  for (size_t state = 0, used = 0; state <= RW_LOST; state++) {
    if (counts[state] > 0) {
      used += (size_t)snprintf(line.text + used, sizeof line.text - used, "%s%zu %s",
                               used == 0 ? "" : ", ", counts[state],
                               rw_worker_state_name((rw_worker_state)state));
    }
  }
  return line;
}

rw_text_line rw_job_view_summary(const rw_job_view *view) {
  rw_text_line line;
  if (view->status == NULL) {
    (void)snprintf(line.text, sizeof line.text, "%zu job%s", view->job_count,
                   view->job_count == 1 ? "" : "s");
    return line;
  }
  char job[RW_MAX_NAME + 1];
  size_t counts[RW_LOST + 1];
  rw_job_view_text(job, rankwire_v1_JobStatus_job(view->status));
  rw_job_view_count(view, counts);
  /* A name and a few numbers always fit. */
  size_t used = (size_t)snprintf(
      line.text, sizeof line.text, "job \"%s\", generation %" PRIu64 ": %.200s", job,
      rankwire_v1_JobStatus_generation(view->status), rw_job_view_states(counts).text);
  size_t waiting = 0;
  for (size_t i = 0; i < view->candidate_count; i++) {
    waiting += rw_job_view_row(view, view->worker_count + i).group[0] == '\0';
  }
  if (waiting > 0) {
    (void)snprintf(line.text + used, sizeof line.text - used, "; %zu waiting", waiting);
  }
  return line;
}
