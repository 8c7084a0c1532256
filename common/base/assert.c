/* What a failed RW_ASSERT does. */
#include "common/base/assert.h"

#include <stdio.h>
#include <stdlib.h>

void rw_assertion_failed(const char *condition, const char *file, int line) {
  (void)fprintf(stderr, "rankwire: %s:%d: assertion failed: %s\n", file, line, condition);
  abort();
}
