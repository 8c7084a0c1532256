/* Parses a subcommand's flags with getopt_long, and checks those that all of them share. */
#include "cli/flags.h"

#include <string.h>

#include "cli/cli.h"
#include "common/config/job_and_tenant_names.h"
#include "common/config/setting_text.h"

static rw_status fail_flag(int flag, const char *word, rw_error *error) {
  if (flag == ':') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s needs a value", word);
  }
  if (optopt == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "unknown option %s", word);
  }
  if (optopt >= RW_FLAG_COORDINATOR || optopt == 'h') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%.*s takes no value", (int)strcspn(word, "="),
                   word);
  }
  return rw_fail(error, RW_INVALID_ARGUMENT, "unknown option -%c", optopt);
}

char *rw_flags_trim(char *word) {
  rw_value value = rw_value_of(NULL, word);
  char *start = word + (value.text - word);
  start[value.size] = '\0';
  return start;
}

/* An unset shell variable leaves an empty value or, unquoted, the next flag. Either would else
 * silently widen a certificate, drop the audit log, or fall back on the secret. */
static rw_status check_value(const char *name, const char *word, rw_error *error) {
  optarg = rw_flags_trim(optarg);
  if (optarg[0] == '\0') {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--%s is empty", name);
  }
  if (optarg == word && strncmp(word, "--", 2) == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--%s needs a value before %s", name, word);
  }
  return RW_OK;
}

/* The library checks these too, but would call them options, and fail with status 1. */
static rw_status take_shared(rw_flags *flags, rw_error *error) {
  rw_options *options = flags->options;
  rw_endpoints coordinators;
  switch (flags->flag) {
    case RW_FLAG_COORDINATOR:
      options->coordinator = optarg;
      return rw_endpoints_parse("--coordinator", optarg, "", &coordinators, error);
    case RW_FLAG_JOB:
      options->job = optarg;
      return rw_scope_check("job", optarg, error);
    case RW_FLAG_TENANT:
      flags->tenant = optarg;
      return rw_scope_check("tenant", optarg, error);
    case RW_FLAG_LAUNCH:
      flags->launch = optarg;
      return RW_OK;
    case RW_FLAG_CERTS:
      options->certs = optarg;
      break;
    case RW_FLAG_INSECURE:
      options->insecure = true;
      break;
    default:
      return RW_OK;
  }
  return options->insecure && options->certs != NULL
             ? rw_fail(error, RW_INVALID_ARGUMENT,
                       "--insecure turns TLS off, and --certs asks for it: give only one")
             : RW_OK;
}

static rw_status read_flag(rw_flags *flags, int argc, char **argv, rw_error *error) {
  int index = -1;
  const char *short_options = flags->short_options != NULL ? flags->short_options : ":h";
  flags->flag = getopt_long(argc, argv, short_options, flags->table, &index);
  if (flags->flag == '?' || flags->flag == ':') {
    return fail_flag(flags->flag, argv[optind - 1], error);
  }
  if (flags->flag == -1 && optind < argc && !flags->takes_arguments) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "unexpected argument \"%s\"", argv[optind]);
  }
  if (index >= 0 && flags->table[index].has_arg == required_argument) {
    RW_TRY(check_value(flags->table[index].name, argv[optind - 1], error));
  }
  return take_shared(flags, error);
}

bool rw_flags_next(rw_flags *flags, int argc, char **argv) {
  rw_error error;
  do {
    if (read_flag(flags, argc, argv, &error) != RW_OK) {
      rw_cli_usage(flags->command, "%s", error.message);
    }
    if (flags->flag == 'h') {
      rw_cli_help(flags->help);
    }
  } while (flags->flag >= RW_FLAG_COORDINATOR && flags->flag < RW_FLAG_OWN);
  return flags->flag != -1;
}
