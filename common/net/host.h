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

/* Whether `name`, which resolves to `address` or else with an empty IP, is this host. */
bool rw_host_is(const rw_endpoint *name, const rw_address *address);

typedef struct rw_master_request {
  const rw_endpoint *master; /* as rank 0 or node 0 was given it */
  const char *ifname;        /* or empty */
  bool spans_hosts;          /* the job is known to have workers on other hosts */
  bool insecure;
} rw_master_request;

typedef struct rw_master_choice {
  rw_address listen;
  rw_endpoint direct; /* `master` if that leads straight here; else an address of this host */
  bool foreign;       /* `master` is another host's address, which had better forward to this one */
} rw_master_choice;

/* Whether "localhost" only stands for rank 0's host, which other hosts know by another name. */
bool rw_master_is_stand_in(const rw_master_request *request);

/* Where to host a job's coordinator. A literal of this host or "localhost" is bound as it is. A
 * name gives the wildcard address, since a host often resolves its own differently from its peers
 * (127.0.1.1). So do a stand-in and a foreign address, but neither without TLS. It may block on
 * DNS. RW_UNAVAILABLE if the name is not known (yet). */
RW_MUST_USE rw_status rw_master_choose(const rw_master_request *request, rw_master_choice *choice,
                                       rw_error *error);

/* For messages about a foreign master; it takes the host. */
#define RW_FOREIGN_MASTER                                                                     \
  "%s is not an address of this host, so the others can join only if it forwards here, as a " \
  "Service or NAT does"
