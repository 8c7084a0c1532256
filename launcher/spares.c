/* Keeps a node's spares started, and promotes one in place of a worker. */
#include "launcher/spares.h"

#include <signal.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "launcher/process.h"

/* A new spare's imports would compete with the recovery. A low priority is no way out, since only
 * a privileged launcher could raise it again. */
#define REFILL_PAUSE (3 * RW_SECOND)
/* The pause doubles with each spare that fails, this often. */
enum { MOST_DOUBLINGS = 8 };

static rw_worker_process take(rw_spares *self, int32_t index) {
  rw_worker_process taken = self->waiting[index];
  self->count--;
  memmove(&self->waiting[index], &self->waiting[index + 1],
          (size_t)(self->count - index) * sizeof taken);
  return taken;
}

static void discard(rw_spares *self, int32_t index) {
  rw_worker_process spare = take(self, index);
  (void)kill(-spare.pid, SIGKILL);
  rw_worker_process_ended(&spare);
}

static void back_off(rw_spares *self, const char *what, const char *how) {
  rw_time pause = REFILL_PAUSE << self->failures;
  self->failures = RW_MIN(self->failures + 1, MOST_DOUBLINGS);
  self->start_at = rw_after(pause);
  rw_say("%s %s; the job goes on, and another starts in %g s", what, how, rw_seconds(pause));
}

void rw_spares_begin(rw_spares *spares) { spares->wanted = spares->environment->options->spares; }

void rw_spares_advance(rw_spares *spares) {
  while (spares->count < spares->wanted && rw_now() >= spares->start_at) {
    rw_error error;
    if (rw_worker_process_start(spares->environment, spares->output, RW_NO_RANK,
                                &spares->waiting[spares->count], &error) == RW_OK) {
      spares->count++;
    } else {
      back_off(spares, "a spare did not start:", error.message);
    }
  }
}

bool rw_spares_promote(rw_spares *spares, rw_rank local_rank, rw_worker_process *worker) {
  if (spares->count == 0) {
    return false;
  }
  rw_error error;
  if (rw_worker_process_assign(spares->environment, local_rank, spares->waiting, &error) != RW_OK) {
    discard(spares, 0);
    back_off(spares, "a spare was of no use:", error.message);
    return false;
  }
  *worker = take(spares, 0);
  spares->failures = 0;
  spares->start_at = rw_after(REFILL_PAUSE);
  return true;
}

void rw_spares_reaped(rw_spares *spares, pid_t pid, int wait_status) {
  for (int32_t index = 0; index < spares->count; index++) {
    if (spares->waiting[index].pid == pid) {
      discard(spares, index);
      back_off(spares, "an unused spare", rw_process_describe(wait_status).how);
      return;
    }
  }
}

void rw_spares_signal(const rw_spares *spares, int signal_number) {
  for (int32_t index = 0; index < spares->count; index++) {
    (void)rw_process_signal(spares->waiting[index].pid, signal_number);
  }
}

void rw_spares_end(rw_spares *spares) {
  spares->wanted = 0;
  while (spares->count > 0) {
    discard(spares, spares->count - 1);
  }
}
