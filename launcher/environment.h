/* The variables that tell a worker its place in the job. */
#pragma once

#include "common/net/address.h"
#include "launcher/launcher.h"

/* What the workers of one start have in common. */
typedef struct rw_environment {
  const rw_run_options *options;
  const char *job;
  char launch[RW_MAX_NAME + 1];
  const rw_endpoint *coordinator;
  char master_host[RW_MAX_NAME + 1]; /* empty if it is the coordinator's */
  uint16_t master_port; /* free for the program's framework to listen on; 0 if no host is special */
  int32_t restart_count;
  bool replacement; /* it joins a job that is running */
} rw_environment;

/* Replaces `*port` with another that is free on this host. */
RW_MUST_USE rw_status rw_environment_choose_port(uint16_t *port, rw_error *error);

/* Ours, less what an outer launcher left in it, plus the worker's place. The array ends with NULL
 * and is one allocation, to be released with free(). NULL if memory ran out. */
char **rw_environment_for_worker(const rw_environment *environment, rw_rank local_rank);
/* The same for a spare, whose place will be in our descriptor `assignment`. */
char **rw_environment_for_spare(const rw_environment *environment, int assignment);
