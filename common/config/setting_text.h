/* The text of one setting, and where it came from. */
#pragma once

#include "common/net/address.h"

/* Borrowed from an option or the environment, and trimmed, so not terminated. */
typedef struct rw_value {
  const char *source; /* for messages: "RANKWIRE_JOB", "the option job" */
  const char *text;
  size_t size; /* 0: not set */
} rw_value;

/* Drops white space, and the byte-order mark of a value that came from a file. `text` may be
 * NULL. */
rw_value rw_value_of(const char *source, const char *text);
/* `variable` may be NULL. */
rw_value rw_value_from_variable(const char *variable);
/* The first if it is set. */
rw_value rw_value_or(rw_value first, rw_value second);

bool rw_value_equals(rw_value a, rw_value b);
/* Ignores case. */
bool rw_value_is(rw_value value, const char *word);

/* Fails with `SOURCE is "TEXT": ADVICE`. */
rw_status rw_value_refuse(rw_value value, const char *advice, rw_error *error);

/* These leave their result alone if the value is not set. */
RW_MUST_USE rw_status rw_value_copy(rw_value value, char *out, size_t capacity, rw_error *error);
RW_MUST_USE rw_status rw_value_integer(rw_value value, int64_t low, int64_t high, int64_t *number,
                                       rw_error *error);
RW_MUST_USE rw_status rw_value_endpoint(rw_value value, rw_port_rule rule, rw_endpoint *endpoint,
                                        rw_error *error);
