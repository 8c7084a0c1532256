/* A coordinator's jobs, for people or as JSON. */
#pragma once

#include "cli/job_view.h"

/* `room`, at least 1, is how many lines may follow the two of the heading. Returns how many did. */
size_t rw_job_list_print(const rw_job_view *view, size_t room);
void rw_job_list_print_json(const rw_job_view *view);
