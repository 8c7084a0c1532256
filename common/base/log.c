/* Writing log lines, and the level that filters them. */
#include "common/base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>

#include "common/base/text.h"

static const char *const level_names[] = {"error", "warning", "info", "debug"};
static _Atomic rw_log_level threshold = RW_LOG_WARNING;

rw_status rw_log_set_level(const char *name, rw_error *error) {
  for (rw_log_level level = RW_LOG_ERROR; level <= RW_LOG_DEBUG; level++) {
    if (strcasecmp(name, level_names[level]) == 0) {
      threshold = level;
      return RW_OK;
    }
  }
  return rw_fail(error, RW_INVALID_ARGUMENT,
                 "RANKWIRE_LOG is \"%s\": use error, warning, info or debug", name);
}

bool rw_log_enabled(rw_log_level level) { return level <= threshold; }

void rw_log(rw_log_level level, const char *format, ...) {
  if (rw_log_enabled(level)) {
    va_list arguments;
    va_start(arguments, format);
    (void)fprintf(stderr, "rankwire: %s: %s\n", level_names[level],
                  rw_text_format(format, arguments).text);
    va_end(arguments);
  }
}

void rw_say(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)fprintf(stderr, "rankwire: %s\n", rw_text_format(format, arguments).text);
  va_end(arguments);
}
