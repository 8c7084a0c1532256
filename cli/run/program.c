/* Decides whether the program of `rankwire run` is Python's to run, and which Python's. */
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/run/flags.h"
#include "common/base/memory.h"

static bool is_file(const char *path, int access_mode) {
  struct stat status;
  return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, access_mode) == 0;
}

/* Whether execvp would find it. */
static bool is_executable(const char *name) {
  if (strchr(name, '/') != NULL) {
    return is_file(name, X_OK);
  }
  for (const char *folder = getenv("PATH"); folder != NULL;) {
    int size = (int)strcspn(folder, ":");
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s%s%s", size, folder, size > 0 ? "/" : "", name);
    if (is_file(path, X_OK)) {
      return true;
    }
    folder = folder[size] == ':' ? folder + size + 1 : NULL;
  }
  return false;
}

static bool is_script(const rw_run_flags *flags, const char *name) {
  bool named_so = fnmatch("*.py", name, 0) == 0;
  bool only_readable = access(name, R_OK) == 0 && !is_executable(name);
  /* torchrun ignores a script's #! line. */
  return flags->as_torchrun ? named_so || only_readable : named_so && only_readable;
}

char **rw_run_program(const rw_run_flags *flags, char **words, size_t count) {
  const rw_value *given = flags->given;
  bool module = given[RW_RUN_MODULE].size > 0;
  bool no_python = given[RW_RUN_NO_PYTHON].size > 0;
  if (module && no_python) {
    rw_cli_usage("run", "give either %s or %s, not both", given[RW_RUN_MODULE].source,
                 given[RW_RUN_NO_PYTHON].source);
  }
  char **program = (char **)gpr_zalloc((count + 3) * sizeof *program);
  char **next = program;
  if (module || given[RW_RUN_RUN_PATH].size > 0 || (!no_python && is_script(flags, words[0]))) {
    /* The second is from the Python package's command. */
    rw_value python = rw_value_or(rw_value_from_variable("PYTHON_EXEC"),
                                  rw_value_from_variable("RANKWIRE_PYTHON"));
    *next++ = python.size > 0 ? (char *)python.text : "python3";
  }
  if (module) {
    *next++ = "-m";
  }
  memcpy((void *)next, (void *)words, count * sizeof *words);
  return program;
}
