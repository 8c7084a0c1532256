/* Choosing the address at which this host listens, and the one that it tells its peers. */
#pragma once

#include "common/net/address.h"

typedef struct rw_host_request {
  const rw_endpoint *listen; /* each may have an empty host */
  const rw_endpoint *advertise;
  const char *ifname;             /* or empty */
  const rw_endpoint *coordinator; /* NULL, or with an empty host, if the job has none */
} rw_host_request;

typedef struct rw_host_choice {
  rw_address listen;    /* port 0: any free one */
  rw_address advertise; /* never a wildcard; port 0: the port that was bound */
  const char *reason;   /* static text: why this address */
} rw_host_choice;

/* The settings win. Without them: loopback if the coordinator is rw_endpoint_is_local; else the
 * address that routes to the coordinator, unless that is loopback or a container bridge; else the
 * best interface; else loopback. Sends no packet. It may block on DNS. */
RW_MUST_USE rw_status rw_host_choose(const rw_host_request *request, rw_host_choice *choice,
                                     rw_error *error);

/* Where to bind a coordinator that others dial as `endpoint`. A literal or "localhost" is bound as
 * it is. Another name must be one of this host's, and gives the wildcard address, since a host
 * often resolves its own name differently from its peers (127.0.1.1). */
RW_MUST_USE rw_status rw_host_bind_address(const rw_endpoint *endpoint, rw_address *address,
                                           rw_error *error);
