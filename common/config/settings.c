/* Resolves the settings that an agent, a server and a client have in common. */
#include "common/config/settings.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/config/job_and_tenant_names.h"
#include "common/config/unknown_variables.h"

/* Plain TCP carries a job through an outage of this length. */
static const rw_time default_outage_timeout = 30 * RW_SECOND;

#define VARIABLE_OF(field, variable, ...) variable,
const struct rw_variables rw_variables = {RW_OPTIONS(VARIABLE_OF)};

rw_status rw_options_complete(const rw_options *options, rw_options *complete, rw_error *error) {
  *complete = (rw_options)RW_OPTIONS_INIT;
  if (options != NULL) {
    if (options->size < sizeof options->size || options->size > sizeof *complete) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "rw_options.size is %zu, and this library expects %zu: start from "
                     "RW_OPTIONS_INIT, with headers no newer than the library",
                     options->size, sizeof *complete);
    }
    memcpy(complete, options, options->size);
    complete->size = sizeof *complete;
  }
  return RW_OK;
}

static rw_status resolve_log(rw_error *error) {
  char level[32] = "";
  RW_TRY(rw_value_copy(rw_value_from_variable("RANKWIRE_LOG"), level, sizeof level, error));
  return level[0] == '\0' ? RW_OK : rw_log_set_level(level, error);
}

static rw_status resolve_job(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_value job = RW_FROM_EITHER(options, job);
  RW_TRY(rw_value_copy(job, settings->job, sizeof settings->job, error));
  rw_error cause;
  if (job.size > 0 && rw_scope_check("job", settings->job, &cause) != RW_OK) {
    return rw_fail(error, cause.code, "%s: %s", job.source, cause.message);
  }
  rw_launcher_find_job(settings->launcher_job);
  return RW_OK;
}

static rw_status resolve_network(const rw_options *options, rw_settings *settings,
                                 rw_error *error) {
  rw_value ifname = RW_FROM_EITHER(options, ifname);
  rw_value listen = RW_FROM_EITHER(options, listen);
  if (ifname.size == 0) {
    listen = rw_value_or(listen, rw_value_from_variable("PADDLE_WORKER_ENDPOINT"));
  }
  RW_TRY(rw_value_copy(ifname, settings->ifname, sizeof settings->ifname, error));
  RW_TRY(rw_value_endpoint(listen, RW_PORT_OPTIONAL, &settings->listen, error));
  RW_TRY(rw_value_endpoint(RW_FROM_EITHER(options, advertise), RW_PORT_OPTIONAL,
                           &settings->advertise, error));
  rw_value transport = RW_FROM_EITHER(options, transport);
  settings->grpc_only = rw_value_is(transport, "grpc");
  if (transport.size > 0 && !settings->grpc_only && !rw_value_is(transport, "auto")) {
    return rw_value_refuse(transport, "use auto or grpc", error);
  }
  return RW_OK;
}

rw_status rw_secret_accept(const char *source, const char *text, char secret[RW_MAX_SECRET + 1],
                           rw_error *error) {
  rw_value value = rw_value_of(source, text);
  /* `openssl rand -base64` makes several lines, and an editor may end them with CRLF. The limits
   * are on what is kept. */
  size_t kept = 0;
  for (size_t i = 0; i < value.size; i++) {
    secret[RW_MIN(kept, (size_t)RW_MAX_SECRET)] = value.text[i];
    kept += value.text[i] != '\r';
  }
  if (kept > 0 && (kept < RW_MIN_SECRET || kept > RW_MAX_SECRET)) {
    explicit_bzero(secret, RW_MAX_SECRET + 1);
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "%s has %zu characters, and a secret takes %d to %d: make one with `openssl rand "
        "-hex 32`",
        source, kept, RW_MIN_SECRET, RW_MAX_SECRET);
  }
  secret[kept] = '\0';
  return RW_OK;
}

static rw_status insecure_from_variable(bool *insecure, rw_error *error) {
  rw_value value = RW_FROM_VARIABLE(insecure);
  *insecure = rw_value_is(value, "1");
  if (value.size > 0 && !*insecure && !rw_value_is(value, "0")) {
    return rw_value_refuse(value, "use 1 to turn TLS off, or 0", error);
  }
  return RW_OK;
}

/* Sets at most one of `secret`, `certs` and `insecure`. */
static rw_status resolve_trust(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_value secret = RW_FROM_OPTION(options, secret);
  rw_value certs = RW_FROM_OPTION(options, certs);
  settings->insecure = options->insecure;
  if (secret.size > 0 || certs.size > 0) {
    if (options->insecure) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the option insecure turns TLS off, and %s asks for it: give only one",
                     rw_value_or(certs, secret).source);
    }
  } else if (!options->insecure) {
    secret = RW_FROM_VARIABLE(secret);
    certs = RW_FROM_VARIABLE(certs);
    RW_TRY(insecure_from_variable(&settings->insecure, error));
  }
  if (settings->insecure) {
    return RW_OK;
  }
  return certs.size > 0 ? rw_value_copy(certs, settings->certs, sizeof settings->certs, error)
                        : rw_secret_accept(secret.source, secret.text, settings->secret, error);
}

/* A row of RW_NUMERIC_OPTIONS. */
typedef struct number_rule {
  const char *name, *variable;
  double fallback, low, high;
} number_rule;

static rw_status resolve_integer(const number_rule *rule, int64_t option, int64_t *number,
                                 rw_error *error) {
  int64_t low = (int64_t)rule->low;
  int64_t high = (int64_t)rule->high;
  if (option < low - 1 || option > high) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the option %s is %" PRId64 ": use %" PRId64 " to %" PRId64, rule->name, option,
                   low, high);
  }
  bool given = option >= low;
  *number = given ? option : (int64_t)rule->fallback;
  return given ? RW_OK
               : rw_value_integer(rw_value_from_variable(rule->variable), low, high, number, error);
}

/* NaN if it is not a number. It ignores the program's locale, which may have a decimal comma. */
static double parse_seconds(rw_value value) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  char *end = NULL;
  double seconds = strtod_l(value.text, &end, plain);
  freelocale(plain);
  return end == value.text + value.size ? seconds : (double)NAN;
}

static rw_status resolve_seconds(const number_rule *rule, double option, rw_time *span,
                                 rw_error *error) {
  rw_value variable = rw_value_from_variable(rule->variable);
  bool given = option != RW_DEFAULT_TIMEOUT;
  double seconds = option;
  if (!given) {
    seconds = variable.size > 0 ? parse_seconds(variable) : rule->fallback;
  }
  if (seconds >= rule->low && seconds <= rule->high) {
    *span = rw_span(seconds);
    return RW_OK;
  }
  char advice[64] = "use a positive number of seconds, or infinity for no limit";
  if (isfinite(rule->high)) {
    (void)snprintf(advice, sizeof advice, "use a number of seconds from %g to %g", rule->low,
                   rule->high);
  }
  return given ? rw_fail(error, RW_INVALID_ARGUMENT, "the option %s is %g: %s", rule->name, option,
                         advice)
               : rw_value_refuse(variable, advice, error);
}

static rw_status resolve_eviction(const rw_options *options, bool *evict, rw_error *error) {
  int64_t from_variable = 0;
  if (!options->evict_stalled) {
    RW_TRY(rw_value_integer(RW_FROM_VARIABLE(evict_stalled), 0, 1, &from_variable, error));
  }
  *evict = options->evict_stalled || from_variable;
  return RW_OK;
}

rw_status rw_options_check_eviction(const rw_options *options, rw_error *error) {
  bool evict = false;
  RW_TRY(resolve_eviction(options, &evict, error));
  rw_time timeout = 0;
  if (evict) {
    number_rule rule = {"stall_timeout", rw_variables.stall_timeout, .high = INFINITY};
    RW_TRY(resolve_seconds(&rule, options->stall_timeout, &timeout, error));
  }
  if (evict && (timeout == 0 || timeout == RW_NEVER)) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "%s is set, and there is no stall timeout: give the seconds in the option "
        "stall_timeout, in RANKWIRE_STALL_TIMEOUT, or to `rankwire run --stall-timeout`",
        options->evict_stalled ? "the option evict_stalled" : rw_variables.evict_stalled);
  }
  return RW_OK;
}

static rw_status resolve_monitoring(const rw_options *options, rw_settings *settings,
                                    rw_error *error) {
  if (options->progress_name != NULL) {
    RW_TRY(rw_name_check_string("counter", options->progress_name, error));
    rw_text_copy(settings->progress_name, sizeof settings->progress_name, options->progress_name);
  }
  RW_TRY(resolve_eviction(options, &settings->evict_stalled, error));
  RW_TRY(rw_value_endpoint(RW_FROM_EITHER(options, metrics), RW_PORT_REQUIRED, &settings->metrics,
                           error));
  return rw_value_copy(RW_FROM_EITHER(options, audit_log), settings->audit_log,
                       sizeof settings->audit_log, error);
}

#define RESOLVE_NUMBER(field, variable, type, ...)                                  \
  RW_TRY(_Generic(given.field, double: resolve_seconds, default: resolve_integer)(  \
      &(number_rule){#field, variable, __VA_ARGS__}, given.field, &number, error)); \
  settings->field = (type)number;

rw_status rw_settings_resolve(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_options given = RW_OPTIONS_INIT;
  RW_TRY(rw_options_complete(options, &given, error));
  *settings = (rw_settings){0};
  rw_unknown_variables_warn();
  RW_TRY(resolve_log(error));
  RW_TRY(resolve_job(&given, settings, error));
  RW_TRY(resolve_network(&given, settings, error));
  int64_t number = 0;
  RW_NUMERIC_OPTIONS(RESOLVE_NUMBER)
  settings->connect_timeout_given = given.connect_timeout != RW_DEFAULT_TIMEOUT;
  bool heartbeat_timeout_given =
      given.heartbeat_timeout != RW_DEFAULT_TIMEOUT || RW_FROM_VARIABLE(heartbeat_timeout).size > 0;
  settings->outage_timeout =
      heartbeat_timeout_given ? settings->heartbeat_timeout : default_outage_timeout;
  RW_TRY(resolve_monitoring(&given, settings, error));
  RW_TRY(rw_trust_domains_parse(RW_FROM_EITHER(&given, trust_domains), &settings->trust_domains,
                                error));
  /* Last, so that a failure leaves no secret behind. */
  return resolve_trust(&given, settings, error);
}

void rw_settings_cleanse(rw_settings *settings) {
  explicit_bzero(settings->secret, sizeof settings->secret);
}
