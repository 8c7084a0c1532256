/* Trims, compares and parses the text of a setting. */
#include "common/config/setting_text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

rw_value rw_value_of(const char *source, const char *text) {
  static const char spaces[] = " \t\r\n\v\f";
  static const char mark[] = "\xef\xbb\xbf";
  text = text == NULL ? "" : text;
  text += strncmp(text, mark, strlen(mark)) == 0 ? strlen(mark) : 0;
  text += strspn(text, spaces);
  size_t size = strlen(text);
  while (size > 0 && strchr(spaces, text[size - 1]) != NULL) {
    size--;
  }
  return (rw_value){.source = source, .text = text, .size = size};
}

rw_value rw_value_from_variable(const char *variable) {
  return rw_value_of(variable, variable == NULL ? NULL : getenv(variable));
}

rw_value rw_value_or(rw_value first, rw_value second) { return first.size > 0 ? first : second; }

bool rw_value_equals(rw_value a, rw_value b) {
  return a.size == b.size && memcmp(a.text, b.text, a.size) == 0;
}

bool rw_value_is(rw_value value, const char *word) {
  return value.size == strlen(word) && strncasecmp(value.text, word, value.size) == 0;
}

rw_status rw_value_refuse(rw_value value, const char *advice, rw_error *error) {
  const size_t shown = 100;
  return rw_fail(error, RW_INVALID_ARGUMENT, "%s is \"%.*s%s\": %s", value.source,
                 (int)RW_MIN(value.size, shown), value.text, value.size > shown ? "..." : "",
                 advice);
}

rw_status rw_value_copy(rw_value value, char *out, size_t capacity, rw_error *error) {
  if (value.size >= capacity) {
    char advice[64];
    (void)snprintf(advice, sizeof advice, "use at most %zu bytes", capacity - 1);
    return rw_value_refuse(value, advice, error);
  }
  if (value.size > 0) {
    rw_text_copy(out, value.size + 1, value.text);
  }
  return RW_OK;
}

rw_status rw_value_integer(rw_value value, int64_t low, int64_t high, int64_t *number,
                           rw_error *error) {
  if (value.size == 0) {
    return RW_OK;
  }
  /* On overflow this gives the extreme of its type, which no range here includes. */
  char *end = NULL;
  int64_t parsed = strtoll(value.text, &end, 10);
  if (end != value.text + value.size || parsed < low || parsed > high) {
    char advice[96];
    (void)snprintf(advice, sizeof advice, "use a whole number from %" PRId64 " to %" PRId64, low,
                   high);
    return rw_value_refuse(value, advice, error);
  }
  *number = parsed;
  return RW_OK;
}

rw_status rw_value_endpoint(rw_value value, rw_port_rule rule, rw_endpoint *endpoint,
                            rw_error *error) {
  return value.size == 0 ? RW_OK
                         : rw_endpoint_parse(value.source, value.text, rule, endpoint, error);
}
