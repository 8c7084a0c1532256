#include "common/transport/shm/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void rw_bell_ring(rw_bell *bell) {
  bell->rung = 1;
  if (bell->sleeping) {
    syscall(SYS_futex, &bell->rung, FUTEX_WAKE, 1, NULL, NULL, 0);
  }
}

bool rw_bell_listen(rw_bell *bell, rw_time deadline) {
  if (!bell->rung && deadline != 0) {
    struct timespec until = {deadline / RW_SECOND, deadline % RW_SECOND};
    bell->sleeping = 1;
    syscall(SYS_futex, &bell->rung, FUTEX_WAIT_BITSET, 0, deadline == RW_NEVER ? NULL : &until,
            NULL, FUTEX_BITSET_MATCH_ANY);
    bell->sleeping = 0;
  }
  return bell->rung && atomic_exchange(&bell->rung, 0);
}
