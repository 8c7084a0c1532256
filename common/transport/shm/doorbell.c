/* The doorbell, as a futex. */
#include "common/transport/shm/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void rw_doorbell_signal(rw_doorbell *doorbell) {
  doorbell->signalled = 1;
  if (doorbell->sleeping) {
    syscall(SYS_futex, &doorbell->signalled, FUTEX_WAKE, 1, NULL, NULL, 0);
  }
}

bool rw_doorbell_wait(rw_doorbell *doorbell, rw_time deadline) {
  if (!doorbell->signalled && deadline != 0) {
    struct timespec until = {deadline / RW_SECOND, deadline % RW_SECOND};
    doorbell->sleeping = 1;
    syscall(SYS_futex, &doorbell->signalled, FUTEX_WAIT_BITSET, 0,
            deadline == RW_NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
    doorbell->sleeping = 0;
  }
  return doorbell->signalled && atomic_exchange(&doorbell->signalled, 0);
}
