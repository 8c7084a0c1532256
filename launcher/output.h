/* Relays the workers' output in whole lines, each with its rank in front. A thread of its own does
 * the writing, so a slow reader holds back the workers that print, and never their supervision. */
#pragma once

#include <rankwire/error.h>

#include "common/base/clock.h"

/* For the main thread only. */
typedef struct rw_output rw_output;
/* One pipe. It lasts as long as its rw_output. */
typedef struct rw_output_source rw_output_source;

/* Until rw_output_close, the `stderr` stream leads through the relay too, so that our own messages
 * neither block nor split a worker's line. Hence no other thread may run during either call. */
RW_MUST_USE rw_status rw_output_create(rw_output **output, rw_error *error);

/* Makes a pipe that leads to `target`, STDOUT_FILENO or STDERR_FILENO. The caller closes `*fd`.
 * A `rank` of RW_NO_RANK is a spare's. */
RW_MUST_USE rw_status rw_output_add(rw_output *output, rw_rank rank, int target, int *fd,
                                    rw_output_source **added, rw_error *error);
void rw_output_set_rank(rw_output_source *from, rw_rank rank);

/* Lets the relay end once it has written what the pipes hold. */
void rw_output_close(rw_output *output);

/* Waits for the relay to end, for `span` at most. If it has, this frees it, sets `*lost` to whether
 * a write failed for another reason than that nobody reads any more, and returns true. */
bool rw_output_finish(rw_output *output, rw_time span, bool *lost);
