/* `rankwire status`: the worker table, for people or as JSON. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/job_view.h"
#include "common/base/memory.h"

static const char help[] =
    "Usage: rankwire status [OPTION]...\n"
    "Shows the workers of a running job.\n"
    "\n"
    "  --json                 print one JSON object\n" RW_COORDINATOR_HELP RW_JOB_HELP;

static const char *or_else(const char *text, const char *fallback) {
  return text[0] == '\0' ? fallback : text;
}

static rw_address_text address_of(const rw_job_row *row) {
  return row->address.port == 0 ? (rw_address_text){"-"} : rw_address_format(&row->address);
}

static void print_table(const rw_job_view *view) {
  int name_width = (int)strlen("NAME");
  int address_width = (int)strlen("ADDRESS");
  for (size_t i = 0; i < view->worker_count; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    name_width = RW_MAX(name_width, (int)strlen(row.name));
    address_width = RW_MAX(address_width, (int)strlen(address_of(&row).text));
  }
  printf("RANK  %-*s  %-*s  STATE      HEARTBEAT  PROGRESS\n", name_width, "NAME", address_width,
         "ADDRESS");
  for (size_t i = 0; i < view->worker_count; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    char age[sizeof row.heartbeat_age + 1] = "-";
    if (row.heartbeat_age[0] != '\0') {
      (void)snprintf(age, sizeof age, "%ss", row.heartbeat_age);
    }
    printf("%-4d  %-*s  %-*s  %-9s  %-9s  %s", row.rank, name_width, or_else(row.name, "-"),
           address_width, address_of(&row).text, rw_worker_state_name(row.state), age,
           or_else(row.progress, "-"));
    if (row.cause[0] != '\0') {
      printf("  (%s)", row.cause);
    }
    putchar('\n');
  }
}

/* Cleaned text is UTF-8 without control characters, which leaves two characters to escape. */
static void print_json_text(const char *key, const char *cleaned) {
  if (cleaned[0] == '\0') {
    printf("\"%s\": null, ", key);
    return;
  }
  printf("\"%s\": \"", key);
  for (const char *at = cleaned; *at != '\0'; at++) {
    if (*at == '"' || *at == '\\') {
      putchar('\\');
    }
    putchar(*at);
  }
  printf("\", ");
}

static void print_json_row(const rw_job_row *row) {
  printf("{\"rank\": %d, ", row->rank);
  print_json_text("name", row->name);
  print_json_text("ip", row->address.ip);
  if (row->address.port == 0) {
    printf("\"port\": null, ");
  } else {
    printf("\"port\": %d, ", row->address.port);
  }
  print_json_text("state", rw_worker_state_name(row->state));
  print_json_text("cause", row->cause);
  printf("\"heartbeat_age\": %s, \"progress\": %s}", or_else(row->heartbeat_age, "null"),
         or_else(row->progress, "null"));
}

static void print_json(const rw_job_view *view) {
  char text[RW_MAX_NAME + 1];
  putchar('{');
  rw_job_view_text(text, rankwire_v1_JobStatus_tenant(view->status));
  print_json_text("tenant", text);
  rw_job_view_text(text, rankwire_v1_JobStatus_job(view->status));
  print_json_text("job", text);
  printf("\"generation\": %" PRIu64 ", \"workers\": [",
         rankwire_v1_JobStatus_generation(view->status));
  for (size_t i = 0; i < view->worker_count; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    printf("%s", i == 0 ? "" : ", ");
    print_json_row(&row);
  }
  printf("]}\n");
}

int rw_cli_status(int argc, char **argv) {
  static const struct option flags[] = {
      {"json", no_argument, NULL, RW_FLAG_OWN}, RW_COORDINATOR_FLAG, RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  void (*print)(const rw_job_view *) = print_table;
  for (int flag = 0; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
    if (flag == 'h') {
      return rw_cli_help(help);
    }
    if (flag == RW_FLAG_OWN) {
      print = print_json;
    } else if (!rw_flags_take(flag, &options)) {
      return rw_cli_bad_option("status", flag, argv);
    }
  }
  if (optind < argc) {
    return rw_cli_usage("status", "unexpected argument \"%s\"", argv[optind]);
  }

  rw_job_view view = {0};
  rw_error error;
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_OBSERVER, &error);
  if (status == RW_OK) {
    print(&view);
  }
  rw_job_view_close(&view);
  return status == RW_OK ? RW_EXIT_DONE : rw_cli_failed(&error);
}
