/* The record of the locks that each thread holds. */
#include "common/base/lock_order.h"

#include <stddef.h>

_Thread_local const struct rw_mutex *rw_held_locks[RW_LOCK_RANKS];

rw_lock_rank rw_innermost_lock(void) {
  rw_lock_rank rank = RW_LOCK_RANKS - 1;
  while (rank > RW_LOCK_UNINITIALIZED && rw_held_locks[rank] == NULL) {
    rank--;
  }
  return rank;
}
