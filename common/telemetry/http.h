/* Serves the page /metrics, on a thread of its own. */
#pragma once

#include <event2/buffer.h>

#include "common/net/address.h"

typedef struct rw_http rw_http;
typedef void (*rw_page_fn)(void *context, struct evbuffer *page);

/* Free it with rw_http_destroy, which waits for `write_page`. */
RW_MUST_USE rw_status rw_http_create(const rw_address *address, rw_page_fn write_page,
                                     void *context, rw_http **http, rw_error *error);
void rw_http_destroy(rw_http *http);
