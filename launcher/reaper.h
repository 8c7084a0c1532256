/* No process can clean up after its own SIGKILL, so `rankwire run` is two. The one that the user
 * started, the reaper, only forwards signals to its child, the launcher, which does the work in a
 * session of its own. Both adopt orphans, and whichever outlives the other kills what is left. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* What the launcher knows of its reaper. */
typedef struct rw_reaper {
  pid_t pid;
  /* A non-blocking signalfd: SIGCHLD, the forwarded signals, and SIGCONT if the reaper dies. */
  int signals;
} rw_reaper;

/* Forks, so it must precede every thread. Returns true in the launcher. In the reaper it returns
 * false, with the status to exit with, once the launcher has ended. */
bool rw_reaper_fork(rw_reaper *reaper, int *exit_status);

bool rw_reaper_alive(const rw_reaper *reaper);
