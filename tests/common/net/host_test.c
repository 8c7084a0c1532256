/* Each test makes a host of its own: interfaces, a name and /etc/hosts, in new namespaces. */
#include "common/net/host.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/net/interface.h"

#define DOCKER_FIRST                                                       \
  "ip link add docker0 type veth peer name p0 && ip link set p0 up && "    \
  "ip address add 172.17.0.1/16 dev docker0 && ip link set docker0 up && " \
  "ip link add eth0 type veth peer name ib0 && ip link set eth0 up && ip link set ib0 up"
#define IPV4 \
  DOCKER_FIRST " && ip address add 10.0.0.2/24 dev eth0 && ip address add 10.1.0.2/24 dev ib0"
#define IPV6 DOCKER_FIRST " && ip address add fd00::2/64 dev eth0 nodad"

static bool shell(const char *command) {
  char line[1024];
  (void)snprintf(line, sizeof line, "PATH=$PATH:/usr/sbin:/sbin; %s", command);
  return system(line) == 0; /* NOLINT(cert-env33-c,bugprone-command-processor): fixed commands. */
}

static void replace_file(const char *path, const char *text) {
  char name[] = "/tmp/rankwire-host-XXXXXX";
  int file = mkstemp(name);
  cr_assert_eq(write(file, text, strlen(text)), (ssize_t)strlen(text));
  close(file);
  int mounted = mount(name, path, NULL, MS_BIND, NULL);
  unlink(name);
  cr_assert_eq(mounted, 0, "cannot cover %s", path);
}

/* The kernel marks a link as running a moment after it is set up. */
static bool all_links_run(void) {
  rw_interface *interfaces = NULL;
  size_t count = 0;
  cr_assert_eq(rw_interface_list(&interfaces, &count, NULL), RW_OK);
  bool running = true;
  for (size_t i = 0; i < count; i++) {
    running = running && interfaces[i].up;
  }
  free(interfaces);
  return running;
}

static void become_host(const char *links) {
  if (unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUTS) != 0 ||
      mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0) {
    cr_skip_test("cannot make a network namespace: %s", strerror(errno));
  }
  if (!shell("ip link set lo up") || !shell(links)) {
    cr_skip_test("`ip` is missing, or this kernel lacks veth links or IPv6");
  }
  cr_assert_eq(sethostname("node1", strlen("node1")), 0);
  replace_file("/etc/nsswitch.conf", "hosts: files\n");
  replace_file("/etc/host.conf", "multi on\n");
  replace_file("/etc/hosts",
               "127.0.1.1 node1\n10.1.0.9 node2\n10.1.0.2 node1-ib\n"
               "127.0.0.2 many\n10.0.0.8 many\n10.0.0.7 many\nfd00::7 many\n");
  for (rw_time deadline = rw_after(30 * RW_SECOND); !all_links_run(); usleep(1000)) {
    cr_assert_lt(rw_now(), deadline, "the links never came up");
  }
}

static rw_endpoint endpoint(const char *text) {
  rw_endpoint parsed = {0};
  cr_assert(text == NULL || rw_endpoint_parse("X", text, RW_PORT_OPTIONAL, &parsed, NULL) == RW_OK);
  return parsed;
}

typedef struct criteria {
  const char *listen, *advertise, *ifname, *coordinator;
} criteria;

/* "LISTEN ADVERTISE", or the error's message. */
static const char *choose(criteria given) {
  static rw_error result;
  rw_endpoint listen = endpoint(given.listen);
  rw_endpoint advertise = endpoint(given.advertise);
  rw_endpoint coordinator = endpoint(given.coordinator);
  rw_host_request request = {&listen, &advertise, given.ifname != NULL ? given.ifname : "",
                             &coordinator};
  rw_host_choice choice;
  if (rw_host_choose(&request, &choice, &result) == RW_OK) {
    (void)snprintf(result.message, sizeof result.message, "%s %s",
                   rw_address_format(&choice.listen).text,
                   rw_address_format(&choice.advertise).text);
  }
  return result.message;
}

/* The address that `function` gives, or the error's message. */
static const char *address_from(rw_status (*function)(const rw_endpoint *, rw_address *,
                                                      rw_error *),
                                const char *text) {
  static rw_error result;
  rw_endpoint given = endpoint(text);
  rw_address address;
  if (function(&given, &address, &result) == RW_OK) {
    rw_text_copy(result.message, sizeof result.message, rw_address_format(&address).text);
  }
  return result.message;
}

static void expect(const char *result, const char *start) {
  cr_expect_eq(strncmp(result, start, strlen(start)), 0, "\"%s\" is not \"%s\"", result, start);
}

Test(host, skips_a_docker_bridge_and_a_name_that_resolves_to_127_0_1_1) {
  become_host(IPV4 " && ip address del 10.1.0.2/24 dev ib0");
  expect(choose((criteria){0}), "10.0.0.2:0 10.0.0.2:0");
  expect(choose((criteria){.coordinator = "node1:1"}), "10.0.0.2:0 10.0.0.2:0");
  expect(choose((criteria){.coordinator = "172.17.0.5:1"}), "10.0.0.2:0 10.0.0.2:0");
  expect(choose((criteria){.coordinator = "not-known-yet:1"}), "10.0.0.2:0 10.0.0.2:0");
  expect(choose((criteria){.listen = "node1:7"}), "10.0.0.2:7 10.0.0.2:0");
  expect(choose((criteria){.advertise = "node1"}), "10.0.0.2:0 10.0.0.2:0");
}

Test(host, takes_the_address_that_routes_to_the_coordinator) {
  become_host(IPV4);
  expect(choose((criteria){.coordinator = "node2:1"}), "10.1.0.2:0 10.1.0.2:0");
  expect(choose((criteria){.coordinator = "10.0.0.9:1"}), "10.0.0.2:0 10.0.0.2:0");
}

Test(host, a_local_job_stays_on_loopback) {
  become_host(IPV4);
  expect(choose((criteria){.coordinator = "localhost:1"}), "127.0.0.1:0 127.0.0.1:0");
  expect(choose((criteria){.coordinator = "[::1]:1"}), "[::1]:0 [::1]:0");
}

Test(host, one_without_a_network_uses_loopback) {
  become_host("true");
  expect(choose((criteria){.coordinator = "node1:1"}), "127.0.0.1:0 127.0.0.1:0");
}

Test(host, one_with_only_ipv6_uses_it) {
  become_host(IPV6);
  expect(choose((criteria){0}), "[fd00::2]:0 [fd00::2]:0");
  expect(choose((criteria){.coordinator = "node1:1"}), "[fd00::2]:0 [fd00::2]:0");
  expect(address_from(rw_endpoint_resolve, "many:5"), "[fd00::7]:5");
}

Test(host, the_settings_win) {
  become_host(IPV4);
  expect(choose((criteria){.listen = "10.0.0.2:7", .coordinator = "node2:1"}),
         "10.0.0.2:7 10.0.0.2:0");
  expect(choose((criteria){.listen = "0.0.0.0", .coordinator = "node2:1"}), "0.0.0.0:0 10.1.0.2:0");
  expect(choose((criteria){.ifname = "ib0", .coordinator = "localhost:1"}),
         "10.1.0.2:0 10.1.0.2:0");
  expect(choose((criteria){.advertise = "node1-ib"}), "10.1.0.2:0 10.1.0.2:0");
  expect(choose((criteria){.advertise = "192.0.2.1:9"}), "[::]:9 192.0.2.1:9");
  expect(choose((criteria){.advertise = "192.0.2.1", .ifname = "ib0"}), "10.1.0.2:0 192.0.2.1:0");
  expect(choose((criteria){.listen = "[::]:7", .advertise = "192.0.2.1:9"}), "[::]:7 192.0.2.1:9");
}

Test(host, a_setting_that_cannot_work_names_its_cause) {
  become_host(IPV4);
  expect(choose((criteria){.listen = "node2"}), "cannot listen at 10.1.0.9");
  expect(choose((criteria){.listen = "nobody"}), "cannot resolve the host name \"nobody\"");
  expect(choose((criteria){.advertise = "0.0.0.0"}), "cannot advertise 0.0.0.0");
  expect(choose((criteria){.ifname = "eth9"}), "the interface \"eth9\" (RANKWIRE_IFNAME) does not");
  expect(choose((criteria){.ifname = "p0"}),
         "the interface \"p0\" (RANKWIRE_IFNAME) is down, or has no");
}

Test(host, a_name_resolves_to_its_lowest_ipv4_address_beyond_loopback) {
  become_host(IPV4 " && ip address add fd00::2/64 dev eth0 nodad");
  expect(address_from(rw_endpoint_resolve, "many:5"), "10.0.0.7:5");
}

/* "LISTEN DIRECT", and then "foreign" if it is; or the error's message. */
static const char *master(const char *text, bool spans_hosts, bool insecure) {
  static rw_error result;
  rw_endpoint given = endpoint(text);
  rw_master_choice choice;
  if (rw_master_choose(&(rw_master_request){&given, "", spans_hosts, insecure}, &choice, &result) ==
      RW_OK) {
    (void)snprintf(result.message, sizeof result.message, "%s %s%s.",
                   rw_address_format(&choice.listen).text, choice.direct.host,
                   choice.foreign ? " foreign" : "");
  }
  return result.message;
}

Test(host, a_master_of_this_host_is_dialled_as_given) {
  become_host(IPV4);
  expect(master("localhost:5", false, false), "127.0.0.1:5 localhost.");
  expect(master("127.0.0.1:5", true, false), "127.0.0.1:5 127.0.0.1.");
  expect(master("10.0.0.2:5", true, false), "10.0.0.2:5 10.0.0.2.");
  expect(master("node1:5", true, false), "[::]:5 node1.");
  expect(master("node1-ib:5", true, true), "[::]:5 node1-ib.");
  expect(master("nobody:5", true, false), "cannot resolve the host name \"nobody\"");
}

Test(host, a_master_that_stands_for_this_host_opens_every_interface_but_only_with_tls) {
  become_host(IPV4);
  expect(master("node2:5", true, false), "[::]:5 10.1.0.2 foreign.");
  expect(master("10.0.0.9:5", true, false), "[::]:5 10.0.0.2 foreign.");
  expect(master("localhost:5", true, false), "[::]:5 10.");
  expect(master("0.0.0.0:5", true, true), "0.0.0.0:5 10.");
  expect(master("node2:5", true, true), "cannot host the coordinator at node2:5");
  expect(master("localhost:5", true, true), "127.0.0.1:5 localhost.");
}
