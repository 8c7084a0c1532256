/* Waits for a spare's assignment, and puts it into the environment. */
#include "common/config/spare.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/config/setting_text.h"

/* Returns 0 or errno. */
static int take_variables(FILE *assignment) {
  char *entry = NULL;
  size_t capacity = 0;
  int cause = ENODATA;
  while (cause != ENOMEM && getdelim(&entry, &capacity, '\0', assignment) > 0) {
    char *value = entry;
    const char *name = strsep(&value, "=");
    bool wanted = value != NULL && rw_value_is(rw_value_from_variable(name), RW_UNASSIGNED);
    cause = wanted && setenv(name, value, 1) != 0 ? ENOMEM : 0;
  }
  free(entry);
  return cause;
}

rw_status rw_spare_await_assignment(rw_error *error) {
  rw_value path = rw_value_from_variable(RW_SPARE_VARIABLE);
  if (path.size == 0) {
    return RW_OK;
  }
  FILE *assignment = fopen(path.text, "re");
  bool locked = assignment != NULL && TEMP_FAILURE_RETRY(flock(fileno(assignment), LOCK_SH)) == 0;
  int cause = locked ? take_variables(assignment) : errno;
  if (assignment != NULL) {
    (void)fclose(assignment);
  }
  if (cause != 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this spare cannot get a rank from its launcher (%s: %s): it must run as the "
                   "launcher's user, and see its /proc",
                   path.text, strerror(cause));
  }
  (void)unsetenv(RW_SPARE_VARIABLE);
  return RW_OK;
}
