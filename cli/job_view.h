/* A running job, or a list of jobs, as seen from outside: what the coordinator says. */
#pragma once

#include "common/base/text.h"
#include "coordinator/client/status.h"

typedef enum rw_job_listing {
  RW_LIST_NEVER,
  RW_LIST_UNLESS_ONE, /* but a job that is named and missing is an error */
  RW_LIST_ALWAYS,
} rw_job_listing;

typedef struct rw_job_view {
  /* The caller may set these three before it opens the view. */
  const char *tenant;
  const char *launch;
  rw_job_listing listing;

  rw_runtime *runtime;
  rw_endpoints coordinators;
  upb_Arena *arena;
  const rankwire_v1_JobStatus *status; /* NULL if it is a list */
  const rankwire_v1_WorkerStatus *const *workers;
  size_t worker_count;
  const rankwire_v1_WorkerStatus *const *candidates; /* they wait to be let in by a regroup */
  size_t candidate_count;
  const rankwire_v1_JobSummary *const *jobs;
  size_t job_count;
} rw_job_view;

/* The coordinator that `options` or the variables name. If they name none, `*given` is left alone
 * and it is that of a local `rankwire run`. */
RW_MUST_USE rw_status rw_job_view_find(const rw_options *options, rw_endpoints *coordinators,
                                       bool *given, rw_error *error);

/* Asks that coordinator. `view` must be otherwise zeroed, and closed even if this fails. */
RW_MUST_USE rw_status rw_job_view_open(rw_job_view *view, const rw_options *options, rw_role role,
                                       rw_error *error);
/* Asks again. If that fails, the view stays as it was. */
RW_MUST_USE rw_status rw_job_view_refresh(rw_job_view *view, rw_error *error);
void rw_job_view_close(rw_job_view *view);

/* One worker, with text that is safe to print. What is not known yet is empty. */
typedef struct rw_job_row {
  rw_rank rank;
  rw_worker_state state;
  char name[RW_MAX_NAME + 1];
  rw_address address;
  char cause[RW_MAX_NAME + 1];
  char group[RW_MAX_NAME + 1];
  rw_rank group_rank;
  char heartbeat_age[32];
  char progress[32];
  char waits_in[RW_MAX_NAME + 1];
  double waited, step_time, wait_share; /* as in WorkerStatus; NAN if not known */
  bool blocking, slow, at_breakpoint;
} rw_job_row;

/* The workers come first, and then the candidates, which have RW_NO_RANK. */
rw_job_row rw_job_view_row(const rw_job_view *view, size_t index);

/* A job of a list, or a group of a job, which has only a name. */
typedef struct rw_job_totals {
  char tenant[RW_MAX_NAME + 1];
  char name[RW_MAX_NAME + 1];
  char launch[RW_MAX_NAME + 1];
  uint64_t generation;
  size_t counts[RW_LOST + 1];
} rw_job_totals;

rw_job_totals rw_job_view_listed(const rankwire_v1_JobSummary *summary);
rw_job_totals rw_job_view_group(const rankwire_v1_GroupStatus *group);

/* How many workers are in each state. */
void rw_job_view_count(const rw_job_view *view, size_t counts[RW_LOST + 1]);

/* `7 RUNNING, 1 LOST` */
rw_text_line rw_job_view_states(const size_t counts[RW_LOST + 1]);

/* `job "train", generation 1: 7 RUNNING, 1 LOST; 1 waiting`, or `3 jobs` */
rw_text_line rw_job_view_summary(const rw_job_view *view);

/* Copies a string from the coordinator, cleaned by rw_text_clean. */
void rw_job_view_text(char out[RW_MAX_NAME + 1], upb_StringView text);
/* The same for a sentence. */
rw_text_line rw_job_view_line(upb_StringView text);
