/* `rankwire doctor`: what would keep a worker on this host from its job, and the remedies. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/doctor/report.h"
#include "cli/flags.h"
#include "common/base/memory.h"
#include "common/base/text.h"

static const char help[] =
    "Usage: rankwire doctor [OPTION]...\n"
    "Checks the settings, credentials, address, coordinator, CUDA and NCCL that a worker would\n"
    "have here, and gives a remedy for each problem. It changes nothing.\n"
    "\n" RW_COORDINATOR_HELP RW_JOB_HELP;

typedef struct check {
  const char *topic;
  void (*run)(rw_report *report);
  int seconds;
  const char *remedy; /* if it hangs or crashes */
} check;

static const char resolver_remedy[] =
    "check the name servers in /etc/resolv.conf, or give IP addresses";

static const check checks[] = {
    {"credentials", rw_check_credentials, 5, "check the file system that holds them"},
    {"coordinator", rw_check_coordinator_name, 3, resolver_remedy},
    {"address", rw_check_address, 3, resolver_remedy},
    {"coordinator", rw_check_coordinator, 10, "try `rankwire status` with RANKWIRE_LOG=debug"},
    /* Without persistence mode, a healthy driver takes seconds for each GPU. */
    {"cuda", rw_check_cuda, 30, "check nvidia-smi, and look for NVRM in dmesg"},
    {"nccl", rw_check_nccl, 10, "install NCCL again, and check LD_LIBRARY_PATH"},
};

void rw_report_add(rw_report *report, rw_severity severity, const char *format, ...) {
  static const char *const names[RW_SEVERITIES] = {"ok", "note", "warning", "problem"};
  va_list arguments;
  va_start(arguments, format);
  rw_text_line line = rw_text_format(format, arguments);
  va_end(arguments);
  report->counts[severity]++;
  printf("%-7s  %-11s  %s\n", names[severity], report->topic, line.text);
  (void)fflush(stdout);
}

/* `ended` hangs up when the child has exited. */
static void await_check(rw_report *report, const check *which, pid_t child, int ended) {
  if (poll(&(struct pollfd){.fd = ended}, 1, which->seconds * 1000) == 0) {
    /* It is not waited for: inside a stuck driver, even SIGKILL may not end it. */
    kill(child, SIGKILL);
    rw_report_add(report, RW_PROBLEM, "the check did not end within %d s: %s", which->seconds,
                  which->remedy);
    return;
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) {
    rw_report_add(report, RW_PROBLEM, "the check crashed (%s): %s",
                  WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited", which->remedy);
  }
}

/* In a process of its own, a check that hangs or crashes is only one more problem to report. */
static rw_status run_in_child(rw_report *report, const check *which, rw_error *error) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot make a pipe: %s", strerror(errno));
  }
  report->topic = which->topic;
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* A server may hang up on us. */
    (void)signal(SIGPIPE, SIG_IGN);
    which->run(report);
    _exit(0);
  }
  rw_status status = child > 0 ? RW_OK
                               : rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot start a process: %s",
                                         strerror(errno));
  close(ends[1]);
  if (status == RW_OK) {
    await_check(report, which, child, ends[0]);
  }
  close(ends[0]);
  return status;
}

static int run_checks(rw_report *report) {
  rw_error error;
  report->topic = "settings";
  if (rw_check_settings(report, &error) != RW_OK) {
    rw_cli_usage("doctor", "%s", error.message);
  }
  /* If it were ignored, a child's status would be lost. */
  (void)signal(SIGCHLD, SIG_DFL);
  for (size_t i = 0; i < RW_COUNT(checks); i++) {
    if (run_in_child(report, &checks[i], &error) != RW_OK) {
      return rw_cli_failed(&error);
    }
  }
  int problems = report->counts[RW_PROBLEM];
  int warnings = report->counts[RW_WARNING];
  printf("%d problem%s, %d warning%s\n", problems, problems == 1 ? "" : "s", warnings,
         warnings == 1 ? "" : "s");
  return problems == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int rw_cli_doctor(int argc, char **argv) {
  static const struct option table[] = {RW_COORDINATOR_FLAG, RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"doctor", help, table, .options = &options};
  /* It has no flag of its own, so this reads them all. */
  (void)rw_flags_next(&flags, argc, argv);

  rw_report *report =
      mmap(NULL, sizeof *report, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (report == MAP_FAILED) {
    rw_say("cannot map memory: %s", strerror(errno));
    return EXIT_FAILURE;
  }
  report->options = options;
  int status = run_checks(report);
  rw_settings_cleanse(&report->settings);
  munmap(report, sizeof *report);
  return status;
}
