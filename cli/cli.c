#include "cli/cli.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

void rw_cli_say(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  rw_text_line line = rw_text_format(format, arguments);
  va_end(arguments);
  (void)fprintf(stderr, "rankwire: %s\n", line.text);
}

int rw_cli_failed(const rw_error *error) {
  rw_cli_say("%s", error->message);
  return RW_EXIT_FAILED;
}

int rw_cli_usage(const char *command, const char *format, ...) {
  char problem[RW_ERROR_SIZE];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(problem, sizeof problem, format, arguments);
  va_end(arguments);
  rw_cli_say("%s; see `rankwire %s%s--help`", problem, command, command[0] == '\0' ? "" : " ");
  return RW_EXIT_USAGE;
}

int rw_cli_bad_option(const char *command, int option, char **argv) {
  const char *word = argv[optind - 1];
  if (option == ':') {
    return rw_cli_usage(command, "%s needs a value", word);
  }
  if (optopt != 0 && strncmp(word, "--", 2) != 0) {
    return rw_cli_usage(command, "unknown option -%c", optopt);
  }
  return rw_cli_usage(command, "unknown option %s", word);
}

int rw_cli_help(const char *text) {
  (void)fputs(text, stdout);
  return RW_EXIT_DONE;
}

bool rw_cli_parse_integer(const char *text, long min, long max, long *value) {
  char *end = NULL;
  errno = 0;
  *value = strtol(text, &end, 10);
  return errno == 0 && end != text && *end == '\0' && *value >= min && *value <= max;
}

/* Cleaned text is UTF-8 without control characters, which leaves two characters to escape. */
void rw_cli_print_json_text(const char *key, const char *cleaned) {
  if (cleaned[0] == '\0') {
    printf("\"%s\": null, ", key);
    return;
  }
  printf("\"%s\": \"", key);
  for (const char *at = cleaned; *at != '\0'; at++) {
    if (*at == '"' || *at == '\\') {
      putchar('\\');
    }
    putchar(*at);
  }
  printf("\", ");
}
