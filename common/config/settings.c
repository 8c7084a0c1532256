#include "common/config/settings.h"

#include <inttypes.h>
#include <locale.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/config/launcher_variables.h"
#include "common/config/scope_names.h"

/* The option `field` if it is set, else the variable. */
#define SETTING(options, field, variable) \
  rw_value_or(rw_value_of("the option " #field, (options)->field), rw_value_from_variable(variable))

rw_status rw_options_complete(const rw_options *options, rw_options *complete, rw_error *error) {
  rw_options whole = RW_OPTIONS_INIT;
  if (options != NULL) {
    if (options->size < sizeof options->size || options->size > sizeof whole) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "rw_options.size is %zu, and this library expects %zu: start from "
                     "RW_OPTIONS_INIT, with headers no newer than the library",
                     options->size, sizeof whole);
    }
    memcpy(&whole, options, options->size);
    whole.size = sizeof whole;
  }
  *complete = whole;
  return RW_OK;
}

static rw_status resolve_log(rw_error *error) {
  char level[32] = "";
  RW_TRY(rw_value_copy(rw_value_from_variable("RANKWIRE_LOG"), level, sizeof level, error));
  return level[0] == '\0' ? RW_OK : rw_log_set_level(level, error);
}

static rw_status resolve_job(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_value job = SETTING(options, job, "RANKWIRE_JOB");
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
  rw_value ifname = SETTING(options, ifname, "RANKWIRE_IFNAME");
  rw_value listen = SETTING(options, listen, "RANKWIRE_LISTEN");
  if (ifname.size == 0) {
    listen = rw_value_or(listen, rw_value_from_variable("PADDLE_WORKER_ENDPOINT"));
  }
  RW_TRY(rw_value_copy(ifname, settings->ifname, sizeof settings->ifname, error));
  RW_TRY(rw_value_endpoint(listen, RW_PORT_OPTIONAL, &settings->listen, error));
  RW_TRY(rw_value_endpoint(SETTING(options, advertise, "RANKWIRE_ADVERTISE"), RW_PORT_OPTIONAL,
                           &settings->advertise, error));
  rw_value transport = SETTING(options, transport, "RANKWIRE_TRANSPORT");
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
    kept += value.text[i] != '\r';
  }
  if (kept > 0 && (kept < RW_MIN_SECRET || kept > RW_MAX_SECRET)) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "%s has %zu characters, and a secret takes %d to %d: make one with `openssl rand "
        "-hex 32`",
        source, kept, RW_MIN_SECRET, RW_MAX_SECRET);
  }
  size_t size = 0;
  for (size_t i = 0; i < value.size; i++) {
    if (value.text[i] != '\r') {
      secret[size++] = value.text[i];
    }
  }
  secret[size] = '\0';
  return RW_OK;
}

static rw_status insecure_from_variable(bool *insecure, rw_error *error) {
  rw_value value = rw_value_from_variable("RANKWIRE_INSECURE");
  *insecure = rw_value_is(value, "1");
  if (value.size > 0 && !*insecure && !rw_value_is(value, "0")) {
    return rw_value_refuse(value, "use 1 to turn TLS off, or 0", error);
  }
  return RW_OK;
}

/* Leaves at most one of the three set. */
static rw_status resolve_trust(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_value secret = rw_value_of("the option secret", options->secret);
  rw_value certs = rw_value_of("the option certs", options->certs);
  settings->insecure = options->insecure;
  if (secret.size > 0 || certs.size > 0) {
    if (options->insecure) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the option insecure turns TLS off, and %s asks for it: give only one",
                     rw_value_or(certs, secret).source);
    }
  } else if (!options->insecure) {
    secret = rw_value_from_variable("RANKWIRE_SECRET");
    certs = rw_value_from_variable("RANKWIRE_CERTS");
    RW_TRY(insecure_from_variable(&settings->insecure, error));
  }
  if (settings->insecure) {
    return RW_OK;
  }
  return certs.size > 0 ? rw_value_copy(certs, settings->certs, sizeof settings->certs, error)
                        : rw_secret_accept(secret.source, secret.text, settings->secret, error);
}

/* An option just below `low` is not set. */
static rw_status resolve_count(const char *name, int32_t option, int low, int high, int fallback,
                               int *count, rw_error *error) {
  if (option < low - 1 || option > high) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the option %s is %d: use %d to %d", name, option,
                   low, high);
  }
  *count = option < low ? fallback : option;
  return RW_OK;
}

static rw_status resolve_bytes(const char *name, uint64_t option, uint64_t high, uint64_t fallback,
                               uint64_t *bytes, rw_error *error) {
  if (option > high) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the option %s is %" PRIu64 ": use at most %" PRIu64 " bytes", name, option,
                   high);
  }
  *bytes = option == 0 ? fallback : option;
  return RW_OK;
}

static rw_status resolve_sizes(const rw_options *options, rw_settings *settings, rw_error *error) {
  const uint64_t tebibyte = 1024 * RW_GIB;
  RW_TRY(resolve_count("threads", options->threads, 1, 4096, 16, &settings->threads, error));
  RW_TRY(
      resolve_count("connections", options->connections, 1, 64, 1, &settings->connections, error));
  RW_TRY(resolve_count("connect_retries", options->connect_retries, 0, 1000000, 5,
                       &settings->connect_retries, error));
  RW_TRY(resolve_bytes("max_payload", options->max_payload, tebibyte, 16 * RW_GIB,
                       &settings->max_payload, error));
  RW_TRY(resolve_bytes("max_client_payload", options->max_client_payload, RW_GIB, 64 * RW_MIB,
                       &settings->max_client_payload, error));
  return resolve_bytes("queue_bytes", options->queue_bytes, tebibyte, 32 * RW_MIB,
                       &settings->queue_bytes, error);
}

static rw_status resolve_span(const char *name, double option, double fallback, rw_time *span,
                              rw_error *error) {
  if (!(option >= 0)) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "the option %s is %g: use a positive number of seconds, or infinity for no limit", name,
        option);
  }
  *span = rw_span(option > 0 ? option : fallback);
  return RW_OK;
}

/* NaN if it is no number. The host program's locale may write 0.5 otherwise; the variable never. */
static double parse_seconds(rw_value value) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  char *end = NULL;
  double seconds = strtod_l(value.text, &end, plain);
  freelocale(plain);
  return end == value.text + value.size ? seconds : (double)NAN;
}

static rw_status resolve_heartbeat(double option, rw_time *timeout, rw_error *error) {
  static const char advice[] = "use a number of seconds from 0.1 to 86400";
  rw_value variable = rw_value_from_variable("RANKWIRE_HEARTBEAT_TIMEOUT");
  bool given = option != RW_DEFAULT_TIMEOUT;
  double seconds = option;
  if (!given) {
    seconds = variable.size > 0 ? parse_seconds(variable) : 5;
  }
  if (!(seconds >= 0.1 && seconds <= 86400)) {
    return given ? rw_fail(error, RW_INVALID_ARGUMENT, "the option heartbeat_timeout is %g: %s",
                           option, advice)
                 : rw_value_refuse(variable, advice, error);
  }
  *timeout = rw_span(seconds);
  return RW_OK;
}

static rw_status resolve_coordination(const rw_options *options, rw_settings *settings,
                                      rw_error *error) {
  const uint64_t most = 512 * RW_MIB;
  rw_value variable = rw_value_from_variable("RANKWIRE_MAX_VALUE");
  int64_t fallback = 64 * RW_MIB;
  if (options->max_value == 0 && variable.size > 0) {
    RW_TRY(rw_value_integer(variable, 1, (int64_t)most, &fallback, error));
  }
  RW_TRY(resolve_bytes("max_value", options->max_value, most, (uint64_t)fallback,
                       &settings->max_value, error));
  if (options->progress_name != NULL) {
    RW_TRY(rw_name_check_string("counter", options->progress_name, error));
    rw_text_copy(settings->progress_name, sizeof settings->progress_name, options->progress_name);
  }
  return resolve_span("stall_timeout", options->stall_timeout, 0, &settings->stall_timeout, error);
}

static rw_status resolve_times(const rw_options *options, rw_settings *settings, rw_error *error) {
  RW_TRY(resolve_span("join_timeout", options->join_timeout, 900, &settings->join_timeout, error));
  RW_TRY(resolve_span("connect_timeout", options->connect_timeout, 10, &settings->connect_timeout,
                      error));
  RW_TRY(resolve_span("call_timeout", options->call_timeout, 500, &settings->call_timeout, error));
  RW_TRY(resolve_span("close_wait", options->close_wait, 1, &settings->close_wait, error));
  return resolve_heartbeat(options->heartbeat_timeout, &settings->heartbeat_timeout, error);
}

static rw_status resolve_telemetry(const rw_options *options, rw_settings *settings,
                                   rw_error *error) {
  RW_TRY(rw_value_endpoint(SETTING(options, metrics, "RANKWIRE_METRICS"), RW_PORT_REQUIRED,
                           &settings->metrics, error));
  return rw_value_copy(SETTING(options, audit_log, "RANKWIRE_AUDIT_LOG"), settings->audit_log,
                       sizeof settings->audit_log, error);
}

rw_status rw_settings_resolve(const rw_options *options, rw_settings *settings, rw_error *error) {
  rw_options given = RW_OPTIONS_INIT;
  RW_TRY(rw_options_complete(options, &given, error));
  *settings = (rw_settings){0};
  RW_TRY(resolve_log(error));
  RW_TRY(resolve_job(&given, settings, error));
  RW_TRY(resolve_network(&given, settings, error));
  RW_TRY(resolve_sizes(&given, settings, error));
  RW_TRY(resolve_times(&given, settings, error));
  RW_TRY(resolve_coordination(&given, settings, error));
  RW_TRY(resolve_telemetry(&given, settings, error));
  RW_TRY(rw_trust_domains_parse(SETTING(&given, trust_domains, "RANKWIRE_TRUST_DOMAINS"),
                                &settings->trust_domains, error));
  /* Last, so that a failure leaves no secret behind. */
  return resolve_trust(&given, settings, error);
}

void rw_settings_cleanse(rw_settings *settings) {
  explicit_bzero(settings->secret, sizeof settings->secret);
}
