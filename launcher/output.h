/* Relays the workers' output in lines, each with its rank in front. A thread of its own does the
 * writing, so a slow reader holds back the workers that print, and never their supervision. */
#pragma once

#include "launcher/excerpt.h"
#include "launcher/launcher.h"
#include "launcher/log_file.h"

/* For the main thread only. */
typedef struct rw_output rw_output;
/* The two pipes of one process. It lasts as long as its rw_output. */
typedef struct rw_output_source rw_output_source;

/* Until rw_output_close, the `stderr` stream leads through the relay too, so that our own messages
 * neither block nor split a worker's line. Hence no other thread may run during either call. */
RW_MUST_USE rw_status rw_output_create(const rw_run_options *options, const rw_log_folder *logs,
                                       rw_output **output, rw_error *error);

/* Makes pipes that lead to our standard output and standard error. The caller closes both `fds`.
 * A `rank` of RW_NO_RANK is a spare's. */
RW_MUST_USE rw_status rw_output_add(rw_output *output, rw_rank rank, int32_t restart_count,
                                    int fds[2], rw_output_source **added, rw_error *error);
void rw_output_set_rank(rw_output_source *source, rw_rank rank, int32_t restart_count);

/* NULL if that process was not started here, or its excerpt has been dropped. */
const rw_output_source *rw_output_find(const rw_output *output, rw_rank rank,
                                       int32_t restart_count);
/* NULL until the relay has read its standard error to the end. */
const rw_excerpt *rw_output_excerpt(const rw_output_source *source);
/* Tells that its rank has a new process. Only the excerpt of a rank's first process is kept then,
 * since a job's exit status is never that of one between the first and the latest. */
void rw_output_supersede(rw_output_source *source);

/* Lets the relay end once it has written what the pipes hold. */
void rw_output_close(rw_output *output);

/* Waits for the relay to end, for `span` at most, and returns whether it has. */
bool rw_output_finish(rw_output *output, rw_time span);

/* These are for after that. The first tells whether a write failed for another reason than that
 * nobody reads any more; the second, whether the excerpt is what the workers printed last. */
bool rw_output_was_lost(const rw_output *output);
bool rw_output_ends_with(const rw_output *output, const rw_output_source *source);
void rw_output_destroy(rw_output *output);
