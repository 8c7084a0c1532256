/* Which of a host's interfaces is chosen. */
#include "common/net/interface.h"

#include <criterion/criterion.h>

#include "common/base/memory.h"

#define UP(name, ip) {name, {ip, 0}, true}

/* Those before USELESS are of no use to a peer. */
enum { USELESS = 10 };
static const rw_interface host[] = {
    UP("lo", "127.0.0.1"),         UP("lo", "::1"),
    UP("docker0", "172.17.0.1"),   UP("br-5f2a", "172.18.0.1"),
    UP("veth12", "10.9.0.1"),      UP("cni0", "10.244.0.1"),
    UP("virbr0", "192.168.122.1"), {"eno1", {"10.5.0.2", 0}, false},
    UP("usb0", "169.254.3.1"),     UP("eth0", "fe80::1"),
    UP("eth0", "fd00::2"),         UP("eth0", "10.0.0.2"),
    UP("ib0", "10.1.0.2"),         UP("lo", "10.255.0.2"),
};

static const char *pick(size_t count, rw_interface_criteria criteria) {
  const rw_interface *picked = rw_interface_pick(host, count, criteria);
  return picked == NULL ? "none" : picked->address.ip;
}

static const char *pick_routed(size_t count, rw_address route) {
  return pick(count, (rw_interface_criteria){.route = &route});
}

Test(interface, skips_bridges_loopback_link_local_and_down) {
  cr_expect_str_eq(pick(USELESS, (rw_interface_criteria){0}), "none");
  cr_expect_str_eq(pick(RW_COUNT(host), (rw_interface_criteria){0}), "10.0.0.2");
}

Test(interface, takes_ipv6_where_there_is_nothing_else) {
  cr_expect_str_eq(pick(USELESS + 1, (rw_interface_criteria){0}), "fd00::2");
  cr_expect_str_eq(pick(USELESS + 1, (rw_interface_criteria){.ipv4_only = true}), "none");
}

Test(interface, follows_the_route_to_the_coordinator) {
  cr_expect_str_eq(pick_routed(RW_COUNT(host), (rw_address){.ip = "10.1.0.2"}), "10.1.0.2");
  cr_expect_str_eq(pick_routed(RW_COUNT(host), (rw_address){.ip = "fd00::2"}), "fd00::2");
  cr_expect_str_eq(pick_routed(RW_COUNT(host), (rw_address){.ip = "10.255.0.2"}), "10.255.0.2");
}

Test(interface, leaves_a_route_over_loopback_or_a_bridge_if_it_can) {
  cr_expect_str_eq(pick_routed(RW_COUNT(host), (rw_address){.ip = "127.0.0.1"}), "10.0.0.2");
  cr_expect_str_eq(pick_routed(RW_COUNT(host), (rw_address){.ip = "172.17.0.1"}), "10.0.0.2");
  cr_expect_str_eq(pick_routed(USELESS, (rw_address){.ip = "172.17.0.1"}), "172.17.0.1");
}

Test(interface, a_named_one_is_taken_whatever_its_kind) {
  cr_expect_str_eq(pick(RW_COUNT(host), (rw_interface_criteria){.name = "docker0"}), "172.17.0.1");
  cr_expect_str_eq(pick(RW_COUNT(host), (rw_interface_criteria){.name = "lo"}), "127.0.0.1");
  cr_expect_str_eq(pick(RW_COUNT(host), (rw_interface_criteria){.name = "eno1"}), "none");
}
