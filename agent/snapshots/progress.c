/* Writes a fetch's progress over itself, once the fetch has taken a second. */
#include "agent/snapshots/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static const rw_time period = 250 * RW_MILLISECOND;

/* `rankwire run` sets the variable if it relays our pipe to a terminal. A script that it has
 * started may have sent our output to a file since. */
static bool reaches_terminal(void) {
  struct stat status;
  return isatty(STDERR_FILENO) || (getenv("RANKWIRE_TERMINAL") != NULL &&
                                   fstat(STDERR_FILENO, &status) == 0 && S_ISFIFO(status.st_mode));
}

rw_progress_line rw_progress_line_begin(const char *name, uint64_t version) {
  bool wanted = rw_log_enabled(RW_LOG_WARNING) && reaches_terminal();
  return (rw_progress_line){name, version, rw_now(),
                            .next = wanted ? rw_after(RW_SECOND) : RW_NEVER};
}

void rw_progress_line_update(rw_progress_line *line, uint64_t received, uint64_t total, bool last) {
  rw_time now = rw_now();
  if (last ? !line->shown : now < line->next || total == 0) {
    return;
  }
  line->shown = true;
  line->next = now + period;
  double megabytes = (double)received / 1e6;
  (void)dprintf(STDERR_FILENO,
                "rankwire: fetching \"%s\", version %" PRIu64 ": %" PRIu64
                "%% of %.1f MB, %.1f MB/s\033[K%c",
                line->name, line->version, received * 100 / RW_MAX(total, 1), (double)total / 1e6,
                megabytes / rw_seconds(now - line->start), last ? '\n' : '\r');
}
