/* The `rankwire` command: runs the subcommand that its first argument names. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "common/base/memory.h"
#include "common/config/unknown_variables.h"
#include "common/membership/features.h"

static const char version[] = "rankwire " RW_VERSION "\n";

static const char help[] =
    "Usage: rankwire COMMAND [ARGUMENT]...\n"
    "\n"
    "  run          start the workers of a job, and restart or replace those that fail\n"
    "  status       show a job's workers and whom it waits for, or list a coordinator's jobs\n"
    "  stack        print the Python stack of every thread of the workers\n"
    "  evict        declare a worker lost, so that it is killed and replaced\n"
    "  debug        attach to a worker that waits in breakpoint()\n"
    "  trace        record all workers' calls, waits and steps, for Perfetto\n"
    "  dashboard    serve a live page of the job, on loopback\n"
    "  call         call a function on a worker, and print the reply\n"
    "  coordinator  coordinate the jobs of many tenants\n"
    "  remove       remove a job from its coordinator\n"
    "  certs        make an authority, or a certificate\n"
    "  doctor       check the address, the credentials, the coordinator, CUDA and NCCL\n"
    "\n"
    "  -h, --help   show this, or after a command, its own help\n"
    "  --version    show the version\n";

static const struct {
  const char *name;
  int (*enter)(int argc, char **argv);
} commands[] = {
    {"run", rw_cli_run},       {"status", rw_cli_status}, {"call", rw_cli_call},
    {"certs", rw_cli_certs},   {"doctor", rw_cli_doctor}, {"coordinator", rw_cli_coordinator},
    {"remove", rw_cli_remove}, {"stack", rw_cli_stack},   {"evict", rw_cli_evict},
    {"debug", rw_cli_debug},   {"trace", rw_cli_trace},   {"dashboard", rw_cli_dashboard},
};

static int dispatch(int argc, char **argv) {
  if (argc < 2) {
    (void)fputs(help, stderr);
    return RW_EXIT_USAGE;
  }
  const char *word = argv[1];
  if (strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
    rw_cli_help(help);
  }
  if (strcmp(word, "--version") == 0) {
    rw_cli_help(version);
  }
  for (size_t i = 0; i < RW_COUNT(commands); i++) {
    if (strcmp(word, commands[i].name) == 0) {
      /* The doctor has them in its report. */
      if (commands[i].enter != rw_cli_doctor) {
        rw_unknown_variables_warn();
      }
      return commands[i].enter(argc - 1, argv + 1);
    }
  }
  if (word[0] == '-') {
    rw_cli_usage("", "unknown option %s: a command's options follow it", word);
  }
  rw_cli_usage("", "unknown command %s", word);
}

int main(int argc, char **argv) {
  /* The first socket or pipe would take the number of a closed standard stream, and get our output.
   * /dev/null, opened in the wrong direction, holds the number and still fails as a closed one
   * does. */
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
    if (fcntl(fd, F_GETFD) < 0) {
      (void)open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    }
  }
  rw_cli_exit(dispatch(argc, argv));
}
