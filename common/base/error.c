/* Status names, and building the message of an rw_error. */
#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/base/text.h"

const char *rw_status_name(rw_status status) {
  static const char *const names[] = {
      "OK",
      "CANCELLED",
      "UNKNOWN",
      "INVALID_ARGUMENT",
      "DEADLINE_EXCEEDED",
      "NOT_FOUND",
      "ALREADY_EXISTS",
      "PERMISSION_DENIED",
      "RESOURCE_EXHAUSTED",
      "FAILED_PRECONDITION",
      "ABORTED",
      "OUT_OF_RANGE",
      "UNIMPLEMENTED",
      "INTERNAL",
      "UNAVAILABLE",
      "DATA_LOSS",
      "UNAUTHENTICATED",
  };
  return status == RW_WORKER_LOST ? "WORKER_LOST" : names[rw_status_from_number(status)];
}

rw_status rw_status_from_number(int64_t number) {
  bool known = (number >= RW_OK && number <= RW_UNAUTHENTICATED) || number == RW_WORKER_LOST;
  return known ? (rw_status)number : RW_UNKNOWN;
}

__attribute__((format(printf, 3, 0))) static void fill(rw_error *error, rw_status code,
                                                       const char *format, va_list arguments) {
  char raw[RW_ERROR_SIZE];
  (void)vsnprintf(raw, sizeof raw, format, arguments);
  error->code = code;
  error->rank_count = 0;
  rw_text_clean(error->message, sizeof error->message, raw);
}

rw_status rw_fail(rw_error *error, rw_status code, const char *format, ...) {
  if (error != NULL) {
    va_list arguments;
    va_start(arguments, format);
    fill(error, code, format, arguments);
    va_end(arguments);
  }
  return code;
}

rw_error rw_error_of(rw_status code, const char *format, ...) {
  rw_error error;
  va_list arguments;
  va_start(arguments, format);
  fill(&error, code, format, arguments);
  va_end(arguments);
  return error;
}

rw_status rw_fail_with(rw_error *error, const rw_error *cause) {
  if (error != NULL) {
    *error = *cause;
  }
  return cause->code;
}

static void join_texts(rw_error *error, const char *first, const char *between, const char *last) {
  uint32_t rank_count = error->rank_count;
  rw_fail(error, error->code, "%s%s%s", first, between, last);
  error->rank_count = rank_count;
}

void rw_error_prefix(rw_error *error, const char *format, ...) {
  if (error == NULL) {
    return;
  }
  char prefix[RW_ERROR_SIZE];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(prefix, sizeof prefix, format, arguments);
  va_end(arguments);
  join_texts(error, prefix, ": ", error->message);
}

void rw_error_append(rw_error *error, const char *text) {
  if (error != NULL) {
    join_texts(error, error->message, "", text);
  }
}

void rw_error_blame(rw_error *error, rw_rank rank) {
  if (error != NULL && rank != RW_NO_RANK && error->rank_count < RW_ERROR_RANKS) {
    error->ranks[error->rank_count++] = rank;
  }
}
