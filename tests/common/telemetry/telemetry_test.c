/* The audit log's limits and escapes, and the bounds on metrics. */
#include <criterion/criterion.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/telemetry/audit.h"
#include "common/telemetry/metrics.h"

static rw_audit *open_on(int descriptor) {
  char path[64];
  (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  rw_audit *audit = NULL;
  rw_error error;
  cr_assert_eq(rw_audit_open(path, &audit, &error), RW_OK, "%s", error.message);
  return audit;
}

static void record(rw_audit *audit, rw_audit_kind kind, const char *event, const char *tenant,
                   int count) {
  for (int i = 0; i < count; i++) {
    rw_audit_record(audit, kind, &(rw_audit_entry){.event = event, .tenant = tenant});
  }
}

/* The number of lines that hold `text`, where one that has a count stands for so many. */
static long count_events(int file, const char *text) {
  FILE *lines = fdopen(dup(file), "r");
  cr_assert_eq(fseek(lines, 0, SEEK_SET), 0);
  long total = 0;
  for (char line[4096]; fgets(line, sizeof line, lines) != NULL;) {
    const char *count = strstr(line, "\"count\":");
    if (strstr(line, text) != NULL) {
      total += count == NULL ? 1 : strtol(strchr(count, ':') + 1, NULL, 10);
    }
  }
  (void)fclose(lines);
  return total;
}

Test(audit, a_flood_is_rationed_and_reported_and_costs_others_nothing) {
  int file = memfd_create("audit", 0);
  rw_audit *audit = open_on(file);
  record(audit, RW_AUDIT_REFUSAL, "refused", "loud", 50000);
  record(audit, RW_AUDIT_MEMBERSHIP, "lost", "loud", 1);
  record(audit, RW_AUDIT_MEMBERSHIP, "joined", "loud", 50000);
  record(audit, RW_AUDIT_MEMBERSHIP, "joined", "quiet", 4096);
  record(audit, RW_AUDIT_REFUSAL, "refused", "quiet", 3);
  long dropped = (long)rw_audit_dropped(audit);
  rw_audit_close(audit);
  cr_assert_eq(count_events(file, "\"joined\",\"tenant\":\"quiet\""), 4096);
  cr_assert_eq(count_events(file, "\"refused\",\"tenant\":\"quiet\""), 3);
  cr_assert_eq(count_events(file, "\"lost\""), 1);
  cr_assert_lt(count_events(file, "\"refused\",\"tenant\":\"loud\""), 400);
  cr_assert_lt(count_events(file, "\"joined\",\"tenant\":\"loud\""), 22000);
  cr_assert_eq(count_events(file, "\"dropped\",\"tenant\":\"loud\""), dropped);
  cr_assert_eq(count_events(file, "\"loud\""), 100001);
}

Test(audit, a_tenant_cannot_spend_the_ration_of_the_admin_who_removes_its_job) {
  int file = memfd_create("audit", 0);
  rw_audit *audit = open_on(file);
  record(audit, RW_AUDIT_REMOVAL, "own", "loud", 50000);
  rw_audit_entry removal = {.event = "job_removed", .tenant = "loud", .charged_tenant = ""};
  for (int i = 0; i < 100; i++) {
    rw_audit_record(audit, RW_AUDIT_REMOVAL, &removal);
  }
  rw_audit_close(audit);
  cr_assert_eq(count_events(file, "\"job_removed\",\"tenant\":\"loud\""), 100);
}

Test(audit, two_writers_of_one_file_keep_their_lines_whole) {
  int file = memfd_create("audit", 0);
  rw_audit *writers[] = {open_on(file), open_on(file)};
  for (int i = 0; i < 4000; i++) {
    record(writers[i % 2], RW_AUDIT_MEMBERSHIP, "joined", "a", 1);
  }
  rw_audit_close(writers[0]);
  rw_audit_close(writers[1]);
  cr_assert_eq(count_events(file, "Z\",\"event\":\"joined\",\"tenant\":\"a\"}\n"), 4000);
}

Test(audit, any_text_stays_inside_its_string) {
  int file = memfd_create("audit", 0);
  rw_audit *audit = open_on(file);
  record(audit, RW_AUDIT_REFUSAL, "\"}\n\\\xff\xc3\xa9", "a", 1);
  rw_audit_close(audit);
  cr_assert_eq(
      count_events(file, "\"event\":\"\\\"}\\\\x0a\\\\\\\\xff\xc3\xa9\",\"tenant\":\"a\"}"), 1);
}

Test(audit, a_pipe_that_nobody_reads_does_not_hang_the_exit, .timeout = 60) {
  int ends[2];
  cr_assert_eq(pipe(ends), 0);
  rw_audit *audit = open_on(ends[1]);
  record(audit, RW_AUDIT_MEMBERSHIP, "joined", "a", 10000);
  rw_audit_close(audit);
  char first = '\0';
  cr_assert(read(ends[0], &first, 1) == 1 && first == '{');
}

Test(metrics, tenants_and_functions_past_the_limits_are_added_up) {
  rw_metrics *metrics = rw_metrics_create();
  for (int i = 0; i < 3000; i++) {
    char tenant[16];
    (void)snprintf(tenant, sizeof tenant, "t%d", i);
    rw_metrics_call(metrics, tenant, "f", RW_WORKER_LOST, 2 * RW_MILLISECOND);
    rw_metrics_add(metrics, tenant, 0, 0, 1);
  }
  struct evbuffer *page = evbuffer_new();
  rw_metrics_write(metrics, page);
  evbuffer_add(page, "", 1);
  const char *text = (const char *)evbuffer_pullup(page, -1);
  cr_assert_not_null(strstr(text, "losses_total{tenant=\"(other)\"} 1976\n"));
  cr_assert_not_null(strstr(text, "function=\"(other)\",code=\"WORKER_LOST\"} 952\n"));
  cr_assert_not_null(strstr(text, "function=\"(other)\",le=\"0.001\"} 0\n"));
  cr_assert_not_null(strstr(text, "function=\"(other)\",le=\"0.005\"} 952\n"));
  cr_assert_not_null(strstr(text, "_sum{tenant=\"(other)\",function=\"(other)\"} 1.904000\n"));
  cr_assert_null(strstr(text, "t2048"));
  evbuffer_free(page);
  rw_metrics_destroy(metrics);
}
