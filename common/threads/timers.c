/* Timers in a binary heap, fired by one thread. */
#include "common/threads/timers.h"

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"

struct rw_timers {
  pthread_t thread;
  rw_mutex lock;
  pthread_cond_t wake;
  pthread_cond_t fired;
  rw_timer **heap; /* a binary heap by deadline, from index 1 */
  size_t count;
  size_t capacity;
  rw_time sleeping_until; /* 0 while the thread is awake */
  const rw_timer *firing;
  bool stopping;
};

static void place(rw_timers *timers, size_t slot, rw_timer *timer) {
  timers->heap[slot] = timer;
  timer->slot = slot;
}

/* Puts `timer` into the hole at `slot`, or as far above or below it as its deadline demands. */
static void settle(rw_timers *timers, size_t slot, rw_timer *timer) {
  rw_timer **heap = timers->heap;
  for (; slot > 1 && heap[slot / 2]->deadline > timer->deadline; slot /= 2) {
    place(timers, slot, heap[slot / 2]);
  }
  for (size_t child = 2 * slot; child <= timers->count; slot = child, child *= 2) {
    child += child < timers->count && heap[child + 1]->deadline < heap[child]->deadline;
    if (heap[child]->deadline >= timer->deadline) {
      break;
    }
    place(timers, slot, heap[child]);
  }
  place(timers, slot, timer);
}

static bool disarm(rw_timers *timers, rw_timer *timer) {
  if (timer->slot == 0) {
    return false;
  }
  rw_timer *last = timers->heap[timers->count--];
  if (last != timer) {
    settle(timers, timer->slot, last);
  }
  timer->slot = 0;
  return true;
}

static void *run(void *argument) {
  rw_timers *timers = argument;
  rw_lock(&timers->lock);
  while (!timers->stopping) {
    rw_timer *first = timers->count == 0 ? NULL : timers->heap[1];
    if (first == NULL || first->deadline > rw_now()) {
      timers->sleeping_until = first == NULL ? RW_NEVER : first->deadline;
      rw_cond_wait_until(&timers->wake, &timers->lock, timers->sleeping_until);
      timers->sleeping_until = 0;
      continue;
    }
    disarm(timers, first);
    timers->firing = first;
    rw_unlock(&timers->lock);
    first->fire(first);
    RW_ASSERT_NO_LOCKS();
    rw_lock(&timers->lock);
    timers->firing = NULL;
    pthread_cond_broadcast(&timers->fired);
  }
  rw_unlock(&timers->lock);
  return NULL;
}

rw_status rw_timers_create(const char *thread_name, rw_timers **timers, rw_error *error) {
  rw_timers *created = RW_NEW(rw_timers);
  rw_mutex_init(&created->lock, RW_LOCK_TIMERS);
  rw_cond_init(&created->wake);
  rw_cond_init(&created->fired);
  rw_status status = rw_thread_start(&created->thread, thread_name, run, created, error);
  if (status != RW_OK) {
    free(created);
    return status;
  }
  *timers = created;
  return RW_OK;
}

void rw_timers_destroy(rw_timers *timers) {
  if (timers == NULL) {
    return;
  }
  rw_lock(&timers->lock);
  timers->stopping = true;
  pthread_cond_signal(&timers->wake);
  rw_unlock(&timers->lock);
  pthread_join(timers->thread, NULL);
  free((void *)timers->heap);
  free(timers);
}

void rw_timer_start(rw_timers *timers, rw_timer *timer, rw_time deadline) {
  rw_lock(&timers->lock);
  if (timers->count + 1 >= timers->capacity) {
    timers->capacity = RW_MAX(2 * timers->capacity, (size_t)64);
    timers->heap =
        (rw_timer **)gpr_realloc((void *)timers->heap, timers->capacity * sizeof(rw_timer *));
  }
  timer->deadline = deadline;
  settle(timers, timer->slot == 0 ? ++timers->count : timer->slot, timer);
  if (deadline < timers->sleeping_until) {
    pthread_cond_signal(&timers->wake);
  }
  rw_unlock(&timers->lock);
}

bool rw_timer_stop(rw_timers *timers, rw_timer *timer) {
  rw_lock(&timers->lock);
  bool armed = disarm(timers, timer);
  rw_unlock(&timers->lock);
  return armed;
}

void rw_timer_finish(rw_timers *timers, rw_timer *timer) {
  rw_lock(&timers->lock);
  while (timers->firing == timer) {
    rw_cond_wait_until(&timers->fired, &timers->lock, RW_NEVER);
  }
  disarm(timers, timer);
  rw_unlock(&timers->lock);
}
