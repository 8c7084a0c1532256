/* Checking, cleaning and copying text that came from outside. */
#include "common/base/text.h"

#include <errno.h>
#include <rankwire/identity.h>
#include <rankwire/worker_table.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8_range.h>

#include "common/base/error.h"
#include "common/base/memory.h"

/* The size of the character at `text`, or 0 if it is a control character or not UTF-8. */
static size_t printable_size(const char *text, size_t left) {
  unsigned char first = (unsigned char)text[0];
  if (first < 0x80) {
    return first >= 0x20 && first != 0x7f;
  }
  size_t size = 2 + (size_t)(first >= 0xe0) + (size_t)(first >= 0xf0);
  if (size > left || !utf8_range_IsValid(text, size)) {
    return 0;
  }
  bool c1_control = first == 0xc2 && (unsigned char)text[1] < 0xa0;
  return c1_control ? 0 : size;
}

void rw_text_clean(char *out, size_t capacity, const char *text) {
  size_t used = 0;
  for (size_t left = strlen(text); left > 0;) {
    char escape[sizeof "\\xNN"];
    size_t taken = printable_size(text, left);
    const char *piece = text;
    size_t size = taken;
    if (taken == 0) {
      size = (size_t)snprintf(escape, sizeof escape, "\\x%02x", (unsigned char)*text);
      piece = escape;
      taken = 1;
    }
    if (used + size >= capacity) {
      break;
    }
    memcpy(out + used, piece, size);
    used += size;
    text += taken;
    left -= taken;
  }
  out[used] = '\0';
}

rw_text_line rw_text_format(const char *format, va_list arguments) {
  rw_text_line raw;
  rw_text_line line;
  (void)vsnprintf(raw.text, sizeof raw.text, format, arguments);
  rw_text_clean(line.text, sizeof line.text, raw.text);
  return line;
}

void rw_text_copy(char *out, size_t capacity, const char *text) {
  size_t size = text == NULL ? 0 : strnlen(text, capacity - 1);
  if (size > 0) {
    memmove(out, text, size);
  }
  out[size] = '\0';
}

rw_status rw_name_check(const char *what, const char *name, size_t size, rw_error *error) {
  if (size == 0 || size > RW_MAX_NAME) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a %s name takes 1 to %d bytes, and this one has %zu", what, RW_MAX_NAME, size);
  }
  for (size_t at = 0; at < size;) {
    size_t step = printable_size(name + at, size - at);
    if (step == 0) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the %s name \"%.*s\" must be UTF-8 without control characters", what,
                     (int)size, name);
    }
    at += step;
  }
  return RW_OK;
}

rw_status rw_group_name_check(const char *name, size_t size, rw_error *error) {
  bool fits = size > 0 && size <= RW_MAX_GROUP_NAME;
  for (size_t i = 0; fits && i < size; i++) {
    fits =
        name[i] != '\0' &&
        strchr("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-", name[i]) != NULL;
  }
  return fits
             ? RW_OK
             : rw_fail(error, RW_INVALID_ARGUMENT,
                       "a group cannot be named \"%.*s\": use 1 to %d letters, digits, '_' and '-'",
                       (int)RW_MIN(size, (size_t)RW_MAX_NAME), size == 0 ? "" : name,
                       RW_MAX_GROUP_NAME);
}

rw_status rw_name_check_string(const char *what, const char *name, rw_error *error) {
  return rw_name_check(what, name, name == NULL ? 0 : strlen(name), error);
}

uint64_t rw_text_digest(uint64_t digest, const char *text) {
  do {
    digest = (digest ^ (unsigned char)*text) * 0x100000001b3U;
  } while (*text++ != '\0');
  return digest;
}

bool rw_text_to_integer(const char *text, long min, long max, long *value) {
  char *end = NULL;
  errno = 0;
  *value = strtol(text, &end, 10);
  return errno == 0 && end != text && *end == '\0' && *value >= min && *value <= max;
}
