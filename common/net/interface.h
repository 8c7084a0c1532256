/* This host's network interfaces, and which of their addresses peers are likeliest to reach. */
#pragma once

#include <net/if.h>

#include "common/net/address.h"

/* One address of an interface. */
typedef struct rw_interface {
  char name[IF_NAMESIZE];
  rw_address address;
  bool up;
} rw_interface;

/* Release `*interfaces` with free(). */
RW_MUST_USE rw_status rw_interface_list(rw_interface **interfaces, size_t *count, rw_error *error);

typedef struct rw_interface_criteria {
  const char *name;        /* only this interface, whatever its kind; or NULL */
  const rw_address *route; /* the address that routes to the coordinator, or NULL */
  bool ipv4_only;
} rw_interface_criteria;

/* A pure function. Never an address that is down or link-local, and loopback or a container bridge
 * only by name, or where the route is over a bridge and there is nothing else. Of the rest: the
 * route, then the route's family, then IPv4, then the first. NULL if there is none. */
const rw_interface *rw_interface_pick(const rw_interface *interfaces, size_t count,
                                      rw_interface_criteria criteria);
