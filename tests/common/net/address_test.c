/* Parsing, formatting and resolving addresses. */
#include "common/net/address.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

static rw_endpoint parse(const char *text, rw_port_rule rule) {
  rw_endpoint endpoint;
  rw_error error;
  cr_assert_eq(rw_endpoint_parse("X", text, rule, &endpoint, &error), RW_OK, "%s", error.message);
  return endpoint;
}

Test(address, reads_what_users_type) {
  static const struct {
    const char *text, *host;
    uint16_t port;
  } cases[] = {
      {"node3:29501", "node3", 29501},
      {" 10.0.0.1:65535\r\n", "10.0.0.1", 65535},
      {"[fd00::1]:1", "fd00::1", 1},
      {"pod_0.job.svc.:80", "pod_0.job.svc.", 80},
      {"node3", "node3", 0},
      {"node3:0", "node3", 0},
      {"[::]", "::", 0},
      {"fd00::1:80", "fd00::1:80", 0},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    rw_endpoint endpoint = parse(cases[i].text, RW_PORT_OPTIONAL);
    cr_expect_str_eq(endpoint.host, cases[i].host);
    cr_expect_eq(endpoint.port, cases[i].port);
    rw_status strict = rw_endpoint_parse("X", cases[i].text, RW_PORT_REQUIRED, &endpoint, NULL);
    cr_expect_eq(strict == RW_OK, cases[i].port != 0, "%s", cases[i].text);
  }
}

Test(address, a_malformed_one_names_the_setting_and_the_cause) {
  static const char *const cases[][2] = {
      {"", "no host"},           {":80", "no host"},
      {"node", "no port"},       {"node:", "port is not"},
      {"node:65536", "port is"}, {"node:-1", "port is"},
      {"node:8o", "port is"},    {"node:99999999999999999999", "port is"},
      {"tcp://node:80", "URL"},  {"::1:80", "brackets"},
      {"[::1:80", "brackets"},   {"[::1]80", "brackets"},
      {"[node]:80", "IPv6"},     {"[fe80::1%eth0]:80", "zone"},
      {"10.0.1:80", "IPv4"},     {"256.0.0.1:80", "IPv4"},
      {"a b:80", "host name"},   {"a..b:80", "host name"},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    rw_endpoint endpoint;
    rw_error error;
    cr_assert_eq(rw_endpoint_parse("SETTING", cases[i][0], RW_PORT_REQUIRED, &endpoint, &error),
                 RW_INVALID_ARGUMENT, "%s", cases[i][0]);
    cr_expect(strstr(error.message, "SETTING") && strstr(error.message, cases[i][0]) &&
                  strstr(error.message, cases[i][1]),
              "%s", error.message);
  }
}

Test(address, a_long_host_is_refused_and_never_cut) {
  char text[1000] = "";
  for (size_t size = 1; size < sizeof text; size++) {
    text[size - 1] = 'a';
    rw_endpoint endpoint;
    rw_status status = rw_endpoint_parse("X", text, RW_PORT_OPTIONAL, &endpoint, NULL);
    cr_assert_eq(status == RW_OK, size <= RW_MAX_NAME);
    cr_assert(status != RW_OK || strcmp(endpoint.host, text) == 0);
  }
}

Test(address, whatever_parses_survives_formatting) {
  static const char *const pieces[] = {"[", "]",  ":",    "::",       ".",     "1",
                                       "0", "80", "fd00", "a",        "-",     " ",
                                       "%", "/",  "\xff", "10.0.0.1", "[::1]", "65536"};
  unsigned seed = 1;
  int accepted = 0;
  for (int round = 0; round < 50000; round++) {
    char text[64] = "";
    char *end = text;
    for (int left = rand_r(&seed) % 7; left > 0; left--) {
      end = stpcpy(end, pieces[(size_t)rand_r(&seed) % RW_COUNT(pieces)]);
    }
    rw_endpoint first;
    if (rw_endpoint_parse("X", text, RW_PORT_OPTIONAL, &first, NULL) == RW_OK) {
      rw_endpoint second = parse(rw_endpoint_format(&first).text, RW_PORT_OPTIONAL);
      cr_assert(strcmp(first.host, second.host) == 0 && first.port == second.port, "%s", text);
      accepted++;
    }
  }
  cr_assert_gt(accepted, 1000);
}

Test(address, every_spelling_of_an_ip_gives_one_text) {
  static const char *const cases[][2] = {{"::FFFF:10.0.0.1", "10.0.0.1:7"},
                                         {"FD00:0:0:0:0:0:0:01", "[fd00::1]:7"}};
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    rw_address address;
    struct sockaddr_storage storage;
    cr_assert(rw_address_from_ip(cases[i][0], strlen(cases[i][0]), 7, &address));
    rw_address_to_socket(&address, &storage);
    cr_assert(rw_address_from_socket((struct sockaddr *)&storage, &address));
    rw_address_text text = rw_address_format(&address);
    cr_expect_str_eq(text.text, cases[i][1]);
  }
}

Test(address, a_peers_ip_is_read_by_its_size) {
  rw_address address;
  cr_assert(rw_address_from_ip("10.0.0.123", 8, 1, &address));
  cr_expect_str_eq(address.ip, "10.0.0.1");
  cr_expect_not(rw_address_from_ip("10.0.0.1\0x", 10, 1, &address));
  cr_expect_not(rw_address_from_ip("localhost", 9, 1, &address));
  cr_expect_not(rw_address_from_ip(NULL, 0, 1, &address));
}

Test(address, only_localhost_and_loopback_literals_are_local) {
  static const char *const hosts[] = {"LocalHost",        "127.0.1.1", "0::1",
                                      "::ffff:127.0.0.1", "0.0.0.0",   "127.a",
                                      "localhost.example"};
  for (size_t i = 0; i < RW_COUNT(hosts); i++) {
    rw_endpoint endpoint = parse(hosts[i], RW_PORT_OPTIONAL);
    cr_expect_eq(rw_endpoint_is_local(&endpoint), i < 4, "%s", hosts[i]);
  }
}
