/* Random ids, from the kernel. */
#include "common/base/random.h"

#include <errno.h>
#include <sys/random.h>

uint64_t rw_random_id(void) {
  uint64_t id = 0;
  while (getrandom(&id, sizeof id, 0) < 0 && errno == EINTR) {
  }
  return id | ((uint64_t)1 << 63U);
}
