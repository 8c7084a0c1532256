/* Finds a worker in a job's status, connects to it, and prints its replies as text. */
#include "cli/worker_client.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "client/client.h"
#include "common/base/error.h"
#include "common/base/memory.h"

static rw_status find_worker(const rw_job_view *view, const char *worker, rw_job_row *row,
                             rw_error *error) {
  for (size_t i = 0; i < view->worker_count + view->candidate_count; i++) {
    *row = rw_job_view_row(view, i);
    bool is_in = i < view->worker_count || (row->group[0] != '\0' && row->state != RW_UNINITED);
    if (is_in && row->name[0] != '\0' && strcmp(row->name, worker) == 0) {
      return RW_OK;
    }
  }
  long rank = 0;
  if (rw_text_to_integer(worker, 0, (long)view->worker_count - 1, &rank)) {
    *row = rw_job_view_row(view, (size_t)rank);
    return RW_OK;
  }
  return rw_fail(error, RW_NOT_FOUND,
                 "no worker of the job has the name or rank \"%s\": `rankwire status` lists them",
                 worker);
}

static rw_status check_serving(const rw_job_row *row, rw_error *error) {
  switch (row->state) {
    case RW_UNINITED:
      return rw_fail(error, RW_UNAVAILABLE, "rank %d has not joined the job yet", row->rank);
    case RW_COMPLETED:
      return rw_fail(error, RW_UNAVAILABLE, "rank %d has left the job", row->rank);
    case RW_LOST:
      return rw_fail(error, RW_WORKER_LOST, "rank %d is lost: %s", row->rank, row->cause);
    default:
      return RW_OK;
  }
}

rw_status rw_worker_client_open(rw_worker_client *self, const rw_job_view *view, rw_options options,
                                rw_role role, const char *worker, rw_error *error) {
  /* An admin belongs to no job, so the handshake would fail with an error about the worker's
   * certificate. */
  if (rw_credentials_self(view->runtime->credentials)->role == RW_ROLE_ADMIN) {
    return rw_runtime_check_role(view->runtime, role, error);
  }
  const rw_job_row *row = &self->row;
  RW_TRY(find_worker(view, worker, &self->row, error));
  RW_TRY(check_serving(row, error));
  /* A certificate for all of a tenant's jobs does not say which job to expect of the worker. */
  char job[RW_MAX_NAME + 1];
  rw_job_view_text(job, rankwire_v1_JobStatus_job(view->status));
  rw_worker_table *table = rw_worker_table_create();
  options.job = job;
  options.coordinator = NULL;
  options.workers = table;
  rw_status status = rw_worker_table_add(table, row->name, RW_MAX(row->rank, 0),
                                         rw_address_format(&row->address).text, error);
  if (status == RW_OK) {
    status = rw_runtime_create(&options, role, &self->runtime, error);
  }
  if (status == RW_OK) {
    self->client = rw_client_create_on(self->runtime);
  }
  rw_worker_table_destroy(table);
  return status;
}

void rw_worker_client_close(rw_worker_client *self) {
  if (self->client != NULL) {
    rw_client_stop(self->client);
    rw_runtime_destroy(self->runtime);
    rw_client_unref(self->client);
  }
}

/* A reply must not be able to send commands to the terminal. */
void rw_cli_print_bytes(rw_bytes bytes) {
  if (!isatty(STDOUT_FILENO)) {
    (void)fwrite(bytes.data, 1, bytes.size, stdout);
    return;
  }
  const char *text = bytes.data;
  for (size_t at = 0; at < bytes.size;) {
    wchar_t character = 0;
    size_t size = mbrtowc(&character, text + at, bytes.size - at, &(mbstate_t){0});
    bool shown = iswprint((wint_t)character) || character == L'\n' || character == L'\t';
    if (shown && size <= bytes.size - at) {
      (void)fwrite(text + at, 1, size, stdout);
      at += size;
    } else {
      printf("\\x%02x", (unsigned char)text[at++]);
    }
  }
}
