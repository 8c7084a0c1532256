/* Reads the flags of `rankwire run` in both spellings, and torchrun's variables for them. */
#include "cli/run/flags.h"

#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "common/base/memory.h"
#include "common/membership/worker_table.h"

#define OWN_ROW(id, name, takes_value) {"--" name, NULL, takes_value},
#define TORCHRUN_ROW(id, name, takes_value) {"--" name, "PET_" #id, takes_value},
static const struct {
  const char *flag, *variable;
  bool takes_value;
} rows[] = {RW_RUN_OWN_FLAGS(OWN_ROW) RW_RUN_TORCHRUN_FLAGS(TORCHRUN_ROW)};

static const struct option shared[] = {RW_JOB_FLAGS};

typedef struct flag_table {
  struct option options[RW_COUNT(rows) + RW_COUNT(rows) + RW_COUNT(shared)];
  char underscored[RW_COUNT(rows)][32];
} flag_table;

void rw_run_refuse(rw_value value, const char *advice) {
  rw_error error;
  (void)rw_value_refuse(value, advice, &error);
  rw_cli_usage("run", "%s", error.message);
}

int32_t rw_run_number(rw_value value, long min, long max, int32_t fallback) {
  long number = fallback;
  if (value.size > 0 && !rw_text_to_integer(value.text, min, max, &number)) {
    rw_cli_usage("run", "%s takes a number from %ld to %ld, not \"%s\"", value.source, min, max,
                 value.text);
  }
  return (int32_t)number;
}

double rw_run_seconds(rw_value value, bool may_be_zero, double fallback) {
  if (value.size == 0) {
    return fallback;
  }
  char *end = NULL;
  double seconds = strtod(value.text, &end);
  if (end != value.text + value.size || !isfinite(seconds) || seconds < 0 ||
      (seconds == 0 && !may_be_zero)) {
    rw_cli_usage("run", "%s takes a %snumber of seconds, not \"%s\"", value.source,
                 may_be_zero ? "" : "positive ", value.text);
  }
  return seconds;
}

static void add_group(rw_run_options *options) {
  const char *equals = strchr(optarg, '=');
  long count = 0;
  rw_error error;
  if (equals == NULL || !rw_text_to_integer(equals + 1, 1, RW_MAX_WORLD, &count)) {
    rw_cli_usage("run", "--group takes a name and a number of workers, as in trainer=2, not \"%s\"",
                 optarg);
  }
  if (rw_group_name_check(optarg, (size_t)(equals - optarg), &error) != RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
  if (options->group_count == RW_MAX_LOCAL_GROUPS) {
    rw_cli_usage("run", "a node has %d groups at most", RW_MAX_LOCAL_GROUPS);
  }
  rw_local_group *added = &options->groups[options->group_count++];
  memcpy(added->name, optarg, (size_t)(equals - optarg));
  added->count = (int32_t)count;
  for (const rw_local_group *other = options->groups; other < added; other++) {
    if (strcmp(other->name, added->name) == 0) {
      rw_cli_usage("run", "--group %s is given twice: give each group once", added->name);
    }
  }
}

static void fill_table(flag_table *table) {
  struct option *next = table->options;
  for (int id = 0; id < RW_RUN_FLAG_COUNT; id++) {
    const char *name = rows[id].flag + 2;
    char *underscored = table->underscored[id];
    rw_text_copy(underscored, sizeof table->underscored[id], name);
    for (char *dash = underscored; (dash = strchr(dash, '-')) != NULL;) {
      *dash = '_';
    }
    int argument = rows[id].takes_value ? required_argument : no_argument;
    *next++ = (struct option){name, argument, NULL, RW_FLAG_OWN + id};
    *next++ = (struct option){underscored, argument, NULL, RW_FLAG_OWN + id};
  }
  memcpy(next, shared, sizeof shared);
}

static int id_of(int flag) {
  switch (flag) {
    case 'm':
      return RW_RUN_MODULE;
    case 'r':
      return RW_RUN_REDIRECTS;
    case 't':
      return RW_RUN_TEE;
    default:
      return flag - RW_FLAG_OWN;
  }
}

static void read_variables(rw_run_flags *flags) {
  for (int id = 0; id < RW_RUN_FLAG_COUNT; id++) {
    char *text = rows[id].variable == NULL ? NULL : getenv(rows[id].variable);
    if (text != NULL && flags->given[id].size == 0) {
      rw_value value = rw_value_of(rows[id].variable, rw_flags_trim(text));
      if (rows[id].takes_value || rw_run_number(value, 0, 1, 0) == 1) {
        flags->given[id] = value;
      }
    }
  }
}

rw_run_flags rw_run_flags_read(int argc, char **argv, const char *help, rw_run_options *options) {
  flag_table table;
  fill_table(&table);
  rw_flags parser = {
      "run", help, table.options, "+:hn:mr:t:", .options = &options->job, .takes_arguments = true};
  rw_run_flags flags = {0};
  while (rw_flags_next(&parser, argc, argv)) {
    int id = id_of(parser.flag);
    if (parser.flag == 'n') {
      options->plan.workers = rw_run_number((rw_value){"-n", optarg, 1}, 1, RW_MAX_WORLD, 0);
    } else if (id == RW_RUN_GROUP) {
      add_group(options);
    } else {
      flags.given[id] =
          rw_value_of(rows[id].flag, rows[id].takes_value ? rw_flags_trim(optarg) : "1");
    }
  }
  flags.as_torchrun = options->plan.workers == 0 && options->group_count == 0;
  if (flags.as_torchrun) {
    read_variables(&flags);
  }
  return flags;
}
