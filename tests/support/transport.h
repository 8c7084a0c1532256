/* Which transport a test is meant to use, and which it does. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Whether RANKWIRE_TRANSPORT, which the Bazel target sets, lets workers share memory. */
bool transport_is_shared(void);

/* How many ends of connections the process has mapped. */
int transport_count_segments(pid_t process);
