/* The names of all RANKWIRE_ variables, and the search for the nearest one. */
#include "common/config/unknown_variables.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/config/option_table.h"
#include "common/config/setting_text.h"

#define PREFIX "RANKWIRE_"
enum { PREFIX_SIZE = sizeof PREFIX - 1, NAME_CAPACITY = 128 };

/* What a user may set. tests/common/config/unknown_variables_test.py holds both lists to the
 * sources. */
#define SETTING(field, variable, ...) {#field, variable},
static const struct {
  const char *option, *variable;
} settings[] = {{"", "RANKWIRE_LOG"}, {"", "RANKWIRE_LAUNCH"}, RW_OPTIONS(SETTING)};

/* Patterns of whole entries of the environment, which are never suggested. */
static const char *const others[] = {
    /* The launcher's. */
    "RANKWIRE_PYTHON=*",
    "RANKWIRE_RESTART_COUNT=*",
    "RANKWIRE_SPARE=*",
    "RANKWIRE_TERMINAL=*",
    "RANKWIRE_WARNED=*",
    /* Those of the build, the tests and the benchmarks. */
    "RANKWIRE_BENCH_*",
    "RANKWIRE_DEPS=*",
    "RANKWIRE_DEV_CACHE=*",
    "RANKWIRE_GPU_DEPS=*",
    "RANKWIRE_PYTHON_HEADERS=*",
    "RANKWIRE_SYSROOT=*",
    "RANKWIRE_TEST_*",
    /* What Kubernetes gives every pod for a Service whose name starts with "rankwire". */
    "*_SERVICE_HOST=*",
    "*_SERVICE_PORT=*",
    "*_SERVICE_PORT_*=*",
    "*_PORT=*://*",
    "*_PORT_[0-9]*_*=*",
};

static atomic_bool searched;

static bool is_known(const char *name, const char *entry) {
  bool known = false;
  for (size_t i = 0; i < RW_COUNT(settings); i++) {
    known |= settings[i].variable != NULL && strcmp(settings[i].variable, name) == 0;
  }
  for (size_t i = 0; i < RW_COUNT(others); i++) {
    known |= fnmatch(others[i], entry, 0) == 0;
  }
  return known;
}

/* The longest common subsequence, as a share of both lengths. Unlike an edit distance, this does
 * not favor short names when a whole word is missing. */
static double similarity(const char *typed, const char *real) {
  size_t size = strlen(typed);
  size_t row[NAME_CAPACITY] = {0};
  for (const char *letter = real; *letter != '\0'; letter++) {
    size_t diagonal = 0;
    for (size_t i = 1; i <= size; i++) {
      size_t above = row[i];
      bool same = toupper((unsigned char)typed[i - 1]) == *letter;
      row[i] = same ? diagonal + 1 : RW_MAX(above, row[i - 1]);
      diagonal = above;
    }
  }
  return (double)row[size] / (double)(size + strlen(real));
}

static rw_error describe(const char *name) {
  const char *nearest = settings[0].variable;
  double best = 0;
  for (size_t i = 0; i < RW_COUNT(settings); i++) {
    const char *real = settings[i].variable;
    if (real == NULL && strcasecmp(name + PREFIX_SIZE, settings[i].option) == 0) {
      return rw_error_of(RW_INVALID_ARGUMENT,
                         "%s is set, and has no effect: %s is an option that only the program "
                         "can give",
                         name, settings[i].option);
    }
    double score = real == NULL ? 0 : similarity(name + PREFIX_SIZE, real + PREFIX_SIZE);
    if (score > 0 && score >= best) {
      best = score;
      nearest = real;
    }
  }
  return rw_error_of(RW_INVALID_ARGUMENT,
                     "%s is set, and has no effect: the nearest name that Rankwire knows is %s",
                     name, nearest);
}

void rw_unknown_variables_find(rw_unknown_variable_fn found, void *context) {
  searched = true;
  for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
    const char *equals = strncmp(*entry, PREFIX, PREFIX_SIZE) == 0 ? strchr(*entry, '=') : NULL;
    if (equals == NULL || equals[1] == '\0') {
      continue;
    }
    char name[NAME_CAPACITY];
    rw_text_copy(name, RW_MIN((size_t)(equals - *entry) + 1, sizeof name), *entry);
    if (!is_known(name, *entry)) {
      found(context, name, describe(name).message);
    }
  }
}

static bool is_listed(const char *list, const char *name) {
  while (*list != '\0') {
    size_t size = strcspn(list, ",");
    if (size == strlen(name) && strncmp(list, name, size) == 0) {
      return true;
    }
    list += size + (list[size] == ',');
  }
  return false;
}

static void warn(void *context, const char *name, const char *message) {
  (void)context;
  /* The settings, and with them the level, may not have been read yet. */
  bool silenced = rw_value_is(rw_value_from_variable("RANKWIRE_LOG"), "error");
  if (!silenced && !is_listed(rw_value_from_variable(RW_WARNED_VARIABLE).text, name)) {
    rw_log(RW_LOG_WARNING, "%s", message);
  }
}

void rw_unknown_variables_warn(void) {
  if (!atomic_exchange(&searched, true)) {
    rw_unknown_variables_find(warn, NULL);
  }
}
