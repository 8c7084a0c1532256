/* Resolves the coordinators' names, and goes round their addresses. */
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

rw_status rw_endpoint_list_resolve(rw_endpoint_list *list, size_t *first, rw_error *error) {
  rw_status status = RW_UNAVAILABLE;
  for (size_t i = 0; i < list->names.count; i++) {
    rw_address address;
    rw_status resolved = rw_endpoint_resolve(&list->names.each[i], &address, error);
    if (resolved == RW_OK) {
      rw_lock(&list->lock);
      list->addresses[i] = address;
      rw_unlock(&list->lock);
    }
    if (status != RW_OK && first != NULL) {
      *first = i;
    }
    status = status == RW_OK ? RW_OK : resolved;
  }
  return status;
}

static void look_up(rw_task *lookup) {
  rw_endpoint_list *list = RW_CONTAINER(lookup, rw_endpoint_list, lookup);
  /* After a failure, the old addresses are the best that there are. */
  bool found = rw_endpoint_list_resolve(list, NULL, NULL) == RW_OK;
  rw_lock(&list->lock);
  list->next_lookup = rw_after(found ? lookup_period : lookup_period / 2);
  list->looking_up = false;
  pthread_cond_signal(&list->looked_up);
  rw_unlock(&list->lock);
}

rw_endpoint_list *rw_endpoint_list_create(rw_pool *pool, const rw_endpoints *coordinators) {
  rw_endpoint_list *list = RW_NEW(rw_endpoint_list);
  list->pool = pool;
  list->names = *coordinators;
  list->lookup.run = look_up;
  list->next_lookup = rw_after(lookup_period);
  rw_mutex_init(&list->lock, RW_LOCK_ENDPOINTS);
  rw_cond_init(&list->looked_up);
  return list;
}

void rw_endpoint_list_destroy(rw_endpoint_list *list) {
  if (list == NULL) {
    return;
  }
  rw_lock(&list->lock);
  while (list->looking_up) {
    rw_pool_wait(list->pool, &list->looked_up, &list->lock, RW_NEVER);
  }
  rw_unlock(&list->lock);
  free(list);
}

rw_address rw_endpoint_list_next(rw_endpoint_list *list) {
  rw_lock(&list->lock);
  rw_address address = {0};
  while (address.port == 0) {
    address = list->addresses[list->next++ % list->names.count];
  }
  if (!list->looking_up && rw_now() >= list->next_lookup) {
    list->looking_up = true;
    rw_pool_submit(list->pool, RW_TASK_CALLBACK, &list->lookup);
  }
  rw_unlock(&list->lock);
  return address;
}

size_t rw_endpoint_list_size(const rw_endpoint_list *list) {
  return list == NULL ? 0 : list->names.count;
}
