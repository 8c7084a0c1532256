/* Making a peer's or a user's text safe to print, and checking names. */
#pragma once

#include <rankwire/error.h>
#include <stdarg.h>
#include <stdbool.h>

/* Copies `text` as one line that is safe in a log or a terminal: the bytes of control characters
 * and of invalid UTF-8 become \xNN. What does not fit is cut at a character's boundary. */
void rw_text_clean(char *out, size_t capacity, const char *text);

typedef struct rw_text_line {
  char text[2 * RW_ERROR_SIZE];
} rw_text_line;

/* Formats a message, and cleans it by rw_text_clean. */
__attribute__((format(printf, 1, 0))) rw_text_line rw_text_format(const char *format,
                                                                  va_list arguments);

/* Copies as much of `text` as fits, always terminated. NULL counts as empty. */
void rw_text_copy(char *out, size_t capacity, const char *text);

/* Checks the name of a `what` ("worker", "function"): 1 to 255 bytes of UTF-8 without control
 * characters. */
RW_MUST_USE rw_status rw_name_check(const char *what, const char *name, size_t size,
                                    rw_error *error);

/* As rw_name_check, for a terminated string or NULL. */
RW_MUST_USE rw_status rw_name_check_string(const char *what, const char *name, rw_error *error);
/* 1 to RW_MAX_GROUP_NAME letters, digits, '_' and '-'. */
RW_MUST_USE rw_status rw_group_name_check(const char *name, size_t size, rw_error *error);

/* Goes on with FNV-1a, terminator included. It guards against accidents only. */
uint64_t rw_text_digest(uint64_t digest, const char *text);

/* False unless `text` is a whole decimal number from `min` to `max`. */
bool rw_text_to_integer(const char *text, long min, long max, long *value);
