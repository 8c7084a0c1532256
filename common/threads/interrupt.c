/* Runs a thread's interrupt check during its waits. */
#include "common/threads/interrupt.h"

#include "common/base/memory.h"

static const rw_time check_period = 50 * RW_MILLISECOND;
/* For the waits that tidy up after an interrupted one, all together. */
static const rw_time grace = 250 * RW_MILLISECOND;

static _Thread_local rw_interrupt *current;

void rw_interrupt_push(rw_interrupt *interrupt, bool (*check)(rw_interrupt *)) {
  *interrupt = (rw_interrupt){.check = check, .outer = current};
  current = interrupt;
}

bool rw_interrupt_pop(const rw_interrupt *interrupt) {
  current = interrupt->outer;
  return interrupt->grace_end != 0;
}

bool rw_interrupted(void) { return current != NULL && current->grace_end != 0; }

bool rw_overdue(rw_time deadline) { return rw_interrupted() || rw_now() >= deadline; }

rw_time rw_interrupt_wake_time(rw_time deadline) {
  if (current == NULL) {
    return deadline;
  }
  if (current->next_check == 0) {
    current->next_check = rw_after(check_period);
  }
  return RW_MIN(deadline, current->next_check);
}

bool rw_interrupt_wait_on(rw_mutex *mutex, rw_time deadline) {
  rw_interrupt *interrupt = current;
  rw_time now = rw_now();
  if (interrupt == NULL || now < interrupt->next_check) {
    return now < deadline;
  }
  interrupt->next_check = now + check_period;
  if (interrupt->grace_end != 0) {
    return now < RW_MIN(deadline, interrupt->grace_end);
  }
  rw_unlock(mutex);
  if (interrupt->check(interrupt)) {
    interrupt->grace_end = rw_after(grace);
  }
  rw_lock(mutex);
  return !rw_overdue(deadline);
}
