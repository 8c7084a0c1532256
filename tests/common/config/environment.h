/* Helpers for the tests of common/config. */
#pragma once

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

/* Makes "A=1;B=2" the whole environment. */
static inline void set_environment(const char *assignments) {
  clearenv();
  char *copy = strdup(assignments);
  for (char *rest = copy, *value; (value = strsep(&rest, ";")) != NULL && *value != '\0';) {
    const char *name = strsep(&value, "=");
    setenv(name, value, 1);
  }
  free(copy);
}

static inline void expect_part(const char *text, const char *part) {
  cr_expect_not_null(strstr(text, part), "\"%s\" lacks \"%s\"", text, part);
}
