/* Reads the number of runnable threads from /proc/loadavg. */
#include "common/base/load.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RUNNABLE_PER_CORE = 32 };

bool rw_host_is_overloaded(void) {
  char text[128] = "";
  int descriptor = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
  bool known = descriptor >= 0 && read(descriptor, text, sizeof text - 1) > 0;
  if (descriptor >= 0) {
    close(descriptor);
  }
  /* "0.20 0.18 0.12 1/80 11206", of which 1 is the threads that are runnable now. */
  text[strcspn(text, "/")] = '\0';
  const char *runnable = strrchr(text, ' ');
  return known && runnable != NULL &&
         strtol(runnable, NULL, 10) > RUNNABLE_PER_CORE * sysconf(_SC_NPROCESSORS_ONLN);
}
