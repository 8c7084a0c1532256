/* Whether this host has far more threads to run than it has cores. */
#pragma once

#include <stdbool.h>

/* If so, a healthy process may not run for seconds. It reads a file of /proc. */
bool rw_host_is_overloaded(void);
