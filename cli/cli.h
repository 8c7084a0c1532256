/* The subcommands of `rankwire`, and the messages and exit statuses that they share. */
#pragma once

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/text.h"

enum { RW_EXIT_USAGE = 2 };

/* `argv[0]` is the subcommand's name, and getopt_long has not been used yet. Each returns the exit
 * status. */
int rw_cli_run(int argc, char **argv);
int rw_cli_coordinator(int argc, char **argv);
int rw_cli_status(int argc, char **argv);
int rw_cli_stack(int argc, char **argv);
int rw_cli_evict(int argc, char **argv);
int rw_cli_debug(int argc, char **argv);
int rw_cli_trace(int argc, char **argv);
int rw_cli_dashboard(int argc, char **argv);
int rw_cli_call(int argc, char **argv);
int rw_cli_remove(int argc, char **argv);
int rw_cli_certs(int argc, char **argv);
int rw_cli_doctor(int argc, char **argv);

/* Says the message, and returns EXIT_FAILURE. */
int rw_cli_failed(const rw_error *error);

/* Says what is wrong and where the help of `command` ("certs issue") is, and exits. */
RW_PRINTF(2) _Noreturn void rw_cli_usage(const char *command, const char *format, ...);

/* Exits with `status`, or with EXIT_FAILURE if standard output could not be written. */
_Noreturn void rw_cli_exit(int status);
/* Writes `text` to standard output, and exits. */
_Noreturn void rw_cli_help(const char *text);
