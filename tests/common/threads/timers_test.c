#include "common/threads/timers.h"

#include <criterion/criterion.h>
#include <semaphore.h>
#include <stdlib.h>

enum { COUNT = 2000 };

static rw_timer timers[COUNT];
static size_t fired[COUNT];
static size_t fired_count;
static sem_t entered;
static sem_t go_on;

static void record(rw_timer *timer) { fired[fired_count++] = (size_t)(timer - timers); }

static void hold(rw_timer *timer) {
  (void)timer;
  sem_post(&entered);
  sem_wait(&go_on);
}

Test(timers, fire_in_deadline_order_unless_stopped) {
  rw_timers *thread = NULL;
  cr_assert_eq(rw_timers_create("test", &thread, NULL), RW_OK);
  sem_init(&entered, 0, 0);
  sem_init(&go_on, 0, 0);
  rw_timer blocker = {.fire = hold};
  rw_timer_start(thread, &blocker, 0);
  sem_wait(&entered);

  unsigned seed = 1;
  for (size_t i = 0; i < 2 * (size_t)COUNT; i++) {
    timers[i % COUNT].fire = record;
    rw_timer_start(thread, &timers[i % COUNT], rand_r(&seed) % 100000);
  }
  for (size_t i = 0; i < COUNT; i += 2) {
    cr_assert(rw_timer_stop(thread, &timers[i]));
    cr_assert_not(rw_timer_stop(thread, &timers[i]));
  }
  rw_timer_start(thread, &blocker, rw_after(RW_MILLISECOND));
  sem_post(&go_on);
  sem_wait(&entered);

  cr_assert_eq(fired_count, COUNT / 2);
  for (size_t i = 1; i < fired_count; i++) {
    cr_assert(fired[i] % 2 == 1 && timers[fired[i - 1]].deadline <= timers[fired[i]].deadline);
  }
  sem_post(&go_on);
  rw_timers_destroy(thread);
}
