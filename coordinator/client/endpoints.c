#include "coordinator/client/endpoints.h"

#include "common/base/memory.h"

static const rw_time lookup_period = 2 * RW_SECOND;

struct rw_lineup {
  rw_pool *pool;
  rw_endpoints names;
  rw_task lookup;

  pthread_mutex_t lock;
  pthread_cond_t looked_up;
  rw_address addresses[RW_MAX_ENDPOINTS]; /* with port 0 until the name has resolved */
  size_t next;
  rw_time next_lookup;
  bool looking_up;
};

rw_status rw_lineup_resolve(rw_lineup *lineup, size_t *first, rw_error *error) {
  rw_status status = RW_UNAVAILABLE;
  for (size_t i = 0; i < lineup->names.count; i++) {
    rw_address address;
    rw_status resolved = rw_endpoint_resolve(&lineup->names.each[i], &address, error);
    if (resolved == RW_OK) {
      pthread_mutex_lock(&lineup->lock);
      lineup->addresses[i] = address;
      pthread_mutex_unlock(&lineup->lock);
    }
    if (status != RW_OK && first != NULL) {
      *first = i;
    }
    status = status == RW_OK ? RW_OK : resolved;
  }
  return status;
}

static void look_up(rw_task *lookup) {
  rw_lineup *lineup = RW_CONTAINER(lookup, rw_lineup, lookup);
  /* After a failure, the old addresses are the best that there are. */
  bool found = rw_lineup_resolve(lineup, NULL, NULL) == RW_OK;
  pthread_mutex_lock(&lineup->lock);
  lineup->next_lookup = rw_after(found ? lookup_period : lookup_period / 2);
  lineup->looking_up = false;
  pthread_cond_signal(&lineup->looked_up);
  pthread_mutex_unlock(&lineup->lock);
}

rw_lineup *rw_lineup_create(rw_pool *pool, const rw_endpoints *coordinators) {
  rw_lineup *lineup = RW_NEW(rw_lineup);
  lineup->pool = pool;
  lineup->names = *coordinators;
  lineup->lookup.run = look_up;
  lineup->next_lookup = rw_after(lookup_period);
  pthread_mutex_init(&lineup->lock, NULL);
  pthread_cond_init(&lineup->looked_up, NULL);
  return lineup;
}

void rw_lineup_destroy(rw_lineup *lineup) {
  if (lineup == NULL) {
    return;
  }
  pthread_mutex_lock(&lineup->lock);
  while (lineup->looking_up) {
    rw_pool_wait(lineup->pool, &lineup->looked_up, &lineup->lock, RW_NEVER);
  }
  pthread_mutex_unlock(&lineup->lock);
  free(lineup);
}

rw_address rw_lineup_next(rw_lineup *lineup) {
  pthread_mutex_lock(&lineup->lock);
  rw_address address = {0};
  while (address.port == 0) {
    address = lineup->addresses[lineup->next++ % lineup->names.count];
  }
  if (!lineup->looking_up && rw_now() >= lineup->next_lookup) {
    lineup->looking_up = true;
    rw_pool_submit(lineup->pool, RW_TASK_CALLBACK, &lineup->lookup);
  }
  pthread_mutex_unlock(&lineup->lock);
  return address;
}

size_t rw_lineup_size(const rw_lineup *lineup) { return lineup == NULL ? 1 : lineup->names.count; }
