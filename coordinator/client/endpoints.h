/* The addresses of a coordinator and its standbys. Safe from any thread. */
#pragma once

#include "common/net/address.h"
#include "common/threads/pool.h"

typedef struct rw_endpoint_list rw_endpoint_list;

/* Free it with rw_endpoint_list_destroy, which waits for a look-up that is under way. */
rw_endpoint_list *rw_endpoint_list_create(rw_pool *pool, const rw_endpoints *coordinators);
void rw_endpoint_list_destroy(rw_endpoint_list *list);

/* Looks the names up, which may block. It fails only if none has an address. Otherwise `first`,
 * which may be NULL, gets the index of the first that has. */
RW_MUST_USE rw_status rw_endpoint_list_resolve(rw_endpoint_list *list, size_t *first,
                                               rw_error *error);

/* The address of the next one. A coordinator may come back elsewhere, so this also has the names
 * looked up again in the background. Safe under any lock, once rw_endpoint_list_resolve has
 * succeeded. */
rw_address rw_endpoint_list_next(rw_endpoint_list *list);

/* 0 for NULL. */
size_t rw_endpoint_list_size(const rw_endpoint_list *list);
