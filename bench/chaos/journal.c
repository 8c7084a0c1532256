/* Appends a worker's events to the file that journal.py checks. */
#include "bench/chaos/journal.h"

#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include "bench/faults/require.h"

/* Its size divides a page's, so a kill cannot leave half of one. */
typedef struct record {
  uint16_t what;
  uint16_t detail;
  ticket call;
  uint32_t milliseconds;
} record;

static int file;

void journal_open(const char *path) {
  file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  require(file >= 0, "cannot open the journal");
}

void journal_add(event what, ticket call, int detail) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  record entry = {what, (uint16_t)detail, call,
                  (uint32_t)((now.tv_sec * 1000) + (now.tv_nsec / 1000000))};
  require(write(file, &entry, sizeof entry) == sizeof entry, "cannot write to the journal");
}
