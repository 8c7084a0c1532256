/* Checks and makes the names of jobs and tenants. */
#include "common/config/job_and_tenant_names.h"

#include <stdbool.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";

static bool is_dots(const char *name) { return strcmp(name, ".") == 0 || strcmp(name, "..") == 0; }

rw_status rw_scope_check(const char *what, const char *name, rw_error *error) {
  size_t size = strlen(name);
  if (size == 0 || size > RW_MAX_NAME || strspn(name, allowed) != size || is_dots(name)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the %s name \"%.300s\" must be 1 to %d letters, digits, '.', '_' or '-', and "
                   "not \".\" or \"..\"",
                   what, name, RW_MAX_NAME);
  }
  return RW_OK;
}

void rw_scope_from_text(const char *text, size_t size, char name[RW_MAX_NAME + 1]) {
  size = RW_MIN(size, (size_t)RW_MAX_NAME);
  memcpy(name, text, size);
  name[size] = '\0';
  for (size_t i = 0; i < size; i++) {
    if (name[i] == '\0' || strchr(allowed, name[i]) == NULL) {
      name[i] = '-';
    }
  }
  if (is_dots(name)) {
    name[0] = '-';
  }
}
