/* Sends a launcher's report to a standalone coordinator, off the main thread. */
#include "launcher/check_in.h"

#include <string.h>

#include "coordinator/client/status.h"

static void *exchange(void *argument) {
  rw_check_in *self = argument;
  rw_status_query query = {.runtime = self->launcher->runtime,
                           .coordinators = &self->launcher->options->standalone,
                           .launch = self->launch};
  const rankwire_v1_JobStatus *job = NULL;
  rw_status status = rw_status_report_node(&query, self->report, self->arena, &job, &self->failure);
  self->answer = status == RW_OK ? rankwire_v1_JobStatus_node(job) : NULL;
  if (self->answer == NULL && (status == RW_OK || status == RW_NOT_FOUND)) {
    self->failure =
        rw_error_of(RW_UNIMPLEMENTED, "the coordinator at %s is too old for launchers: upgrade it",
                    rw_endpoints_format(query.coordinators).text);
  }
  rw_mailbox_put(self->launcher->mailbox, (rw_launcher_message){.kind = RW_LAUNCHER_BEAT});
  return NULL;
}

rankwire_v1_NodeReport *rw_check_in_begin(rw_check_in *check_in) {
  check_in->arena = rw_arena_create();
  check_in->report = rankwire_v1_NodeReport_new(check_in->arena);
  check_in->answer = NULL;
  return check_in->report;
}

void rw_check_in_send(rw_check_in *check_in) {
  int cause = pthread_create(&check_in->thread, NULL, exchange, check_in);
  check_in->has_thread = cause == 0;
  if (cause != 0) {
    check_in->failure = rw_error_of(RW_UNAVAILABLE, "cannot start a thread: %s", strerror(cause));
    rw_mailbox_put(check_in->launcher->mailbox, (rw_launcher_message){.kind = RW_LAUNCHER_BEAT});
  }
}

const rankwire_v1_NodeStatus *rw_check_in_await(rw_check_in *check_in) {
  if (check_in->has_thread) {
    pthread_join(check_in->thread, NULL);
    check_in->has_thread = false;
  }
  return check_in->answer;
}

void rw_check_in_end(rw_check_in *check_in) {
  if (check_in->arena != NULL) {
    (void)rw_check_in_await(check_in);
    upb_Arena_Free(check_in->arena);
    check_in->arena = NULL;
  }
}
