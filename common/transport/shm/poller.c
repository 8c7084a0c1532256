#include "common/transport/shm/poller.h"

#include "common/base/memory.h"

struct rw_switchboard {
  rw_source source;
  rw_pool *pool;
  pthread_mutex_t lock; /* for the opening */
  rw_region bell;
  _Atomic(rw_plug *) arrivals;
  rw_plug *plugs; /* the polling thread's */
};

static rw_bell *bell_of(const rw_switchboard *board) { return (rw_bell *)board->bell.memory; }

static bool poll_plugs(rw_source *source, rw_time deadline) {
  rw_switchboard *board = RW_CONTAINER(source, rw_switchboard, source);
  if (!rw_bell_listen(bell_of(board), deadline)) {
    return false;
  }
  for (rw_plug *added = board->arrivals == NULL ? NULL : atomic_exchange(&board->arrivals, NULL);
       added != NULL;) {
    rw_plug *following = added->next;
    added->next = board->plugs;
    board->plugs = added;
    added = following;
  }
  for (rw_plug **link = &board->plugs; *link != NULL;) {
    rw_plug *each = *link;
    rw_plug *following = each->next;
    if (each->serve(each)) {
      link = &each->next;
    } else {
      *link = following;
    }
  }
  return true;
}

static void wake(rw_source *source) {
  rw_bell_ring(bell_of(RW_CONTAINER(source, rw_switchboard, source)));
}

rw_switchboard *rw_switchboard_create(rw_pool *pool) {
  rw_switchboard *board = RW_NEW(rw_switchboard);
  board->source = (rw_source){poll_plugs, wake};
  board->pool = pool;
  pthread_mutex_init(&board->lock, NULL);
  return board;
}

void rw_switchboard_destroy(rw_switchboard *board) {
  if (board != NULL) {
    rw_region_close(&board->bell);
    free(board);
  }
}

rw_status rw_switchboard_open(rw_switchboard *board, const rw_region **bell, rw_error *error) {
  pthread_mutex_lock(&board->lock);
  rw_status status =
      board->bell.memory != NULL ? RW_OK : rw_region_create(&board->bell, RW_BELL_SIZE, error);
  pthread_mutex_unlock(&board->lock);
  *bell = &board->bell;
  return status;
}

void rw_switchboard_plug(rw_switchboard *board, rw_plug *plug) {
  plug->next = board->arrivals;
  while (!atomic_compare_exchange_weak(&board->arrivals, &plug->next, plug)) {
  }
  rw_pool_add_source(board->pool, &board->source);
  wake(&board->source);
}
