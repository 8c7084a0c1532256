/* A benchmark's worker ends at the first thing that is not as it should be. */
#pragma once

#include <rankwire/rankwire.h>
#include <stdio.h>
#include <stdlib.h>

static inline void require(bool holds, const char *message) {
  if (!holds) {
    (void)fprintf(stderr, "%s\n", message);
    _Exit(EXIT_FAILURE);
  }
}

static inline void require_ok(rw_status status, const rw_error *error) {
  require(status == RW_OK, error->message);
}

static inline void say_ready(void) { require(puts("ready") >= 0 && !fflush(stdout), "no output"); }

static inline rw_rank own_rank(const rw_agent *agent) {
  rw_error error = {0};
  rw_worker_info me;
  require_ok(rw_worker_table_current(rw_agent_workers(agent), &me, &error), &error);
  return me.rank;
}
