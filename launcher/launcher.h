/* The launcher behind `rankwire run`, and what it is asked to start. */
#pragma once

#include <rankwire/options.h>

#include "common/net/address.h"

/* The launchers of one job agree on all of this but `node_rank` and `any_rank`. */
typedef struct rw_plan {
  int32_t node_rank;
  int32_t nodes;
  int32_t workers; /* on each node */
  int32_t max_restarts;
  bool elastic;
  bool any_rank; /* `node_rank` is a wish: the master's host is node 0, and numbers the others */
  char outer_launch[RW_MAX_NAME + 1]; /* the one that started the launchers, or empty */
} rw_plan;

/* A `--group NAME=COUNT`. Its workers take the next local ranks. */
typedef struct rw_local_group {
  char name[RW_MAX_GROUP_NAME + 1];
  int32_t count;
} rw_local_group;

enum { RW_MAX_LOCAL_GROUPS = 32, RW_MAX_SPARES = 64 };

/* It points into argv. */
typedef struct rw_run_options {
  rw_options job;
  rw_plan plan;
  rw_endpoint master;                         /* with an empty host if it was not given */
  const char *coordinator;                    /* the text of --coordinator, or NULL */
  rw_endpoints standalone;                    /* its addresses */
  rw_local_group groups[RW_MAX_LOCAL_GROUPS]; /* of this node; other nodes may have others */
  size_t group_count;
  int32_t spares;      /* of this node too */
  const char *log_dir; /* or NULL */
  /* By local rank, what is not relayed: 1 for standard output, plus 2 for standard error. */
  uint8_t *hidden_streams;
  const char *role;
  uint16_t master_port;    /* the workers' MASTER_PORT; 0 for any that is free */
  double shutdown_timeout; /* seconds from a signal to SIGKILL; negative for the defaults */
  char **program;
} rw_run_options;

static inline int32_t rw_plan_world_size(const rw_plan *plan) {
  return plan->nodes * plan->workers;
}

/* Runs this node's part of the job to its end, and returns the exit status. It forks, so no thread
 * may have started, and it returns in both processes. */
int rw_launcher_run(rw_run_options options);
