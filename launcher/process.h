/* Starting and ending child processes. */
#pragma once

#include <rankwire/error.h>
#include <stdbool.h>
#include <sys/types.h>

typedef struct rw_process_plan {
  char **program;
  char **environment;
  bool shares_input; /* else it reads /dev/null */
  int output;
  int errors;
} rw_process_plan;

/* Starts the program as the leader of a new process group, with no signal blocked. Only from the
 * main thread: the child is killed when the thread that started it ends. */
RW_MUST_USE rw_status rw_process_start(const rw_process_plan *plan, pid_t *pid, rw_error *error);

/* Signals the group that the child `pid` leads, or if there is none, the child alone. */
bool rw_process_signal(pid_t pid, int signal_number);

/* The same for every child, adopted ones included. False if it reached none. */
bool rw_process_signal_children(int signal_number);

/* Kills and reaps children until there are none, which in a subreaper ends every descendant. */
void rw_process_kill_descendants(void);

typedef struct rw_process_end {
  int exit_status; /* as a shell gives it: 128 + the signal, if one killed it */
  char how[64];    /* "exited with status 3", "was killed by signal 9 (Killed)" */
} rw_process_end;

rw_process_end rw_process_describe(int wait_status);
