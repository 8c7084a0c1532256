/* The processes of one node: it starts and ends them as ordered, forwards signals, and reports
 * through the mailbox. What should follow from an exit is decided in restart_policy.h. Main thread
 * only. */
#pragma once

#include "launcher/environment.h"
#include "launcher/message.h"
#include "launcher/output.h"
#include "launcher/reaper.h"

typedef struct rw_supervisor rw_supervisor;

/* The pointers are borrowed. */
typedef struct rw_supervision {
  const rw_reaper *reaper;
  rw_output *output;
  rw_mailbox *mailbox;
  rw_environment environment;
} rw_supervision;

typedef struct rw_outcome {
  rw_launcher_message order; /* an OUTCOME */
  bool told_to_stop;
  rw_excerpt excerpt; /* as node 0 passed it on; whoever gets the final outcome clears it */
} rw_outcome;

/* Free it with rw_supervisor_destroy, once it has finished. */
RW_MUST_USE rw_status rw_supervisor_create(const rw_supervision *job, rw_supervisor **supervisor,
                                           rw_error *error);
void rw_supervisor_destroy(rw_supervisor *supervisor);

void rw_supervisor_execute(rw_supervisor *supervisor, const rw_launcher_message *order);

/* Acts on the reaper's pending signals, on exits, and on the time. */
void rw_supervisor_advance(rw_supervisor *supervisor);

/* True once the outcome is known and no descendant is left. */
bool rw_supervisor_finished(const rw_supervisor *supervisor, rw_outcome *outcome);

/* For use while there is no supervisor: reads the pending signals, and returns one that asks us to
 * stop, or 0. */
int rw_supervisor_stop_signal(const rw_reaper *reaper);
