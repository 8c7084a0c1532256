#include "coordinator/client/endpoints.h"

#include "common/base/memory.h"
#include "common/base/mutex.h"

static const rw_time lookup_period = 2 * RW_SECOND;

struct rw_endpoint_list {
  rw_pool *pool;
  rw_endpoints names;
  rw_task lookup;

  rw_mutex lock;
  pthread_cond_t looked_up;
  rw_address addresses[RW_MAX_ENDPOINTS]; /* with port 0 until the name has resolved */
  size_t next;
  rw_time next_lookup;
  bool looking_up;
};

rw_status rw_endpoint_list_resolve(rw_endpoint_list *endpoint_list, size_t *first,
                                   rw_error *error) {
  rw_status status = RW_UNAVAILABLE;
  for (size_t i = 0; i < endpoint_list->names.count; i++) {
    rw_address address;
    rw_status resolved = rw_endpoint_resolve(&endpoint_list->names.each[i], &address, error);
    if (resolved == RW_OK) {
      rw_lock(&endpoint_list->lock);
      endpoint_list->addresses[i] = address;
      rw_unlock(&endpoint_list->lock);
    }
    if (status != RW_OK && first != NULL) {
      *first = i;
    }
    status = status == RW_OK ? RW_OK : resolved;
  }
  return status;
}

static void look_up(rw_task *lookup) {
  rw_endpoint_list *endpoint_list = RW_CONTAINER(lookup, rw_endpoint_list, lookup);
  /* After a failure, the old addresses are the best that there are. */
  bool found = rw_endpoint_list_resolve(endpoint_list, NULL, NULL) == RW_OK;
  rw_lock(&endpoint_list->lock);
  endpoint_list->next_lookup = rw_after(found ? lookup_period : lookup_period / 2);
  endpoint_list->looking_up = false;
  pthread_cond_signal(&endpoint_list->looked_up);
  rw_unlock(&endpoint_list->lock);
}

rw_endpoint_list *rw_endpoint_list_create(rw_pool *pool, const rw_endpoints *coordinators) {
  rw_endpoint_list *endpoint_list = RW_NEW(rw_endpoint_list);
  endpoint_list->pool = pool;
  endpoint_list->names = *coordinators;
  endpoint_list->lookup.run = look_up;
  endpoint_list->next_lookup = rw_after(lookup_period);
  rw_mutex_init(&endpoint_list->lock, RW_LOCK_ENDPOINTS);
  pthread_cond_init(&endpoint_list->looked_up, NULL);
  return endpoint_list;
}

void rw_endpoint_list_destroy(rw_endpoint_list *endpoint_list) {
  if (endpoint_list == NULL) {
    return;
  }
  rw_lock(&endpoint_list->lock);
  while (endpoint_list->looking_up) {
    rw_pool_wait(endpoint_list->pool, &endpoint_list->looked_up, &endpoint_list->lock, RW_NEVER);
  }
  rw_unlock(&endpoint_list->lock);
  free(endpoint_list);
}

rw_address rw_endpoint_list_next(rw_endpoint_list *endpoint_list) {
  rw_lock(&endpoint_list->lock);
  rw_address address = {0};
  while (address.port == 0) {
    address = endpoint_list->addresses[endpoint_list->next++ % endpoint_list->names.count];
  }
  if (!endpoint_list->looking_up && rw_now() >= endpoint_list->next_lookup) {
    endpoint_list->looking_up = true;
    rw_pool_submit(endpoint_list->pool, RW_TASK_CALLBACK, &endpoint_list->lookup);
  }
  rw_unlock(&endpoint_list->lock);
  return address;
}

size_t rw_endpoint_list_size(const rw_endpoint_list *endpoint_list) {
  return endpoint_list == NULL ? 1 : endpoint_list->names.count;
}
