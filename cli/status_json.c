/* A job's status, or a list of jobs, as JSON. Whoever owns the stream checks it for errors. */
#include <inttypes.h>
#include <math.h>

#include "cli/status.h"
#include "common/base/memory.h"

static const char *or_null(const char *number) { return number[0] == '\0' ? "null" : number; }

static const char *boolean(bool value) { return value ? "true" : "false"; }

/* Cleaned text is UTF-8 without control characters, which leaves two characters to escape. */
static void write_string(FILE *out, const char *cleaned) {
  (void)putc('"', out);
  for (const char *at = cleaned; *at != '\0'; at++) {
    if (*at == '"' || *at == '\\') {
      (void)putc('\\', out);
    }
    (void)putc(*at, out);
  }
  (void)putc('"', out);
}

/* Writes `"key": "text", `, with null for empty text. */
static void write_text(FILE *out, const char *key, const char *cleaned) {
  (void)fprintf(out, "\"%s\": %s", key, cleaned[0] == '\0' ? "null" : "");
  if (cleaned[0] != '\0') {
    write_string(out, cleaned);
  }
  (void)fprintf(out, ", ");
}

/* The same for a number, with null for one that is not finite. */
static void write_number(FILE *out, const char *key, double value, int decimals) {
  if (isfinite(value)) {
    (void)fprintf(out, "\"%s\": %.*f, ", key, decimals, value);
  } else {
    (void)fprintf(out, "\"%s\": null, ", key);
  }
}

static void write_states(FILE *out, uint64_t generation, const size_t counts[RW_LOST + 1]) {
  (void)fprintf(out, "\"generation\": %" PRIu64 ", \"states\": {", generation);
  for (size_t state = 0; state <= RW_LOST; state++) {
    (void)fprintf(out, "%s\"%s\": %zu", state == 0 ? "" : ", ",
                  rw_worker_state_name((rw_worker_state)state), counts[state]);
  }
  (void)putc('}', out);
}

static void write_job_list(FILE *out, const rw_job_view *view) {
  (void)fprintf(out, "{\"jobs\": [");
  for (size_t i = 0; i < view->job_count; i++) {
    rw_job_totals row = rw_job_view_listed(view->jobs[i]);
    (void)fprintf(out, "%s{", i == 0 ? "" : ", ");
    write_text(out, "tenant", row.tenant);
    write_text(out, "job", row.name);
    if (row.launch[0] != '\0') {
      write_text(out, "launch", row.launch);
    }
    write_states(out, row.generation, row.counts);
    (void)putc('}', out);
  }
  (void)fprintf(out, "]}\n");
}

static void write_groups(FILE *out, const rankwire_v1_JobStatus *status) {
  size_t count = 0;
  const rankwire_v1_GroupStatus *const *groups = rankwire_v1_JobStatus_groups(status, &count);
  for (size_t i = 0; i < count; i++) {
    rw_job_totals row = rw_job_view_group(groups[i]);
    (void)fprintf(out, "%s{", i == 0 ? ", \"groups\": [" : ", ");
    write_text(out, "name", row.name);
    write_states(out, row.generation, row.counts);
    (void)fprintf(out, "}%s", i + 1 == count ? "]" : "");
  }
}

static void write_row(FILE *out, const rw_job_row *row) {
  if (row->rank == RW_NO_RANK) {
    (void)fprintf(out, "{\"rank\": null, ");
  } else {
    (void)fprintf(out, "{\"rank\": %d, ", row->rank);
  }
  write_text(out, "name", row->name);
  if (row->group[0] != '\0') {
    write_text(out, "group", row->group);
    (void)fprintf(out,
                  row->group_rank == RW_NO_RANK ? "\"group_rank\": null, " : "\"group_rank\": %d, ",
                  row->group_rank);
  }
  write_text(out, "ip", row->address.ip);
  if (row->address.port == 0) {
    (void)fprintf(out, "\"port\": null, ");
  } else {
    (void)fprintf(out, "\"port\": %d, ", row->address.port);
  }
  write_text(out, "state", rw_worker_state_name(row->state));
  write_text(out, "cause", row->cause);
  (void)fprintf(out, "\"heartbeat_age\": %s, \"progress\": %s, ", or_null(row->heartbeat_age),
                or_null(row->progress));
  write_text(out, "waits_in", row->waits_in);
  write_number(out, "waited", row->waited, 2);
  write_number(out, "step_time", row->step_time, 6);
  write_number(out, "wait_share", row->wait_share, 3);
  (void)fprintf(out, "\"blocking\": %s, \"slow\": %s, \"at_breakpoint\": %s}",
                boolean(row->blocking), boolean(row->slow), boolean(row->at_breakpoint));
}

static void write_rows(FILE *out, const rw_job_view *view, const char *key, size_t first,
                       size_t count) {
  (void)fprintf(out, ", \"%s\": [", key);
  for (size_t i = 0; i < count; i++) {
    rw_job_row row = rw_job_view_row(view, first + i);
    (void)fprintf(out, "%s", i == 0 ? "" : ", ");
    write_row(out, &row);
  }
  (void)putc(']', out);
}

static void write_ranks(FILE *out, const char *key, const int32_t *ranks, size_t count) {
  (void)fprintf(out, ", \"%s\": [", key);
  for (size_t i = 0; i < count; i++) {
    (void)fprintf(out, "%s%d", i == 0 ? "" : ", ", ranks[i]);
  }
  (void)putc(']', out);
}

static void write_snapshots(FILE *out, const rankwire_v1_JobStatus *status) {
  size_t count = 0;
  const rankwire_v1_SnapshotStatus *const *snapshots =
      rankwire_v1_JobStatus_snapshots(status, &count);
  (void)fprintf(out, ", \"snapshots\": [");
  for (size_t i = 0; i < count; i++) {
    char name[RW_MAX_NAME + 1];
    rw_job_view_text(name, rankwire_v1_SnapshotStatus_name(snapshots[i]));
    (void)fprintf(out, "%s{", i == 0 ? "" : ", ");
    write_text(out, "name", name);
    (void)fprintf(out, "\"version\": %" PRIu64 ", \"bytes\": %" PRIu64,
                  rankwire_v1_SnapshotStatus_version(snapshots[i]),
                  rankwire_v1_SnapshotStatus_size(snapshots[i]));
    size_t workers = 0;
    const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(snapshots[i], &workers);
    write_ranks(out, "holders", ranks, workers);
    ranks = rankwire_v1_SnapshotStatus_fetchers(snapshots[i], &workers);
    write_ranks(out, "fetchers", ranks, workers);
    if (rankwire_v1_SnapshotStatus_more_holders(snapshots[i]) > 0) {
      (void)fprintf(out, ", \"holders_without_rank\": %" PRIu32,
                    rankwire_v1_SnapshotStatus_more_holders(snapshots[i]));
    }
    if (rankwire_v1_SnapshotStatus_shards(snapshots[i]) > 0) {
      (void)fprintf(out, ", \"shards\": %" PRId32, rankwire_v1_SnapshotStatus_shards(snapshots[i]));
    }
    (void)putc('}', out);
  }
  (void)putc(']', out);
  if (rankwire_v1_JobStatus_more_snapshots(status) > 0) {
    (void)fprintf(out, ", \"more_snapshots\": %" PRIu64,
                  rankwire_v1_JobStatus_more_snapshots(status));
  }
}

/* The ranks for which `holds` is true. */
static void write_marked(FILE *out, const rw_job_view *view, const char *key,
                         bool (*holds)(const rankwire_v1_WorkerStatus *)) {
  (void)fprintf(out, ", \"%s\": [", key);
  for (size_t rank = 0, found = 0; rank < view->worker_count; rank++) {
    if (holds(view->workers[rank])) {
      (void)fprintf(out, "%s%zu", found++ == 0 ? "" : ", ", rank);
    }
  }
  (void)putc(']', out);
}

static void write_verdict(FILE *out, const rankwire_v1_JobStatus *status) {
  size_t count = 0;
  const upb_StringView *sentences = rankwire_v1_JobStatus_verdict(status, &count);
  (void)fprintf(out, ", \"verdict\": [");
  for (size_t i = 0; i < count; i++) {
    (void)fprintf(out, "%s", i == 0 ? "" : ", ");
    write_string(out, rw_job_view_line(sentences[i]).text);
  }
  (void)putc(']', out);
}

static void write_events(FILE *out, const rankwire_v1_JobStatus *status) {
  static const char *const kinds[] = {[rankwire_v1_JobEvent_LOST] = "LOST",
                                      [rankwire_v1_JobEvent_JOINED] = "JOINED",
                                      [rankwire_v1_JobEvent_REGROUPED] = "REGROUPED"};
  size_t count = 0;
  const rankwire_v1_JobEvent *const *events = rankwire_v1_JobStatus_events(status, &count);
  (void)fprintf(out, ", \"events\": [");
  for (size_t i = 0; i < count; i++) {
    /* A later coordinator may know more kinds. */
    uint32_t kind = (uint32_t)rankwire_v1_JobEvent_kind(events[i]);
    (void)fprintf(out, "%s{", i == 0 ? "" : ", ");
    write_text(out, "kind", kind < RW_COUNT(kinds) ? kinds[kind] : "");
    write_number(out, "age", rankwire_v1_JobEvent_age(events[i]), 2);
    (void)fprintf(out, "\"text\": ");
    write_string(out, rw_job_view_line(rankwire_v1_JobEvent_text(events[i])).text);
    (void)putc('}', out);
  }
  (void)putc(']', out);
}

void rw_status_write_json(FILE *out, const rw_job_view *view) {
  if (view->status == NULL) {
    write_job_list(out, view);
    return;
  }
  char text[RW_MAX_NAME + 1];
  (void)putc('{', out);
  rw_job_view_text(text, rankwire_v1_JobStatus_tenant(view->status));
  write_text(out, "tenant", text);
  rw_job_view_text(text, rankwire_v1_JobStatus_job(view->status));
  write_text(out, "job", text);
  (void)fprintf(out, "\"generation\": %" PRIu64, rankwire_v1_JobStatus_generation(view->status));
  write_rows(out, view, "workers", 0, view->worker_count);
  write_rows(out, view, "candidates", view->worker_count, view->candidate_count);
  write_groups(out, view->status);
  write_snapshots(out, view->status);
  write_marked(out, view, "blocking", rankwire_v1_WorkerStatus_blocking);
  write_marked(out, view, "slow", rankwire_v1_WorkerStatus_slow);
  write_verdict(out, view->status);
  write_events(out, view->status);
  (void)fprintf(out, "}\n");
}
