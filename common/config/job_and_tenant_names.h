/* The names of jobs and tenants, which must fit in a SPIFFE path as they are. */
#pragma once

#include <rankwire/identity.h>

#define RW_DEFAULT_SCOPE "default"

/* Checks the name of a `what` ("job", "tenant"): 1 to 255 of A-Z a-z 0-9 . _ -, and not "." or
 * "..". */
RW_MUST_USE rw_status rw_scope_check(const char *what, const char *name, rw_error *error);

/* Makes a valid name of any text that is not empty, by cutting it and replacing characters. */
void rw_scope_from_text(const char *text, size_t size, char name[RW_MAX_NAME + 1]);
