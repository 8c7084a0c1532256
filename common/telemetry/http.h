/* An HTTP server for GET requests, on a thread of its own: the metrics port, and the dashboard. */
#pragma once

#include <event2/buffer.h>
#include <event2/http.h>

#include "common/net/address.h"

typedef struct rw_http rw_http;

typedef struct rw_http_site {
  const char *what;   /* "metrics": for the thread's name, and for errors */
  const char *remedy; /* for an address that it cannot listen at */
  const char *path;   /* NULL for all */
  /* Fills in the request's output headers and output buffer, and returns the HTTP status. */
  int (*answer)(void *context, struct evhttp_request *request);
  void *context;
  bool may_block; /* each request gets a thread, so that none waits for another */
} rw_http_site;

/* A port of 0 in `address` becomes the one that it got. Free it with rw_http_destroy, which waits
 * for `answer`. */
RW_MUST_USE rw_status rw_http_create(rw_address *address, const rw_http_site *site, rw_http **http,
                                     rw_error *error);
void rw_http_destroy(rw_http *http);
