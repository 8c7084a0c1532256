/* `rankwire status`: the worker table or the list of jobs, for people or as JSON, once or live. */
#include "cli/status.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "common/base/memory.h"

static const char help[] =
    "Usage: rankwire status [OPTION]...\n"
    "Shows the workers and snapshots of a running job, whom it waits for, and who is slow. Where\n"
    "several jobs match, or none, it lists the jobs.\n"
    "\n"
    "  --list                 list the jobs, even if there is just one\n"
    "  --tenant NAME          only this tenant's, for an admin\n" RW_LAUNCH_HELP
    "  --watch                show them twice a second, until Ctrl-C or the job's end\n"
    "  --json                 print a JSON object, on one line\n" RW_COORDINATOR_HELP RW_JOB_HELP;

enum { WATCH_MILLISECONDS = 500 };

/* Prints over the `drawn` lines of the previous table, and returns its own count. A line that
 * wrapped or scrolled away would spoil that count, so the table is cut to the window. */
static size_t redraw_table(const rw_job_view *view, size_t drawn, const struct winsize *window) {
  if (drawn > 0) {
    printf("\r\033[%zuA\033[J", drawn);
  }
  printf("\033[?7l");
  /* The window's last line is the cursor's. */
  drawn = rw_status_print_table(view, window->ws_row - 1U,
                                window->ws_col > 0 ? window->ws_col : SIZE_MAX);
  printf("\033[?7h");
  return drawn;
}

/* Returns how many lines the next update may print over. */
static size_t print_update(const rw_job_view *view, bool json, size_t drawn) {
  struct winsize window;
  if (json) {
    rw_status_write_json(stdout, view);
  } else if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row > 0) {
    return redraw_table(view, drawn, &window);
  } else {
    rw_status_print_table(view, SIZE_MAX, SIZE_MAX);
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
    rw_status_write_json(stdout, &view);
  } else if (status == RW_OK) {
    rw_status_print_table(&view, SIZE_MAX, SIZE_MAX);
  }
  rw_job_view_close(&view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
