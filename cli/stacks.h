/* One worker's stack, for `rankwire stack` and the dashboard. */
#pragma once

#include "cli/job_view.h"

/* Asks `worker` of `job` (the name in the view's status) for the stacks of its threads. It blocks
 * for a few seconds at most, and is safe from any thread. `*text` is lines that have each been
 * through rw_text_clean, and end in a newline. Free it with free(). */
RW_MUST_USE rw_status rw_stack_fetch(rw_runtime *runtime, const char *job, const rw_job_row *worker,
                                     char **text, rw_error *error);
