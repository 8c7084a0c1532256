/* Loopback ports that no other test can take. They are held until the test ends. */
#pragma once

#include <stdbool.h>

/* "127.0.0.1:PORT". It refuses connections until a server with SO_REUSEADDR, as gRPC's are, listens
 * there: a socket that is bound and does not listen keeps the kernel from handing it out. */
const char *port_reserve(void);

/* "[::1]:PORT", or NULL if this host has no IPv6 loopback. */
const char *port_reserve_ipv6(void);

/* A port at which the test itself listens, through `*listener`, and never answers. */
const char *port_occupy(int *listener);
bool port_was_dialled(int listener);

/* A socket connected to "127.0.0.1:PORT". */
int port_connect(const char *address);

int port_of(const char *address);
/* Counts this process's sockets that are connected to the port, and breaks them if `breaking`. */
int port_visit_sockets(int port, bool breaking);
