/* The two forms of what `rankwire status` shows. */
#pragma once

#include <stdio.h>

#include "cli/job_view.h"

/* Prints to standard output, and returns how many lines. To stay within `height` lines it leaves
 * out rows, but nothing of the verdict, which it wraps at `width`. SIZE_MAX is no limit. */
size_t rw_status_print_table(const rw_job_view *view, size_t height, size_t width);

/* One object, on one line. */
void rw_status_write_json(FILE *out, const rw_job_view *view);
