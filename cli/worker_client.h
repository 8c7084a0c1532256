/* Calling one worker from outside its job, and printing what it answers. */
#pragma once

#include <rankwire/client.h>

#include "cli/job_view.h"

typedef struct rw_worker_client {
  rw_job_row row;
  rw_runtime *runtime;
  rw_client *client;
} rw_worker_client;

/* A client for `worker`, a name or else a rank, which must be serving. `role` is that of the
 * certificate made from a secret. `self` must be zeroed, and closed even if this fails. */
RW_MUST_USE rw_status rw_worker_client_open(rw_worker_client *self, const rw_job_view *view,
                                            rw_options options, rw_role role, const char *worker,
                                            rw_error *error);
void rw_worker_client_close(rw_worker_client *self);

/* Writes to standard output. On a terminal, what the locale cannot print shows as \xNN, so call
 * setlocale(LC_CTYPE, "") before any thread starts. */
void rw_cli_print_bytes(rw_bytes bytes);
