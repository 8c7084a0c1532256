/* Parses, resolves and formats network addresses. */
#include "common/net/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/text.h"

#define DIGITS "0123456789"
#define SPACES " \t\r\n\v\f"
#define NAME_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-._"

/* The parsing functions return what is wrong, or NULL. */

static const char *parse_port(const char *text, rw_port_rule rule, uint16_t *port) {
  if (text == NULL) {
    return rule == RW_PORT_REQUIRED ? "it has no port" : NULL;
  }
  size_t digits = strspn(text, DIGITS);
  long number = digits > 0 && digits <= 5 && text[digits] == '\0' ? strtol(text, NULL, 10) : -1;
  if (number < 0 || number > UINT16_MAX || (number == 0 && rule == RW_PORT_REQUIRED)) {
    return "the port is not a number from 1 to 65535";
  }
  *port = (uint16_t)number;
  return NULL;
}

static const char *check_ipv6(const char *host) {
  struct in6_addr ignored;
  if (strchr(host, '%') != NULL) {
    return "an address with a zone means nothing to other hosts";
  }
  return inet_pton(AF_INET6, host, &ignored) == 1 ? NULL : "the IPv6 address is malformed";
}

static const char *check_name(const char *host) {
  size_t size = strlen(host);
  struct in_addr ignored;
  if (size == 0) {
    return "it has no host";
  }
  if (size > RW_MAX_NAME) {
    return "the host name is longer than 255 bytes";
  }
  /* The resolver would read "10.1" or "29500" as an address that the user never meant. */
  if (strspn(host, DIGITS) == size) {
    return "the host is missing, since a number alone is none";
  }
  if (strspn(host, DIGITS ".") == size) {
    return inet_pton(AF_INET, host, &ignored) == 1 ? NULL : "the IPv4 address is malformed";
  }
  if (strspn(host, NAME_CHARACTERS) != size || host[0] == '.' || strstr(host, "..") != NULL) {
    return "the host name is malformed";
  }
  return NULL;
}

/* Cuts `text` up in place. */
static const char *parse_endpoint(char *text, rw_port_rule rule, rw_endpoint *endpoint) {
  if (strstr(text, "://") != NULL) {
    return "it is a URL";
  }
  char *host = text;
  char *colon = strchr(text, ':');
  bool ipv6 = text[0] == '[' || colon != strrchr(text, ':');
  if (text[0] == '[') {
    char *bracket = strchr(++host, ']');
    if (bracket == NULL || (bracket[1] != '\0' && bracket[1] != ':')) {
      return "its brackets do not enclose the host";
    }
    *bracket = '\0';
    colon = bracket[1] == ':' ? bracket + 1 : NULL;
  } else if (ipv6) {
    if (rule == RW_PORT_REQUIRED) {
      return "an IPv6 address needs brackets before its port";
    }
    colon = NULL;
  }
  if (colon != NULL) {
    *colon = '\0';
  }
  const char *fault = ipv6 ? check_ipv6(host) : check_name(host);
  rw_text_copy(endpoint->host, sizeof endpoint->host, host);
  return fault != NULL ? fault
                       : parse_port(colon == NULL ? NULL : colon + 1, rule, &endpoint->port);
}

rw_status rw_endpoint_parse(const char *what, const char *text, rw_port_rule rule,
                            rw_endpoint *endpoint, rw_error *error) {
  text = text == NULL ? "" : text + strspn(text, SPACES);
  size_t size = strlen(text);
  while (size > 0 && strchr(SPACES, text[size - 1]) != NULL) {
    size--;
  }
  char copy[sizeof(rw_address_text)];
  rw_endpoint parsed = {0};
  const char *fault = "it is too long";
  if (size < sizeof copy) {
    rw_text_copy(copy, size + 1, text);
    fault = parse_endpoint(copy, rule, &parsed);
  }
  if (fault != NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s is \"%.*s\": %s; use %shost:port or [IPv6]:port",
                   what, (int)(size < sizeof copy ? size : sizeof copy), text, fault,
                   rule == RW_PORT_OPTIONAL ? "host, " : "");
  }
  *endpoint = parsed;
  return RW_OK;
}

static rw_address_text format(const char *host, uint16_t port) {
  rw_address_text out;
  bool ipv6 = strchr(host, ':') != NULL;
  (void)snprintf(out.text, sizeof out.text, "%s%.255s%s:%u", ipv6 ? "[" : "", host, ipv6 ? "]" : "",
                 port);
  return out;
}

rw_address_text rw_endpoint_format(const rw_endpoint *endpoint) {
  return format(endpoint->host, endpoint->port);
}

/* The address of a host that needs no resolver. */
static bool fixed_address(const rw_endpoint *endpoint, rw_address *address) {
  const char *ip = strcasecmp(endpoint->host, "localhost") == 0 ? "127.0.0.1" : endpoint->host;
  return rw_address_from_ip(ip, strlen(ip), endpoint->port, address);
}

rw_status rw_endpoints_parse(const char *what, const char *text, const char *prefix,
                             rw_endpoints *list, rw_error *error) {
  const char *whole = text;
  list->count = 0;
  do {
    text += strspn(text, SPACES);
    text += strncasecmp(text, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0;
    size_t size = strcspn(text, ",");
    char one[2 * sizeof(rw_address_text)];
    rw_text_copy(one, size < sizeof one ? size + 1 : sizeof one, text);
    if (list->count == RW_MAX_ENDPOINTS) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "%s lists too many addresses: give %d at most",
                     what, RW_MAX_ENDPOINTS);
    }
    char entry[128];
    (void)snprintf(entry, sizeof entry, "entry %zu of %s", list->count + 1, what);
    RW_TRY(rw_endpoint_parse(strchr(whole, ',') == NULL ? what : entry, one, RW_PORT_REQUIRED,
                             &list->each[list->count++], error));
    text += size;
    text += strspn(text, "," SPACES);
  } while (*text != '\0');
  return RW_OK;
}

rw_address_text rw_endpoints_format(const rw_endpoints *list) {
  rw_address_text out = {""};
  for (size_t i = 0; i < list->count; i++) {
    size_t used = strlen(out.text);
    if (i > 0 && used + 1 < sizeof out.text) {
      out.text[used++] = ',';
    }
    rw_text_copy(out.text + used, sizeof out.text - used, rw_endpoint_format(&list->each[i]).text);
  }
  return out;
}

bool rw_endpoint_is_local(const rw_endpoint *endpoint) {
  rw_address address;
  return fixed_address(endpoint, &address) && rw_address_is_loopback(&address);
}

/* Higher is better. A name may have an address with no route, such as IPv4 on an IPv6-only host. */
static int preference(const rw_address *address) {
  rw_address source;
  if (!rw_address_route(address, &source)) {
    return 0;
  }
  return (rw_address_is_loopback(address) ? 1 : 3) + !rw_address_is_ipv6(address);
}

rw_status rw_endpoint_resolve(const rw_endpoint *endpoint, rw_address *address, rw_error *error) {
  if (fixed_address(endpoint, address)) {
    return RW_OK;
  }
  struct addrinfo *found = NULL;
  int failure =
      getaddrinfo(endpoint->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
  if (failure != 0) {
    return rw_fail(error, RW_UNAVAILABLE,
                   "cannot resolve the host name \"%s\": %s; check it, or give an IP address",
                   endpoint->host, failure == EAI_SYSTEM ? strerror(errno) : gai_strerror(failure));
  }
  int best = -1;
  for (const struct addrinfo *at = found; at != NULL; at = at->ai_next) {
    rw_address candidate;
    int score = rw_address_from_socket(at->ai_addr, &candidate) ? preference(&candidate) : -2;
    /* Name servers rotate their answers, so a tie is not left to their order. */
    if (score > best || (score == best && strcmp(candidate.ip, address->ip) < 0)) {
      best = score;
      *address = candidate;
    }
  }
  freeaddrinfo(found);
  address->port = endpoint->port;
  return RW_OK;
}

static void set_ip(int family, const void *bytes, uint16_t port, rw_address *address) {
  if (family == AF_INET6 && IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)bytes)) {
    family = AF_INET;
    bytes = (const char *)bytes + sizeof(struct in6_addr) - sizeof(struct in_addr);
  }
  *address = (rw_address){.port = port};
  inet_ntop(family, bytes, address->ip, sizeof address->ip);
}

bool rw_address_from_ip(const char *ip, size_t size, uint16_t port, rw_address *address) {
  char text[RW_IP_SIZE] = "";
  if (size == 0 || size >= sizeof text || memchr(ip, '\0', size) != NULL) {
    return false;
  }
  memcpy(text, ip, size);
  struct in6_addr bytes;
  int family = strchr(text, ':') != NULL ? AF_INET6 : AF_INET;
  if (inet_pton(family, text, &bytes) != 1) {
    return false;
  }
  set_ip(family, &bytes, port, address);
  return true;
}

bool rw_address_from_socket(const struct sockaddr *socket_address, rw_address *address) {
  int family = socket_address->sa_family;
  if (family == AF_INET) {
    const struct sockaddr_in *ipv4 = (const struct sockaddr_in *)socket_address;
    set_ip(family, &ipv4->sin_addr, ntohs(ipv4->sin_port), address);
  } else if (family == AF_INET6) {
    const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)socket_address;
    set_ip(family, &ipv6->sin6_addr, ntohs(ipv6->sin6_port), address);
  }
  return family == AF_INET || family == AF_INET6;
}

socklen_t rw_address_to_socket(const rw_address *address, struct sockaddr_storage *socket_address) {
  if (rw_address_is_ipv6(address)) {
    struct sockaddr_in6 ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    inet_pton(AF_INET6, address->ip, &ipv6.sin6_addr);
    memcpy(socket_address, &ipv6, sizeof ipv6);
    return sizeof ipv6;
  }
  struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(address->port)};
  inet_pton(AF_INET, address->ip, &ipv4.sin_addr);
  memcpy(socket_address, &ipv4, sizeof ipv4);
  return sizeof ipv4;
}

rw_address_text rw_address_format(const rw_address *address) {
  return format(address->ip, address->port);
}

bool rw_address_is_loopback(const rw_address *address) {
  return strncmp(address->ip, "127.", 4) == 0 || strcmp(address->ip, "::1") == 0;
}

bool rw_address_is_wildcard(const rw_address *address) {
  return strcmp(address->ip, "0.0.0.0") == 0 || strcmp(address->ip, "::") == 0;
}

bool rw_address_is_ipv6(const rw_address *address) { return strchr(address->ip, ':') != NULL; }

bool rw_address_route(const rw_address *target, rw_address *source) {
  /* Connecting a datagram socket only consults the routing table. Any port but 0 will do. */
  rw_address remote = *target;
  remote.port = 1;
  struct sockaddr_storage storage;
  socklen_t size = rw_address_to_socket(&remote, &storage);
  int probe = socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) {
    return false;
  }
  struct sockaddr *generic = (struct sockaddr *)&storage;
  bool routed = connect(probe, generic, size) == 0 && getsockname(probe, generic, &size) == 0 &&
                rw_address_from_socket(generic, source);
  close(probe);
  source->port = 0;
  return routed && !rw_address_is_wildcard(source);
}
