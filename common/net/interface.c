/* Lists this host's network interfaces, and ranks their addresses. */
#include "common/net/interface.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <linux/if.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

rw_status rw_interface_list(rw_interface **interfaces, size_t *count, rw_error *error) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0) {
    return rw_fail(error, RW_UNAVAILABLE,
                   "cannot list this host's network interfaces: %s; set RANKWIRE_LISTEN",
                   strerror(errno));
  }
  size_t capacity = 1;
  for (const struct ifaddrs *at = all; at != NULL; at = at->ifa_next) {
    capacity++;
  }
  *interfaces = gpr_zalloc(capacity * sizeof **interfaces);
  *count = 0;
  for (const struct ifaddrs *at = all; at != NULL; at = at->ifa_next) {
    rw_interface *next = &(*interfaces)[*count];
    if (at->ifa_addr != NULL && rw_address_from_socket(at->ifa_addr, &next->address)) {
      rw_text_copy(next->name, sizeof next->name, at->ifa_name);
      /* A new link carries packets for up to a second before the kernel calls it running. */
      bool linked = (at->ifa_flags & (IFF_RUNNING | IFF_LOWER_UP)) != 0;
      next->up = (at->ifa_flags & IFF_UP) != 0 && linked;
      ++*count;
    }
  }
  freeifaddrs(all);
  return RW_OK;
}

/* Whether the interface leads only to this host's containers or virtual machines. A plain "br0" is
 * not among them: that is how a host's real address is often held. */
static bool is_internal(const char *name) {
  static const char *const prefixes[] = {
      "docker",  "br-",     "veth",   "cni",   "virbr",   "podman",  "lxcbr",        "lxdbr",
      "incusbr", "cali",    "cilium", "weave", "flannel", "kube-",   "nodelocaldns", "tunl",
      "vmnet",   "vboxnet", "lo:",    "dummy", "cbr",     "nerdctl", "vxlan.calico",
  };
  for (size_t i = 0; i < RW_COUNT(prefixes); i++) {
    if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0) {
      return true;
    }
  }
  return strcmp(name, "lo") == 0;
}

/* Higher is better, and 0 is of no use. */
static int score(const rw_interface *interface, rw_interface_criteria criteria) {
  const rw_address *address = &interface->address;
  bool ipv6 = rw_address_is_ipv6(address);
  struct in6_addr bytes;
  bool link_local =
      strncmp(address->ip, "169.254.", 8) == 0 ||
      (inet_pton(AF_INET6, address->ip, &bytes) == 1 && IN6_IS_ADDR_LINKLOCAL(&bytes));
  if (!interface->up || link_local || (ipv6 && criteria.ipv4_only)) {
    return 0;
  }
  bool routed = criteria.route != NULL && strcmp(criteria.route->ip, address->ip) == 0;
  if (criteria.name != NULL) {
    if (strcmp(criteria.name, interface->name) != 0) {
      return 0;
    }
  } else if (rw_address_is_loopback(address)) {
    return 0;
  } else if (is_internal(interface->name)) {
    /* A routed address on "lo" is the host's own, as in fabrics that route to each host. */
    if (!routed || strcmp(interface->name, "lo") != 0) {
      return routed;
    }
  }
  if (routed) {
    return 4;
  }
  return ipv6 == (criteria.route != NULL && rw_address_is_ipv6(criteria.route)) ? 3 : 2;
}

const rw_interface *rw_interface_pick(const rw_interface *interfaces, size_t count,
                                      rw_interface_criteria criteria) {
  const rw_interface *best = NULL;
  int best_score = 0;
  for (size_t i = 0; i < count; i++) {
    int candidate = score(&interfaces[i], criteria);
    if (candidate > best_score) {
      best = &interfaces[i];
      best_score = candidate;
    }
  }
  return best;
}
