/* Escapes text for JSON and for Prometheus labels. */
#include "common/telemetry/escape.h"

#include "common/base/text.h"

rw_quoted rw_quote(const char *text) {
  char clean[RW_ERROR_SIZE];
  rw_text_clean(clean, sizeof clean, text);
  rw_quoted quoted;
  char *out = quoted.text;
  *out++ = '"';
  for (const char *at = clean; *at != '\0'; at++) {
    if (*at == '"' || *at == '\\') {
      *out++ = '\\';
    }
    *out++ = *at;
  }
  *out++ = '"';
  *out = '\0';
  return quoted;
}
