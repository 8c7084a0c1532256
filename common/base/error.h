/* Filling in and passing on an rw_error. */
#pragma once

#include <rankwire/error.h>

#define RW_PRINTF(format_index) __attribute__((format(printf, (format_index), (format_index) + 1)))

/* Returns a failure from the enclosing function. */
#define RW_TRY(expression)          \
  do {                              \
    rw_status tried = (expression); \
    if (tried != RW_OK) {           \
      return tried;                 \
    }                               \
  } while (0)

/* Fills `error`, which may be NULL, and returns `code`. The arguments may point into `error`.
 * The message is cleaned by rw_text_clean, so they may hold anything that a peer or user sent. */
RW_PRINTF(3) rw_status rw_fail(rw_error *error, rw_status code, const char *format, ...);

/* The same, as a value. */
RW_PRINTF(2) rw_error rw_error_of(rw_status code, const char *format, ...);

/* Copies `cause` to `error`, which may be NULL, and returns its code. */
rw_status rw_fail_with(rw_error *error, const rw_error *cause);

/* Put text before the message of `error`, with a colon, or after it. The rest stays as it is. */
RW_PRINTF(2) void rw_error_prefix(rw_error *error, const char *format, ...);
void rw_error_append(rw_error *error, const char *text);

/* Records a rank that `error` is about. */
void rw_error_blame(rw_error *error, rw_rank rank);

/* The status that a number from a peer stands for: RW_UNKNOWN if it is none of ours. */
rw_status rw_status_from_number(int64_t number);
