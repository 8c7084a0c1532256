/* A job's workers and verdict, or a list of jobs, as a table for people. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli/status.h"
#include "common/base/memory.h"

enum { HEADING_LINES = 2 };

/* `room`, at least 1, is how many lines may follow the heading. Returns how many did. */
static size_t print_job_list(const rw_job_view *view, size_t room) {
  size_t shown = view->job_count <= room ? view->job_count : room - 1;
  int tenant_width = (int)strlen("TENANT");
  int job_width = (int)strlen("JOB");
  int launch_width = 0; /* with its gap; the column is left out if no job has a launch */
  for (size_t i = 0; i < shown; i++) {
    rw_job_totals row = rw_job_view_listed(view->jobs[i]);
    tenant_width = RW_MAX(tenant_width, (int)strlen(row.tenant));
    job_width = RW_MAX(job_width, (int)strlen(row.name));
    if (row.launch[0] != '\0') {
      launch_width = RW_MAX(launch_width, (int)RW_MAX(strlen(row.launch), strlen("LAUNCH")) + 2);
    }
  }
  puts(rw_job_view_summary(view).text);
  printf("%-*s  %-*s  %-*.*sGENERATION  WORKERS\n", tenant_width, "TENANT", job_width, "JOB",
         launch_width, launch_width, "LAUNCH");
  for (size_t i = 0; i < shown; i++) {
    rw_job_totals row = rw_job_view_listed(view->jobs[i]);
    printf("%-*s  %-*s  %-*.*s%-10" PRIu64 "  %s\n", tenant_width, row.tenant, job_width, row.name,
           launch_width, launch_width, row.launch[0] == '\0' ? "-" : row.launch, row.generation,
           rw_job_view_states(row.counts).text);
  }
  if (shown < view->job_count) {
    printf("and %zu more\n", view->job_count - shown);
  }
  return RW_MIN(view->job_count, room);
}

static const char *or_else(const char *text, const char *fallback) {
  return text[0] == '\0' ? fallback : text;
}

static rw_address_text address_of(const rw_job_row *row) {
  return row->address.port == 0 ? (rw_address_text){"-"} : rw_address_format(&row->address);
}

typedef struct duration_text {
  char text[48];
} duration_text;

static duration_text format_duration(double seconds) {
  duration_text shown = {"-"};
  if (seconds < 0.9995) {
    (void)snprintf(shown.text, sizeof shown.text, "%.*fms", seconds < 0.01 ? 2 : 0, seconds * 1e3);
  } else if (!isnan(seconds)) {
    (void)snprintf(shown.text, sizeof shown.text, "%.*fs", seconds < 10 ? 2 : 0, seconds);
  }
  return shown;
}

static const char *remark_on(const rw_job_row *row) {
  if (row->cause[0] != '\0') {
    return row->cause;
  }
  if (row->at_breakpoint) {
    return "at a breakpoint";
  }
  if (row->blocking || row->slow) {
    return row->blocking ? "blocking" : "slow";
  }
  return row->state == RW_UNINITED && row->rank == RW_NO_RANK ? "waits for a regroup" : "";
}

static void print_row(const rw_job_row *row, int name_width, int address_width) {
  char rank[16] = "-";
  if (row->rank != RW_NO_RANK) {
    (void)snprintf(rank, sizeof rank, "%d", row->rank);
  }
  char age[sizeof row->heartbeat_age + 1] = "-";
  if (row->heartbeat_age[0] != '\0') {
    (void)snprintf(age, sizeof age, "%ss", row->heartbeat_age);
  }
  char share[48] = "-";
  if (!isnan(row->wait_share)) {
    (void)snprintf(share, sizeof share, "%.0f%%", 100 * row->wait_share);
  }
  printf("%-4s  %-*s  %-*s  %-9s  %-9s  %-8s  %-6s  %-5s  ", rank, name_width,
         or_else(row->name, "-"), address_width, address_of(row).text,
         rw_worker_state_name(row->state), age, or_else(row->progress, "-"),
         format_duration(row->step_time).text, share);
  printf("%s%s%s", format_duration(row->waited).text, row->waits_in[0] == '\0' ? "" : " in ",
         row->waits_in);
  if (remark_on(row)[0] != '\0') {
    printf("  (%s)", remark_on(row));
  }
  putchar('\n');
}

static rw_rank_text format_ranks(const int32_t *ranks, size_t count) {
  rw_rank_list list = {0};
  for (size_t i = 0; i < count; i++) {
    rw_rank_list_add(&list, ranks[i]);
  }
  return count == 0 ? (rw_rank_text){"no live worker"} : rw_rank_list_format(&list);
}

/* Prints at most `room` lines, and returns how many. */
static size_t print_snapshots(const rankwire_v1_JobStatus *status, size_t room) {
  size_t count = 0;
  const rankwire_v1_SnapshotStatus *const *snapshots =
      rankwire_v1_JobStatus_snapshots(status, &count);
  uint64_t total = count + rankwire_v1_JobStatus_more_snapshots(status);
  if (room == 0) {
    return 0;
  }
  count = RW_MIN(count, total <= room ? room : room - 1);
  for (size_t i = 0; i < count; i++) {
    char name[RW_MAX_NAME + 1];
    rw_job_view_text(name, rankwire_v1_SnapshotStatus_name(snapshots[i]));
    size_t workers = 0;
    const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(snapshots[i], &workers);
    printf("snapshot \"%s\": version %" PRIu64 ", %.1f MB, %sheld by %s", name,
           rankwire_v1_SnapshotStatus_version(snapshots[i]),
           (double)rankwire_v1_SnapshotStatus_size(snapshots[i]) / 1e6,
           rankwire_v1_SnapshotStatus_shards(snapshots[i]) > 0 ? "in shards, all " : "",
           format_ranks(ranks, workers).text);
    if (rankwire_v1_SnapshotStatus_more_holders(snapshots[i]) > 0) {
      printf(", and %" PRIu32 " without a rank",
             rankwire_v1_SnapshotStatus_more_holders(snapshots[i]));
    }
    ranks = rankwire_v1_SnapshotStatus_fetchers(snapshots[i], &workers);
    if (workers > 0) {
      printf("; being fetched by %s", format_ranks(ranks, workers).text);
    }
    putchar('\n');
  }
  if (count < total) {
    printf("and %" PRIu64 " more snapshots\n", total - count);
  }
  return count + (count < total);
}

/* As print_snapshots. */
static size_t print_groups(const rankwire_v1_JobStatus *status, size_t room) {
  size_t count = 0;
  const rankwire_v1_GroupStatus *const *groups = rankwire_v1_JobStatus_groups(status, &count);
  count = RW_MIN(count, room);
  for (size_t i = 0; i < count; i++) {
    rw_job_totals row = rw_job_view_group(groups[i]);
    printf("group \"%s\", generation %" PRIu64 ": %s\n", row.name, row.generation,
           rw_job_view_states(row.counts).text);
  }
  return count;
}

/* As print_job_list. */
static size_t print_job(const rw_job_view *view, size_t room) {
  size_t rows = view->worker_count + view->candidate_count;
  size_t shown = rows <= room ? rows : room - 1;
  int name_width = (int)strlen("NAME");
  int address_width = (int)strlen("ADDRESS");
  for (size_t i = 0; i < shown; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    name_width = RW_MAX(name_width, (int)strlen(row.name));
    address_width = RW_MAX(address_width, (int)strlen(address_of(&row).text));
  }
  puts(rw_job_view_summary(view).text);
  printf("RANK  %-*s  %-*s  STATE      HEARTBEAT  PROGRESS  STEP    WAIT%%  WAITING\n", name_width,
         "NAME", address_width, "ADDRESS");
  for (size_t i = 0; i < shown; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    print_row(&row, name_width, address_width);
  }
  if (shown < rows) {
    printf("and %zu more\n", rows - shown);
  }
  rows = RW_MIN(rows, room);
  rows += print_groups(view->status, room - rows);
  return rows + print_snapshots(view->status, room - rows);
}

/* How many bytes of `text` go on its first line. No character is wider than it has bytes. */
static size_t first_line(const char *text, size_t width) {
  if (strlen(text) <= width) {
    return strlen(text);
  }
  const char *space = memrchr(text + 1, ' ', width);
  if (space != NULL) {
    return (size_t)(space - text);
  }
  size_t size = width;
  while (size > 1 && ((unsigned char)text[size] & 0xC0U) == 0x80) {
    size--;
  }
  return size;
}

/* Returns how many lines the verdict takes, and prints them unless `out` is NULL. */
static size_t wrap_verdict(FILE *out, const rankwire_v1_JobStatus *status, size_t width) {
  size_t count = 0;
  size_t lines = 0;
  const upb_StringView *sentences = rankwire_v1_JobStatus_verdict(status, &count);
  for (size_t i = 0; i < count; i++) {
    rw_text_line sentence = rw_job_view_line(sentences[i]);
    for (const char *rest = sentence.text; *rest != '\0'; lines++) {
      size_t size = first_line(rest, width);
      if (out != NULL) {
        (void)fprintf(out, "%.*s\n", (int)size, rest);
      }
      rest += size + (rest[size] == ' ');
    }
  }
  return lines;
}

size_t rw_status_print_table(const rw_job_view *view, size_t height, size_t width) {
  size_t verdict = view->status == NULL ? 0 : wrap_verdict(NULL, view->status, width);
  size_t lines = 0;
  if (verdict == 0 || height > verdict + HEADING_LINES) {
    size_t room = RW_MAX(height - verdict, (size_t)HEADING_LINES + 1) - HEADING_LINES;
    lines = HEADING_LINES + (view->status == NULL ? print_job_list : print_job)(view, room);
  } else if (height > verdict) {
    puts(rw_job_view_summary(view).text);
    lines = 1;
  }
  return verdict == 0 ? lines : lines + wrap_verdict(stdout, view->status, width);
}
