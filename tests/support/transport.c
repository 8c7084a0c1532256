/* Finds shared-memory connections in a process's mappings. */
#include "tests/support/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool transport_is_shared(void) {
  const char *transport = getenv("RANKWIRE_TRANSPORT");
  return transport == NULL || strcmp(transport, "grpc") != 0;
}

int transport_count_segments(pid_t process) {
  char line[4096];
  (void)snprintf(line, sizeof line, "/proc/%d/maps", process);
  FILE *maps = fopen(line, "re");
  if (maps == NULL) {
    abort();
  }
  int count = 0;
  while (fgets(line, sizeof line, maps) != NULL) {
    char *end = NULL;
    unsigned long start = strtoul(line, &end, 16);
    bool is_doorbell = strtoul(end + 1, NULL, 16) - start <= 65536;
    count += strstr(line, "/memfd:rankwire-") != NULL && !is_doorbell;
  }
  (void)fclose(maps);
  return count;
}
