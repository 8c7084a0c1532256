/* Chooses this host's addresses from its settings, routes and interfaces. */
#include "common/net/host.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/net/interface.h"

static const rw_address loopback = {.ip = "127.0.0.1"};

static bool is_set(const rw_endpoint *endpoint) {
  return endpoint != NULL && endpoint->host[0] != '\0';
}

/* False only if the kernel says so. The real bind reports any other failure. */
static bool is_local_address(rw_address address) {
  address.port = 0;
  struct sockaddr_storage storage;
  socklen_t size = rw_address_to_socket(&address, &storage);
  int probe = socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) {
    return errno != EAFNOSUPPORT;
  }
  bool ours = bind(probe, (struct sockaddr *)&storage, size) == 0 || errno != EADDRNOTAVAIL;
  close(probe);
  return ours;
}

static rw_address wildcard(void) {
  rw_address both_families = {.ip = "::"};
  return is_local_address(both_families) ? both_families : (rw_address){.ip = "0.0.0.0"};
}

/* Resolves a setting. The IP stays empty if there is none, or if it is a name that resolves to
 * loopback only here, as a Debian host's own name does. */
static rw_status resolve_setting(const rw_endpoint *endpoint, rw_address *address,
                                 rw_error *error) {
  *address = (rw_address){0};
  if (is_set(endpoint)) {
    RW_TRY(rw_endpoint_resolve(endpoint, address, error));
    if (rw_address_is_loopback(address) && !rw_endpoint_is_local(endpoint)) {
      address->ip[0] = '\0';
    }
  }
  return RW_OK;
}

/* Sets `choice->advertise` and the reason from the interfaces. */
static rw_status detect(const rw_host_request *request, rw_interface_criteria criteria,
                        rw_host_choice *choice, rw_error *error) {
  rw_address coordinator;
  rw_address route;
  if (is_set(request->coordinator) &&
      rw_endpoint_resolve(request->coordinator, &coordinator, NULL) == RW_OK) {
    if (criteria.name == NULL && rw_endpoint_is_local(request->coordinator)) {
      choice->advertise =
          rw_address_is_ipv6(&coordinator) && !criteria.ipv4_only ? coordinator : loopback;
      choice->reason = "the job's address is loopback";
      return RW_OK;
    }
    criteria.route = rw_address_route(&coordinator, &route) ? &route : NULL;
  }
  rw_interface *interfaces = NULL;
  size_t count = 0;
  RW_TRY(rw_interface_list(&interfaces, &count, error));
  const rw_interface *picked = rw_interface_pick(interfaces, count, criteria);
  bool found = picked != NULL;
  choice->advertise = found ? picked->address : loopback;
  free(interfaces);
  if (criteria.name != NULL && !found) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "the interface \"%s\" (RANKWIRE_IFNAME) %s; `ip address` lists this host's", criteria.name,
        if_nametoindex(criteria.name) == 0 ? "does not exist"
                                           : "is down, or has no address that peers can use");
  }
  if (criteria.name != NULL) {
    choice->reason = "it is the address of the interface that was named";
  } else if (criteria.route != NULL && strcmp(route.ip, choice->advertise.ip) == 0) {
    choice->reason = "it routes to the coordinator";
  } else {
    choice->reason = found ? "it is this host's best interface" : "this host has no other address";
  }
  return RW_OK;
}

static rw_status check_settings(const rw_address *listen, const rw_address *advertise,
                                rw_error *error) {
  if (rw_address_is_wildcard(advertise)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "cannot advertise %s: set RANKWIRE_ADVERTISE to an address that peers can dial, "
                   "or leave it unset",
                   advertise->ip);
  }
  if (listen->ip[0] != '\0' && !is_local_address(*listen)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "cannot listen at %s, which is not an address of this host: correct "
                   "RANKWIRE_LISTEN, or give a translated address as RANKWIRE_ADVERTISE",
                   listen->ip);
  }
  return RW_OK;
}

rw_status rw_host_choose(const rw_host_request *request, rw_host_choice *choice, rw_error *error) {
  rw_address listen;
  rw_address advertise;
  RW_TRY(resolve_setting(request->listen, &listen, error));
  RW_TRY(resolve_setting(request->advertise, &advertise, error));
  RW_TRY(check_settings(&listen, &advertise, error));

  bool named_interface = request->ifname != NULL && request->ifname[0] != '\0';
  rw_host_choice chosen = {.advertise = listen, .reason = "it is the address to listen at"};
  if (advertise.ip[0] == '\0' ? listen.ip[0] == '\0' || rw_address_is_wildcard(&listen)
                              : listen.ip[0] == '\0' && named_interface) {
    rw_interface_criteria criteria = {.name = named_interface ? request->ifname : NULL,
                                      .ipv4_only = strcmp(listen.ip, "0.0.0.0") == 0};
    RW_TRY(detect(request, criteria, &chosen, error));
  }
  chosen.listen = listen.ip[0] != '\0' ? listen : chosen.advertise;
  if (advertise.ip[0] != '\0') {
    if (chosen.listen.ip[0] == '\0') {
      /* Behind address translation, nothing says at which interface the peers will arrive. */
      chosen.listen = is_local_address(advertise) ? advertise : wildcard();
    }
    chosen.advertise = advertise;
    chosen.reason = "it is the address to advertise";
  }
  chosen.listen.port = listen.port != 0 ? listen.port : advertise.port;
  chosen.advertise.port = advertise.port;
  *choice = chosen;
  return RW_OK;
}

bool rw_host_is(const rw_endpoint *name, const rw_address *address) {
  char own_name[HOST_NAME_MAX + 1] = "";
  (void)gethostname(own_name, sizeof own_name - 1);
  return strcasecmp(name->host, own_name) == 0 ||
         (address->ip[0] != '\0' && is_local_address(*address));
}

bool rw_master_is_stand_in(const rw_master_request *request) {
  return request->spans_hosts && !request->insecure &&
         strcasecmp(request->master->host, "localhost") == 0;
}

rw_status rw_master_choose(const rw_master_request *request, rw_master_choice *choice,
                           rw_error *error) {
  const rw_endpoint *master = request->master;
  rw_address address = {0};
  rw_status resolved = rw_endpoint_resolve(master, &address, error);
  *choice = (rw_master_choice){.direct = *master, .foreign = !rw_host_is(master, &address)};
  if (choice->foreign && resolved != RW_OK) {
    return resolved;
  }
  if (choice->foreign && request->insecure) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "cannot host the coordinator at %s, since %s is not an address of this host: "
                   "give that of rank 0's host; behind a Service or NAT, turn TLS on, or give this "
                   "host its own address",
                   rw_endpoint_format(master).text, address.ip);
  }
  bool stand_in = rw_master_is_stand_in(request);
  bool is_direct = resolved == RW_OK && is_local_address(address) && !stand_in;
  bool literal = rw_endpoint_is_local(master) ||
                 rw_address_from_ip(master->host, strlen(master->host), 0, &choice->listen);
  choice->listen = is_direct && literal ? address : wildcard();
  choice->listen.port = master->port;
  if (!is_direct || rw_address_is_wildcard(&address)) {
    rw_host_request towards = {.coordinator = choice->foreign ? master : NULL};
    rw_interface_criteria criteria = {.name = request->ifname[0] != '\0' ? request->ifname : NULL,
                                      .ipv4_only = strcmp(choice->listen.ip, "0.0.0.0") == 0};
    rw_host_choice own;
    RW_TRY(detect(&towards, criteria, &own, error));
    rw_text_copy(choice->direct.host, sizeof choice->direct.host, own.advertise.ip);
  }
  return RW_OK;
}
