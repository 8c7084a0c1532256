/* Network addresses: as users type them, and resolved. */
#pragma once

#include <netinet/in.h>
#include <rankwire/worker_table.h>
#include <stdbool.h>
#include <sys/socket.h>

/* A host name or IP literal (without brackets), and a port. An empty host means "not set". */
typedef struct rw_endpoint {
  char host[RW_MAX_NAME + 1];
  uint16_t port; /* 0: none given, or any */
} rw_endpoint;

/* An IP address in its canonical text (IPv4-mapped IPv6 is written as IPv4), and a port. */
typedef struct rw_address {
  char ip[RW_IP_SIZE];
  uint16_t port;
} rw_address;

/* "host:port" or "[v6]:port", returned by value to be used within one expression. */
typedef struct rw_address_text {
  char text[RW_MAX_NAME + sizeof "[]:65535"];
} rw_address_text;

typedef enum rw_port_rule { RW_PORT_REQUIRED, RW_PORT_OPTIONAL } rw_port_rule;

/* Parses "host:port" or "[v6]:port"; with RW_PORT_OPTIONAL also "host", "[v6]", a bare IPv6
 * literal and port 0. Surrounding white space is ignored. `what` names the setting in errors. */
RW_MUST_USE rw_status rw_endpoint_parse(const char *what, const char *text, rw_port_rule rule,
                                        rw_endpoint *endpoint, rw_error *error);
rw_address_text rw_endpoint_format(const rw_endpoint *endpoint);

enum { RW_MAX_ENDPOINTS = 8 };

/* The addresses of replicas of one server. */
typedef struct rw_endpoints {
  size_t count;
  rw_endpoint each[RW_MAX_ENDPOINTS];
} rw_endpoints;

/* Parses a list with commas, in which each has a port. `prefix`, which may be empty, is skipped
 * before each. */
RW_MUST_USE rw_status rw_endpoints_parse(const char *what, const char *text, const char *prefix,
                                         rw_endpoints *list, rw_error *error);
/* Cut short if it does not fit. */
rw_address_text rw_endpoints_format(const rw_endpoints *list);

/* Whether the host is "localhost" or a loopback literal: not a name that only resolves to one. */
bool rw_endpoint_is_local(const rw_endpoint *endpoint);

/* Resolves to one address, the same for every process of a host: IPv4 before IPv6, and others
 * before loopback. It may block on DNS. RW_UNAVAILABLE if the name is not known (yet). */
RW_MUST_USE rw_status rw_endpoint_resolve(const rw_endpoint *endpoint, rw_address *address,
                                          rw_error *error);

/* From an IP literal that a peer sent, not terminated. False if it is none. */
bool rw_address_from_ip(const char *ip, size_t size, uint16_t port, rw_address *address);
bool rw_address_from_socket(const struct sockaddr *socket_address, rw_address *address);
/* Returns the length of what it wrote. */
socklen_t rw_address_to_socket(const rw_address *address, struct sockaddr_storage *socket_address);
rw_address_text rw_address_format(const rw_address *address);
bool rw_address_is_loopback(const rw_address *address);
bool rw_address_is_wildcard(const rw_address *address);
bool rw_address_is_ipv6(const rw_address *address);

/* The address of this host from which it would reach `target`. False if there is no route. Sends no
 * packet. */
bool rw_address_route(const rw_address *target, rw_address *source);
