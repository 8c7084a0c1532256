#include "cli/job_list.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "common/base/memory.h"

typedef struct list_row {
  char tenant[RW_MAX_NAME + 1];
  char job[RW_MAX_NAME + 1];
  char launch[RW_MAX_NAME + 1];
  uint64_t generation;
  size_t counts[RW_LOST + 1];
} list_row;

static list_row row_of(const rankwire_v1_JobSummary *summary) {
  list_row row = {.generation = rankwire_v1_JobSummary_generation(summary)};
  rw_job_view_text(row.tenant, rankwire_v1_JobSummary_tenant(summary));
  rw_job_view_text(row.job, rankwire_v1_JobSummary_job(summary));
  rw_job_view_text(row.launch, rankwire_v1_JobSummary_launch(summary));
  size_t states = 0;
  const uint32_t *counts = rankwire_v1_JobSummary_workers(summary, &states);
  for (size_t state = 0; state < RW_MIN(states, RW_COUNT(row.counts)); state++) {
    row.counts[state] = counts[state];
  }
  return row;
}

size_t rw_job_list_print(const rw_job_view *view, size_t room) {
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

void rw_job_list_print_json(const rw_job_view *view) {
  printf("{\"jobs\": [");
  for (size_t i = 0; i < view->job_count; i++) {
    list_row row = row_of(view->jobs[i]);
    printf("%s{", i == 0 ? "" : ", ");
    rw_cli_print_json_text("tenant", row.tenant);
    rw_cli_print_json_text("job", row.job);
    if (row.launch[0] != '\0') {
      rw_cli_print_json_text("launch", row.launch);
    }
    printf("\"generation\": %" PRIu64 ", \"states\": {", row.generation);
    for (size_t state = 0; state < RW_COUNT(row.counts); state++) {
      printf("%s\"%s\": %zu", state == 0 ? "" : ", ", rw_worker_state_name((rw_worker_state)state),
             row.counts[state]);
    }
    printf("}}");
  }
  printf("]}\n");
}
