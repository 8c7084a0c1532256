/* Waits on a runtime's doorbell, and then serves each shared-memory connection. */
#include "common/transport/shm/poller.h"

#include "common/base/memory.h"
#include "common/base/mutex.h"

struct rw_shm_poller {
  rw_source source;
  rw_pool *pool;
  rw_mutex lock; /* for the opening */
  rw_region doorbell;
  _Atomic(rw_shm_client *) added_clients;
  rw_shm_client *clients; /* the polling thread's */
};

static rw_doorbell *doorbell_of(const rw_shm_poller *poller) {
  return (rw_doorbell *)poller->doorbell.memory;
}

static bool poll_clients(rw_source *source, rw_time deadline) {
  rw_shm_poller *poller = RW_CONTAINER(source, rw_shm_poller, source);
  if (!rw_doorbell_wait(doorbell_of(poller), deadline)) {
    return false;
  }
  for (rw_shm_client *added =
           poller->added_clients == NULL ? NULL : atomic_exchange(&poller->added_clients, NULL);
       added != NULL;) {
    rw_shm_client *following = added->next;
    added->next = poller->clients;
    poller->clients = added;
    added = following;
  }
  for (rw_shm_client **link = &poller->clients; *link != NULL;) {
    rw_shm_client *each = *link;
    rw_shm_client *following = each->next;
    if (each->serve(each)) {
      link = &each->next;
    } else {
      *link = following;
    }
  }
  return true;
}

static void wake(rw_source *source) {
  rw_doorbell_signal(doorbell_of(RW_CONTAINER(source, rw_shm_poller, source)));
}

rw_shm_poller *rw_shm_poller_create(rw_pool *pool) {
  rw_shm_poller *poller = RW_NEW(rw_shm_poller);
  poller->source = (rw_source){poll_clients, wake};
  poller->pool = pool;
  rw_mutex_init(&poller->lock, RW_LOCK_SHM_POLLER);
  return poller;
}

void rw_shm_poller_destroy(rw_shm_poller *poller) {
  if (poller != NULL) {
    rw_region_close(&poller->doorbell);
    free(poller);
  }
}

rw_status rw_shm_poller_open(rw_shm_poller *poller, const rw_region **doorbell, rw_error *error) {
  rw_lock(&poller->lock);
  rw_status status = poller->doorbell.memory != NULL
                         ? RW_OK
                         : rw_region_create(&poller->doorbell, RW_DOORBELL_SIZE, error);
  rw_unlock(&poller->lock);
  *doorbell = &poller->doorbell;
  return status;
}

void rw_shm_poller_add(rw_shm_poller *poller, rw_shm_client *client) {
  client->next = poller->added_clients;
  while (!atomic_compare_exchange_weak(&poller->added_clients, &client->next, client)) {
  }
  rw_pool_add_source(poller->pool, &poller->source);
  wake(&poller->source);
}
