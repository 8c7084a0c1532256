/* `rankwire status`: the worker table or the list of jobs, for people or as JSON, once or live. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/job_view.h"
#include "common/base/memory.h"

static const char help[] =
    "Usage: rankwire status [OPTION]...\n"
    "Shows the workers and snapshots of a running job. Where several jobs match, or none, it\n"
    "lists the jobs.\n"
    "\n"
    "  --list                 list the jobs, even if there is just one\n"
    "  --tenant NAME          only this tenant's, for an admin\n" RW_LAUNCH_HELP
    "  --watch                show them twice a second, until Ctrl-C or the job's end\n"
    "  --json                 print a JSON object, on one line\n" RW_COORDINATOR_HELP RW_JOB_HELP;

enum { WATCH_MILLISECONDS = 500, HEADING_LINES = 2 };

typedef struct list_row {
  char tenant[RW_MAX_NAME + 1];
  char job[RW_MAX_NAME + 1];
  char launch[RW_MAX_NAME + 1];
  uint64_t generation;
  size_t counts[RW_LOST + 1];
} list_row;

/* A later coordinator may know more states. */
static void copy_counts(size_t to[RW_LOST + 1], const uint32_t *counts, size_t states) {
  for (size_t state = 0; state < RW_MIN(states, (size_t)RW_LOST + 1); state++) {
    to[state] = counts[state];
  }
}

static list_row row_of(const rankwire_v1_JobSummary *summary) {
  list_row row = {.generation = rankwire_v1_JobSummary_generation(summary)};
  rw_job_view_text(row.tenant, rankwire_v1_JobSummary_tenant(summary));
  rw_job_view_text(row.job, rankwire_v1_JobSummary_job(summary));
  rw_job_view_text(row.launch, rankwire_v1_JobSummary_launch(summary));
  size_t states = 0;
  const uint32_t *counts = rankwire_v1_JobSummary_workers(summary, &states);
  copy_counts(row.counts, counts, states);
  return row;
}

/* `room`, at least 1, is how many lines may follow the heading. Returns how many did. */
static size_t print_job_list(const rw_job_view *view, size_t room) {
  size_t shown = view->job_count <= room ? view->job_count : room - 1;
  int tenant_width = (int)strlen("TENANT");
  int job_width = (int)strlen("JOB");
  int launch_width = 0; /* with its gap; the column is left out if no job has a launch */
  for (size_t i = 0; i < shown; i++) {
    list_row row = row_of(view->jobs[i]);
    tenant_width = RW_MAX(tenant_width, (int)strlen(row.tenant));
    job_width = RW_MAX(job_width, (int)strlen(row.job));
    if (row.launch[0] != '\0') {
      launch_width = RW_MAX(launch_width, (int)RW_MAX(strlen(row.launch), strlen("LAUNCH")) + 2);
    }
  }
  puts(rw_job_view_summary(view).text);
  printf("%-*s  %-*s  %-*.*sGENERATION  WORKERS\n", tenant_width, "TENANT", job_width, "JOB",
         launch_width, launch_width, "LAUNCH");
  for (size_t i = 0; i < shown; i++) {
    list_row row = row_of(view->jobs[i]);
    printf("%-*s  %-*s  %-*.*s%-10" PRIu64 "  %s\n", tenant_width, row.tenant, job_width, row.job,
           launch_width, launch_width, row.launch[0] == '\0' ? "-" : row.launch, row.generation,
           rw_job_view_states(row.counts).text);
  }
  if (shown < view->job_count) {
    printf("and %zu more\n", view->job_count - shown);
  }
  return RW_MIN(view->job_count, room);
}

static void print_json_states(uint64_t generation, const size_t counts[RW_LOST + 1]) {
  printf("\"generation\": %" PRIu64 ", \"states\": {", generation);
  for (size_t state = 0; state <= RW_LOST; state++) {
    printf("%s\"%s\": %zu", state == 0 ? "" : ", ", rw_worker_state_name((rw_worker_state)state),
           counts[state]);
  }
  putchar('}');
}

static void print_json_job_list(const rw_job_view *view) {
  printf("{\"jobs\": [");
  for (size_t i = 0; i < view->job_count; i++) {
    list_row row = row_of(view->jobs[i]);
    printf("%s{", i == 0 ? "" : ", ");
    rw_cli_print_json_text("tenant", row.tenant);
    rw_cli_print_json_text("job", row.job);
    if (row.launch[0] != '\0') {
      rw_cli_print_json_text("launch", row.launch);
    }
    print_json_states(row.generation, row.counts);
    putchar('}');
  }
  printf("]}\n");
}

static const char *or_else(const char *text, const char *fallback) {
  return text[0] == '\0' ? fallback : text;
}

static rw_address_text address_of(const rw_job_row *row) {
  return row->address.port == 0 ? (rw_address_text){"-"} : rw_address_format(&row->address);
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
  printf("%-4s  %-*s  %-*s  %-9s  %-9s  %s", rank, name_width, or_else(row->name, "-"),
         address_width, address_of(row).text, rw_worker_state_name(row->state), age,
         or_else(row->progress, "-"));
  const char *remark =
      or_else(row->cause,
              row->state == RW_UNINITED && row->rank == RW_NO_RANK ? "waits for a regroup" : "");
  if (remark[0] != '\0') {
    printf("  (%s)", remark);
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

typedef struct group_row {
  char name[RW_MAX_NAME + 1];
  uint64_t generation;
  size_t counts[RW_LOST + 1];
} group_row;

static group_row read_group(const rankwire_v1_GroupStatus *group) {
  group_row row = {.generation = rankwire_v1_GroupStatus_generation(group)};
  rw_job_view_text(row.name, rankwire_v1_GroupStatus_name(group));
  size_t states = 0;
  const uint32_t *counts = rankwire_v1_GroupStatus_workers(group, &states);
  copy_counts(row.counts, counts, states);
  return row;
}

/* As print_snapshots. */
static size_t print_groups(const rankwire_v1_JobStatus *status, size_t room) {
  size_t count = 0;
  const rankwire_v1_GroupStatus *const *groups = rankwire_v1_JobStatus_groups(status, &count);
  count = RW_MIN(count, room);
  for (size_t i = 0; i < count; i++) {
    group_row row = read_group(groups[i]);
    printf("group \"%s\", generation %" PRIu64 ": %s\n", row.name, row.generation,
           rw_job_view_states(row.counts).text);
  }
  return count;
}

static void print_json_groups(const rankwire_v1_JobStatus *status) {
  size_t count = 0;
  const rankwire_v1_GroupStatus *const *groups = rankwire_v1_JobStatus_groups(status, &count);
  for (size_t i = 0; i < count; i++) {
    group_row row = read_group(groups[i]);
    printf("%s{", i == 0 ? ", \"groups\": [" : ", ");
    rw_cli_print_json_text("name", row.name);
    print_json_states(row.generation, row.counts);
    printf("}%s", i + 1 == count ? "]" : "");
  }
}

/* `room` is as for print_job_list. Returns how many lines it printed, with the heading. */
static size_t print_table(const rw_job_view *view, size_t room) {
  if (view->status == NULL) {
    return HEADING_LINES + print_job_list(view, room);
  }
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
  printf("RANK  %-*s  %-*s  STATE      HEARTBEAT  PROGRESS\n", name_width, "NAME", address_width,
         "ADDRESS");
  for (size_t i = 0; i < shown; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    print_row(&row, name_width, address_width);
  }
  if (shown < rows) {
    printf("and %zu more\n", rows - shown);
  }
  rows = RW_MIN(rows, room);
  rows += print_groups(view->status, room - rows);
  return HEADING_LINES + rows + print_snapshots(view->status, room - rows);
}

static void print_json_row(const rw_job_row *row) {
  if (row->rank == RW_NO_RANK) {
    printf("{\"rank\": null, ");
  } else {
    printf("{\"rank\": %d, ", row->rank);
  }
  rw_cli_print_json_text("name", row->name);
  if (row->group[0] != '\0') {
    rw_cli_print_json_text("group", row->group);
    printf(row->group_rank == RW_NO_RANK ? "\"group_rank\": null, " : "\"group_rank\": %d, ",
           row->group_rank);
  }
  rw_cli_print_json_text("ip", row->address.ip);
  if (row->address.port == 0) {
    printf("\"port\": null, ");
  } else {
    printf("\"port\": %d, ", row->address.port);
  }
  rw_cli_print_json_text("state", rw_worker_state_name(row->state));
  rw_cli_print_json_text("cause", row->cause);
  printf("\"heartbeat_age\": %s, \"progress\": %s}", or_else(row->heartbeat_age, "null"),
         or_else(row->progress, "null"));
}

static void print_json_rows(const rw_job_view *view, const char *key, size_t first, size_t count) {
  printf(", \"%s\": [", key);
  for (size_t i = 0; i < count; i++) {
    rw_job_row row = rw_job_view_row(view, first + i);
    printf("%s", i == 0 ? "" : ", ");
    print_json_row(&row);
  }
  putchar(']');
}

static void print_json_ranks(const char *key, const int32_t *ranks, size_t count) {
  printf(", \"%s\": [", key);
  for (size_t i = 0; i < count; i++) {
    printf("%s%d", i == 0 ? "" : ", ", ranks[i]);
  }
  putchar(']');
}

static void print_json_snapshots(const rankwire_v1_JobStatus *status) {
  size_t count = 0;
  const rankwire_v1_SnapshotStatus *const *snapshots =
      rankwire_v1_JobStatus_snapshots(status, &count);
  printf(", \"snapshots\": [");
  for (size_t i = 0; i < count; i++) {
    char name[RW_MAX_NAME + 1];
    rw_job_view_text(name, rankwire_v1_SnapshotStatus_name(snapshots[i]));
    printf("%s{", i == 0 ? "" : ", ");
    rw_cli_print_json_text("name", name);
    printf("\"version\": %" PRIu64 ", \"bytes\": %" PRIu64,
           rankwire_v1_SnapshotStatus_version(snapshots[i]),
           rankwire_v1_SnapshotStatus_size(snapshots[i]));
    size_t workers = 0;
    const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(snapshots[i], &workers);
    print_json_ranks("holders", ranks, workers);
    ranks = rankwire_v1_SnapshotStatus_fetchers(snapshots[i], &workers);
    print_json_ranks("fetchers", ranks, workers);
    if (rankwire_v1_SnapshotStatus_more_holders(snapshots[i]) > 0) {
      printf(", \"holders_without_rank\": %" PRIu32,
             rankwire_v1_SnapshotStatus_more_holders(snapshots[i]));
    }
    if (rankwire_v1_SnapshotStatus_shards(snapshots[i]) > 0) {
      printf(", \"shards\": %" PRId32, rankwire_v1_SnapshotStatus_shards(snapshots[i]));
    }
    putchar('}');
  }
  putchar(']');
  if (rankwire_v1_JobStatus_more_snapshots(status) > 0) {
    printf(", \"more_snapshots\": %" PRIu64, rankwire_v1_JobStatus_more_snapshots(status));
  }
}

static void print_json(const rw_job_view *view) {
  if (view->status == NULL) {
    print_json_job_list(view);
    return;
  }
  char text[RW_MAX_NAME + 1];
  putchar('{');
  rw_job_view_text(text, rankwire_v1_JobStatus_tenant(view->status));
  rw_cli_print_json_text("tenant", text);
  rw_job_view_text(text, rankwire_v1_JobStatus_job(view->status));
  rw_cli_print_json_text("job", text);
  printf("\"generation\": %" PRIu64, rankwire_v1_JobStatus_generation(view->status));
  print_json_rows(view, "workers", 0, view->worker_count);
  print_json_rows(view, "candidates", view->worker_count, view->candidate_count);
  print_json_groups(view->status);
  print_json_snapshots(view->status);
  printf("}\n");
}

/* Prints over the `drawn` lines of the previous table, and returns its own count. A line that
 * wrapped or scrolled away would spoil that count, so the table is cut to the window. */
static size_t redraw_table(const rw_job_view *view, size_t drawn, const struct winsize *window) {
  if (drawn > 0) {
    printf("\r\033[%zuA\033[J", drawn);
  }
  printf("\033[?7l");
  /* The window's last line is the cursor's. */
  drawn = print_table(view, (size_t)RW_MAX(window->ws_row - HEADING_LINES - 1, 1));
  printf("\033[?7h");
  return drawn;
}

/* Returns how many lines the next update may print over. */
static size_t print_update(const rw_job_view *view, bool json, size_t drawn) {
  struct winsize window;
  if (json) {
    print_json(view);
  } else if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row > 0) {
    return redraw_table(view, drawn, &window);
  } else {
    print_table(view, SIZE_MAX);
    putchar('\n');
  }
  return 0;
}

/* There is nothing to undo, and a coordinator that is slow to answer must not delay the end. */
static void end_watch(int signal_number RW_UNUSED) { _exit(EXIT_SUCCESS); }

static rw_status watch(rw_job_view *view, bool json, rw_error *error) {
  (void)signal(SIGINT, end_watch);
  (void)signal(SIGPIPE, end_watch);
  /* An update leaves in one write, so that it does not flicker. */
  static char buffer[1 << 16];
  (void)setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
  rw_status status = RW_OK;
  for (size_t drawn = 0; status == RW_OK; status = rw_job_view_refresh(view, error)) {
    drawn = print_update(view, json, drawn);
    if (fflush(stdout) != 0) {
      return rw_fail(error, RW_UNKNOWN, "cannot write to standard output: %s", strerror(errno));
    }
    /* With no events asked for, only the reader's going away ends this early. */
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, WATCH_MILLISECONDS) > 0) {
      return RW_OK;
    }
  }
  if (status != RW_UNAVAILABLE && status != RW_NOT_FOUND) {
    return status;
  }
  rw_say("the %s at %s is gone", view->status == NULL ? "coordinator" : "job",
         rw_endpoints_format(&view->coordinators).text);
  return RW_OK;
}

int rw_cli_status(int argc, char **argv) {
  enum { FLAG_JSON = RW_FLAG_OWN, FLAG_WATCH, FLAG_LIST };
  static const struct option table[] = {{"json", no_argument, NULL, FLAG_JSON},
                                        {"watch", no_argument, NULL, FLAG_WATCH},
                                        {"list", no_argument, NULL, FLAG_LIST},
                                        RW_TENANT_FLAG,
                                        RW_LAUNCH_FLAG,
                                        RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_job_view view = {.listing = RW_LIST_UNLESS_ONE};
  bool json = false;
  bool live = false;
  rw_flags flags = {"status", help, table, .options = &options};
  while (rw_flags_next(&flags, argc, argv)) {
    json |= flags.flag == FLAG_JSON;
    live |= flags.flag == FLAG_WATCH;
    view.listing = flags.flag == FLAG_LIST ? RW_LIST_ALWAYS : view.listing;
  }
  view.tenant = flags.tenant;
  view.launch = flags.launch;
  rw_error error;
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_OBSERVER, &error);
  if (status == RW_OK && live) {
    status = watch(&view, json, &error);
  } else if (status == RW_OK && json) {
    print_json(&view);
  } else if (status == RW_OK) {
    print_table(&view, SIZE_MAX);
  }
  rw_job_view_close(&view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
