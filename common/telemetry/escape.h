/* Anybody's text, as a string of JSON or the value of a Prometheus label. */
#pragma once

#include <rankwire/error.h>

typedef struct rw_quoted {
  char text[(2 * RW_ERROR_SIZE) + sizeof "\"\""];
} rw_quoted;

/* With the quotation marks. The text is cleaned by rw_text_clean, after which the two formats have
 * the same escapes. */
rw_quoted rw_quote(const char *text);
