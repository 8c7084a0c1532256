/* Parses the arguments of the commands about rings. */
#include "tests/gpu/rings/worker/words.h"

#include <stdlib.h>

enum { MAX_RANKS = 16 };

rw_ring worker_ring(void) {
  static _Thread_local rw_rank ranks[MAX_RANKS];
  char *rest = worker_word();
  rw_ring ring = rw_ring_of_all((int32_t)strtol(rest, &rest, 10));
  while ((*rest == ':' || *rest == ',') && ring.size < MAX_RANKS) {
    char *number = rest + 1;
    ranks[ring.size] = (rw_rank)strtol(number, &rest, 10);
    ring.ranks = ranks;
    ring.size += rest != number;
  }
  if (*rest == '@') {
    ring.root = (rw_rank)strtol(rest + 1, NULL, 10);
  }
  return ring;
}
