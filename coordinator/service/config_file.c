/* Parses the configuration file of `rankwire coordinator`. */
#include "coordinator/service/config_file.h"

#include <limits.h>
#include <string.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

enum { MAX_TENANTS = 10000, KEEP_ENDED_SECONDS = 60 };

static const char spaces[] = " \t";
static const char digits[] = "0123456789";

/* No value may be zero, so until the end a zero stands for one that is not set. */
typedef struct parser {
  rw_config *config;
  rw_quotas *section; /* NULL before the first */
  bool seen_defaults;
} parser;

static char *trim(char *text) {
  text += strspn(text, spaces);
  size_t size = strlen(text);
  while (size > 0 && strchr(spaces, text[size - 1]) != NULL) {
    text[--size] = '\0';
  }
  return text;
}

static rw_status refuse(const char *key, const char *value, const char *remedy, rw_error *error) {
  return rw_fail(error, RW_INVALID_ARGUMENT, "%s is \"%.60s\": %s", key, value, remedy);
}

static rw_status check_unset(const char *key, bool set, rw_error *error) {
  return set ? rw_fail(error, RW_INVALID_ARGUMENT, "%s is set twice: remove one of the lines", key)
             : RW_OK;
}

/* 0 if it is no unit. */
static uint64_t scale_of(const char *unit) {
  static const char *const units[] = {"", "KiB", "MiB", "GiB"};
  for (size_t i = 0; i < RW_COUNT(units); i++) {
    if (strcasecmp(unit, units[i]) == 0) {
      return (uint64_t)1 << (10 * i);
    }
  }
  return 0;
}

static rw_status read_amount(const char *key, const char *value, bool is_size, uint64_t most,
                             uint64_t *amount, rw_error *error) {
  size_t length = strspn(value, digits);
  const char *unit = value + length + strspn(value + length, spaces);
  uint64_t scale = scale_of(unit);
  if (length == 0 || scale == 0 || (scale > 1 && !is_size)) {
    return refuse(key, value,
                  is_size ? "use a whole number of bytes, or of KiB, MiB or GiB, as in 256 MiB"
                          : "use a whole number, in digits alone",
                  error);
  }
  /* On overflow this gives the largest of its type, which is above `most`. */
  uint64_t number = strtoull(value, NULL, 10);
  if (number == 0) {
    return refuse(key, value, "use at least 1, or remove the line to get the default", error);
  }
  if (number > most / scale) {
    return refuse(key, value, "that is too large; use a smaller number", error);
  }
  *amount = number * scale;
  return RW_OK;
}

static rw_status set_connections(rw_config *config, const char *key, const char *value,
                                 rw_error *error) {
  uint64_t connections = 0;
  RW_TRY(check_unset(key, config->tenancy.connections != 0, error));
  RW_TRY(read_amount(key, value, false, INT_MAX, &connections, error));
  config->tenancy.connections = (int)connections;
  return RW_OK;
}

static rw_status set_keep_ended(rw_config *config, const char *key, const char *value,
                                rw_error *error) {
  RW_TRY(check_unset(key, config->tenancy.keep_ended != 0, error));
  char *end = NULL;
  config->tenancy.keep_ended = rw_span(strtod(value, &end));
  if (*end != '\0' || value[strspn(value, ".0123456789")] != '\0' ||
      config->tenancy.keep_ended == 0) {
    return refuse(key, value, "use a number of seconds above 0, without a unit", error);
  }
  return RW_OK;
}

static rw_status set_etcd_quota(rw_config *config, const char *key, const char *value,
                                rw_error *error) {
  RW_TRY(check_unset(key, config->tenancy.etcd_quota != 0, error));
  RW_TRY(read_amount(key, value, true, INT64_MAX, &config->tenancy.etcd_quota, error));
  if (config->tenancy.etcd_quota < 16 * RW_MIB) {
    return refuse(key, value, "use at least 16 MiB; a number without a unit is bytes", error);
  }
  return RW_OK;
}

static rw_status set_trust_domains(rw_config *config, const char *key, const char *value,
                                   rw_error *error) {
  rw_trust_domains domains;
  RW_TRY(check_unset(key, config->trust_domains[0] != '\0', error));
  RW_TRY(rw_trust_domains_parse(rw_value_of(key, value), &domains, error));
  if (domains.count == 0) {
    return refuse(key, value, "list at least one, or remove the line", error);
  }
  rw_text_copy(config->trust_domains, sizeof config->trust_domains, value);
  return RW_OK;
}

static rw_status set_quota(rw_quotas *section, rw_quota quota, const char *value, rw_error *error) {
  const char *key = rw_quota_name(quota);
  if (section == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is a quota: move it under [defaults] or [tenant NAME]", key);
  }
  RW_TRY(check_unset(key, section->limits[quota] != 0, error));
  bool is_size = quota == RW_QUOTA_STORE_BYTES || quota == RW_QUOTA_BYTES_IN_FLIGHT;
  RW_TRY(read_amount(key, value, is_size, INT64_MAX, &section->limits[quota], error));
  if (quota == RW_QUOTA_STORE_BYTES && section->limits[quota] < 4 * RW_KIB) {
    return refuse(key, value, "use at least 4 KiB; a number without a unit is bytes", error);
  }
  if (quota == RW_QUOTA_BYTES_IN_FLIGHT && section->limits[quota] < 32 * RW_KIB) {
    return refuse(key, value, "use at least 32 KiB; a number without a unit is bytes", error);
  }
  return RW_OK;
}

static rw_status refuse_key(const parser *state, const char *key, rw_error *error) {
  rw_fail(error, RW_INVALID_ARGUMENT, "there is no %s \"%.60s\": use %s",
          state->section == NULL ? "setting" : "quota", key,
          state->section == NULL ? "connections, keep_ended, etcd_quota or trust_domains"
                                 : rw_quota_name(RW_QUOTA_JOBS));
  for (rw_quota quota = RW_QUOTA_JOBS + 1; state->section != NULL && quota < RW_QUOTAS; quota++) {
    rw_error_append(error, quota + 1 == RW_QUOTAS ? " or " : ", ");
    rw_error_append(error, rw_quota_name(quota));
  }
  return RW_INVALID_ARGUMENT;
}

static rw_status assign(parser *state, const char *key, const char *value, rw_error *error) {
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    bool is_setting = state->section == NULL && quota == RW_QUOTA_CONNECTIONS;
    if (strcmp(key, rw_quota_name(quota)) == 0 && !is_setting) {
      return set_quota(state->section, quota, value, error);
    }
  }
  static const struct {
    const char *key;
    rw_status (*set)(rw_config *, const char *, const char *, rw_error *);
  } settings[] = {{"connections", set_connections},
                  {"keep_ended", set_keep_ended},
                  {"etcd_quota", set_etcd_quota},
                  {"trust_domains", set_trust_domains}};
  for (size_t i = 0; i < RW_COUNT(settings); i++) {
    if (strcmp(key, settings[i].key) == 0) {
      return state->section == NULL
                 ? settings[i].set(state->config, key, value, error)
                 : rw_fail(error, RW_INVALID_ARGUMENT,
                           "%s is for the whole coordinator: move it above the first section", key);
    }
  }
  return refuse_key(state, key, error);
}

static rw_status refuse_repeat(const char *heading, rw_error *error) {
  return rw_fail(error, RW_INVALID_ARGUMENT, "[%s] appears twice: merge the two sections", heading);
}

static rw_status open_tenant(parser *state, const char *heading, const char *name,
                             rw_error *error) {
  rw_tenancy *tenancy = &state->config->tenancy;
  RW_TRY(rw_scope_check("tenant", name, error));
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    if (strcmp(tenancy->tenants[i].name, name) == 0) {
      return refuse_repeat(heading, error);
    }
  }
  if (tenancy->tenant_count == MAX_TENANTS) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "there are over %d tenants: list only those that differ from [defaults]",
                   MAX_TENANTS);
  }
  rw_tenant_quotas *tenant = &tenancy->tenants[tenancy->tenant_count++];
  rw_text_copy(tenant->name, sizeof tenant->name, name);
  state->section = &tenant->quotas;
  return RW_OK;
}

static rw_status open_section(parser *state, char *line, rw_error *error) {
  char *last = line + strlen(line) - 1;
  if (*last != ']') {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "\"%.60s\" does not end with ]: write [defaults] or [tenant NAME]", line);
  }
  *last = '\0';
  const char *heading = trim(line + 1);
  size_t word = strcspn(heading, spaces);
  if (word == strlen("tenant") && strncmp(heading, "tenant", word) == 0 && heading[word] != '\0') {
    return open_tenant(state, heading, heading + word + strspn(heading + word, spaces), error);
  }
  if (strcmp(heading, "defaults") != 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "there is no section [%.60s]: write [defaults] or [tenant NAME]", heading);
  }
  if (state->seen_defaults) {
    return refuse_repeat(heading, error);
  }
  state->seen_defaults = true;
  state->section = &state->config->tenancy.defaults;
  return RW_OK;
}

static rw_status read_line(parser *state, const char *text, size_t size, rw_error *error) {
  static const char mark[] = "\xef\xbb\xbf";
  if (memchr(text, '\0', size) != NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "it has a zero byte, as UTF-16 does: save the file as UTF-8 text");
  }
  char copy[RW_MAX_CONFIG_LINE + 1] = "";
  memcpy(copy, text, RW_MIN(size, (size_t)RW_MAX_CONFIG_LINE));
  size_t before_comment = strcspn(copy, "#;");
  if (before_comment == RW_MAX_CONFIG_LINE && size > RW_MAX_CONFIG_LINE) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "it is over %d bytes long: put each setting on a line of its own",
                   RW_MAX_CONFIG_LINE);
  }
  copy[before_comment] = '\0';
  /* Text that was copied from a web page has no-break spaces. */
  for (char *at = copy; (at = strstr(at, "\xc2\xa0")) != NULL;) {
    at[0] = at[1] = ' ';
  }
  /* Files that were joined have a byte order mark in the middle. */
  char *line = trim(copy + (strncmp(copy, mark, strlen(mark)) == 0 ? strlen(mark) : 0));
  if (line[0] == '\0') {
    return RW_OK;
  }
  if (line[0] == '[') {
    return open_section(state, line, error);
  }
  char *equals = strchr(line, '=');
  if (equals == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "\"%.60s\" has no =: write NAME = VALUE, or start a comment with #", line);
  }
  *equals = '\0';
  return assign(state, trim(line), trim(equals + 1), error);
}

/* A line ends with LF, CRLF or CR. */
static rw_status read_lines(parser *state, const char *file, const char *text, size_t size,
                            rw_error *error) {
  for (size_t start = 0, number = 1; start < size; number++) {
    size_t end = start;
    while (end < size && text[end] != '\n' && text[end] != '\r') {
      end++;
    }
    if (read_line(state, text + start, end - start, error) != RW_OK) {
      rw_error_prefix(error, "%s, line %zu", file, number);
      return RW_INVALID_ARGUMENT;
    }
    start = end + (end + 1 < size && text[end] == '\r' && text[end + 1] == '\n' ? 2 : 1);
  }
  return RW_OK;
}

static void inherit(rw_quotas *quotas, const rw_quotas *from) {
  for (size_t quota = 0; quota < RW_QUOTAS; quota++) {
    if (quotas->limits[quota] == 0) {
      quotas->limits[quota] = from->limits[quota];
    }
  }
}

static void fill_in(rw_tenancy *tenancy) {
  rw_quotas built_in = rw_quotas_default();
  inherit(&tenancy->defaults, &built_in);
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    inherit(&tenancy->tenants[i].quotas, &tenancy->defaults);
  }
  if (tenancy->etcd_quota == 0) {
    tenancy->etcd_quota = 2 * RW_GIB; /* etcd's own default */
  }
  if (tenancy->keep_ended == 0) {
    tenancy->keep_ended = KEEP_ENDED_SECONDS * RW_SECOND;
  }
}

rw_status rw_config_parse(const char *file, const char *text, size_t size, rw_config *config,
                          rw_error *error) {
  if (size > RW_MAX_CONFIG_SIZE) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is over 1 MiB: check that it is the configuration file", file);
  }
  size_t room = RW_MIN((size / strlen("[tenant x]")) + 1, (size_t)MAX_TENANTS);
  rw_config parsed = {.tenancy.tenants = calloc(room, sizeof(rw_tenant_quotas))};
  if (parsed.tenancy.tenants == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory to read %s", file);
  }
  rw_status status = read_lines(&(parser){.config = &parsed}, file, text, size, error);
  if (status != RW_OK) {
    free(parsed.tenancy.tenants);
    return status;
  }
  fill_in(&parsed.tenancy);
  *config = parsed;
  return RW_OK;
}
