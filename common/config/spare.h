/* How a spare of `rankwire run --spares` learns which worker it replaces.
 *
 * It starts with RW_UNASSIGNED in each variable that differs between a host's workers, and with the
 * path of an empty file in RW_SPARE_VARIABLE. The launcher holds an exclusive flock on that file
 * until it has written the worker's environment there, each NAME=VALUE ended by a zero byte. Unlike
 * a pipe, this serves every process of the spare, whichever descriptors it has inherited.
 * python/rankwire/_spare.py reads the same file. */
#pragma once

#include <rankwire/error.h>

#define RW_SPARE_VARIABLE "RANKWIRE_SPARE"
/* No number, so that a program that reads its rank too early fails, and does not take a default. */
#define RW_UNASSIGNED "unassigned-spare"

/* In a spare, waits for its assignment, and sets the variables that are still RW_UNASSIGNED. In any
 * other process it does nothing. */
RW_MUST_USE rw_status rw_spare_await_assignment(rw_error *error);
