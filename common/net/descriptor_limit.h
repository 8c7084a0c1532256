/* The limit on file descriptors, of which each connection takes one. */
#pragma once

#include <rankwire/error.h>

/* How many connections a server may accept. The rest are for the program, and for our own. */
int rw_descriptors_for_connections(void);
/* The same, with those that it has ended and gRPC has yet to close. */
int rw_descriptors_for_accepting(void);

/* Raises the soft limit, by default 1024, as far as it goes. */
void rw_descriptors_raise(void);

/* Fails if a coordinator with room for `connections` cannot serve a job of `workers`. */
RW_MUST_USE rw_status rw_descriptors_check(int32_t workers, int connections, rw_error *error);

/* Fails unless a few more can be opened. gRPC aborts if it cannot open those that it starts with.
 */
RW_MUST_USE rw_status rw_descriptors_check_spare(rw_error *error);
