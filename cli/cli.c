/* The error and usage messages that the subcommands share. */
#include "cli/cli.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int rw_cli_failed(const rw_error *error) {
  rw_say("%s", error->message);
  return EXIT_FAILURE;
}

void rw_cli_usage(const char *command, const char *format, ...) {
  char problem[RW_ERROR_SIZE];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(problem, sizeof problem, format, arguments);
  va_end(arguments);
  rw_say("%s; see `rankwire %s%s--help`", problem, command, command[0] == '\0' ? "" : " ");
  exit(RW_EXIT_USAGE);
}

void rw_cli_exit(int status) {
  if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
    rw_say("cannot write to standard output: %s", strerror(errno));
    status = EXIT_FAILURE;
  }
  exit(status);
}

void rw_cli_help(const char *text) {
  (void)fputs(text, stdout);
  rw_cli_exit(EXIT_SUCCESS);
}
