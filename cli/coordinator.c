/* `rankwire coordinator`: a service for the jobs of many tenants. */
#include <errno.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "common/config/setting_text.h"
#include "common/net/descriptor_limit.h"
#include "coordinator/failover/election.h"
#include "coordinator/service/config_file.h"

static const char help[] =
    "Usage: rankwire coordinator --listen ADDRESS [OPTION]...\n"
    "Coordinates any job of any tenant, until SIGTERM or Ctrl-C. Workers find it by\n"
    "RANKWIRE_COORDINATOR.\n"
    "\n"
    "  --listen ADDRESS       host:port to serve at; port 0 takes any\n"
    "  --config FILE          the quotas and limits; else the defaults\n"
    "  --etcd URLS            keep the jobs in this etcd, so that a standby can take over:\n"
    "                         https://HOST:PORT or http://HOST:PORT, with commas\n"
    "  --etcd-certs DIR       etcd's ca.crt, and our tls.crt and tls.key if it asks for them\n"
    "  --etcd-prefix KEY      where in etcd; else /rankwire\n"
    "  --metrics ADDRESS      host:port to serve Prometheus metrics at (RANKWIRE_METRICS)\n"
    "  --audit-log FILE       append joins, losses and refusals to it (RANKWIRE_AUDIT_LOG)\n"  //
    RW_TRUST_HELP;

typedef struct plan {
  rw_options options;
  rw_endpoint listen;
  rw_config config;
  rw_etcd_options etcd; /* without members unless it is durable */
  char prefix[RW_MAX_NAME + 1];
} plan;

static rw_status load_config(const char *path, rw_config *config, rw_error *error) {
  /* One byte more than the parser takes shows it a file that is too large. */
  static char text[RW_MAX_CONFIG_SIZE + 1];
  if (path == NULL) {
    return rw_config_parse("", "", 0, config, error);
  }
  FILE *file = fopen(path, "re");
  size_t size = file == NULL ? 0 : fread(text, 1, sizeof text, file);
  rw_status status = file == NULL || ferror(file)
                         ? rw_fail(error, RW_INVALID_ARGUMENT, "cannot read %s: %s; check --config",
                                   path, strerror(errno))
                         : rw_config_parse(path, text, size, config, error);
  if (file != NULL) {
    (void)fclose(file);
  }
  return status;
}

static rw_status make_room_for(int connections, rw_error *error) {
  rw_descriptors_raise();
  if (connections > rw_descriptors_for_connections()) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "connections is %d, but the hard limit on descriptors leaves room for %d: use "
                   "fewer, or raise `ulimit -Hn`",
                   connections, rw_descriptors_for_connections());
  }
  return RW_OK;
}

static void warn_of_few_calls(const char *name, const rw_quotas *quotas) {
  uint64_t workers = quotas->limits[RW_QUOTA_WORKERS];
  uint64_t calls = quotas->limits[RW_QUOTA_OPEN_CALLS];
  if (calls / 2 < workers) {
    rw_say("warning: [%s%s] has workers = %" PRIu64 " but open_calls = %" PRIu64
           ", and a worker may need two: raise open_calls",
           name == NULL ? "defaults" : "tenant ", name == NULL ? "" : name, workers, calls);
  }
}

/* A forgotten --certs, or a misspelt tenant, is no error, so these lines make it visible. */
static void describe(const rw_runtime *runtime, const rw_tenancy *tenancy) {
  const rw_settings *settings = &runtime->settings;
  if (settings->insecure) {
    rw_say("TLS is off: whoever reaches the port can join and read any job");
  } else if (settings->certs[0] != '\0') {
    rw_say("trusting the authority in %s", settings->certs);
  } else {
    rw_say("trusting the secret, whose holders are all one tenant: --certs keeps tenants apart");
  }
  for (size_t i = 0; i < settings->trust_domains.count; i++) {
    rw_say("accepting the trust domain %s as well as our own", settings->trust_domains.each[i]);
  }
  warn_of_few_calls(NULL, &tenancy->defaults);
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    rw_say("tenant \"%s\" has quotas of its own", tenancy->tenants[i].name);
    warn_of_few_calls(tenancy->tenants[i].name, &tenancy->tenants[i].quotas);
  }
}

static sigset_t awaited_signals(void) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGHUP);
  return signals;
}

static bool stops_within(rw_time span) {
  sigset_t signals = awaited_signals();
  int received =
      sigtimedwait(&signals, NULL, &(struct timespec){span / RW_SECOND, span % RW_SECOND});
  if (received == SIGHUP) {
    rw_say("ignoring SIGHUP: the configuration is read only at the start");
  }
  return received == SIGTERM || received == SIGINT;
}

/* The others show this as the leader's address, so a wildcard becomes the host's name. */
static rw_address_text name_of(const rw_address *address) {
  rw_endpoint host = {.port = address->port};
  return rw_address_is_wildcard(address) && gethostname(host.host, sizeof host.host - 1) == 0
             ? rw_endpoint_format(&host)
             : rw_address_format(address);
}

/* `etcd` may be NULL. */
static rw_status serve(const plan *given, rw_runtime *runtime, rw_etcd *etcd, rw_address address,
                       rw_error *error) {
  RW_TRY(rw_runtime_check_role(runtime, RW_ROLE_COORDINATOR, error));
  rw_coordinator *coordinator = etcd != NULL
                                    ? rw_coordinator_create_durable(runtime, &given->config.tenancy)
                                    : rw_coordinator_create_shared(runtime, &given->config.tenancy);
  rw_status status = rw_coordinator_listen(coordinator, &address, error);
  if (status == RW_OK) {
    describe(runtime, &given->config.tenancy);
    rw_say("coordinator at %s", rw_address_format(&address).text);
  }
  if (status == RW_OK && etcd != NULL) {
    rw_address_text name = name_of(&address);
    status = rw_election_run(&(rw_election){coordinator, etcd, given->prefix, name.text,
                                            given->config.tenancy.etcd_quota, stops_within},
                             error);
  }
  while (status == RW_OK && etcd == NULL && !stops_within(3600 * RW_SECOND)) {
  }
  rw_coordinator_destroy(coordinator);
  return status;
}

static rw_status run(const plan *given, rw_error *error) {
  rw_address address;
  RW_TRY(rw_endpoint_resolve(&given->listen, &address, error));
  RW_TRY(make_room_for(given->config.tenancy.connections, error));
  /* Before there are threads, which inherit the mask. */
  sigset_t signals = awaited_signals();
  pthread_sigmask(SIG_BLOCK, &signals, NULL);
  /* The jobs must outlive whoever reads our log. */
  (void)signal(SIGPIPE, SIG_IGN);
  rw_runtime *runtime = NULL;
  RW_TRY(rw_runtime_create(&given->options, RW_ROLE_COORDINATOR, &runtime, error));
  rw_etcd *etcd = NULL;
  rw_status status =
      given->etcd.members.count == 0 ? RW_OK : rw_etcd_create(&given->etcd, &etcd, error);
  if (status == RW_OK) {
    status = serve(given, runtime, etcd, address, error);
  }
  if (etcd != NULL) {
    rw_etcd_destroy(etcd);
  }
  rw_runtime_destroy(runtime);
  return status;
}

static rw_status plan_etcd(const char *urls, const char *prefix, plan *given, rw_error *error) {
  if (urls == NULL) {
    return given->etcd.certs == NULL && prefix == NULL
               ? RW_OK
               : rw_fail(error, RW_INVALID_ARGUMENT, "--etcd-certs and --etcd-prefix need --etcd");
  }
  RW_TRY(rw_etcd_parse("--etcd", urls, &given->etcd, error));
  if (given->etcd.certs != NULL && !given->etcd.tls) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--etcd-certs needs https:// in --etcd");
  }
  /* Coordinators that spell it differently would each lead. */
  rw_value key = rw_value_of("--etcd-prefix", prefix == NULL ? "/rankwire" : prefix);
  while (key.size > 0 && key.text[key.size - 1] == '/') {
    key.size--;
  }
  if (key.size == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--etcd-prefix needs a name, as in /rankwire");
  }
  return rw_value_copy(key, given->prefix, sizeof given->prefix, error);
}

int rw_cli_coordinator(int argc, char **argv) {
  /* With a malloc arena for each thread, what gRPC's threads free after a handshake is of no use to
   * the one that polls. */
  (void)mallopt(M_ARENA_MAX, 1);
  static const struct option table[] = {{"listen", required_argument, NULL, RW_FLAG_OWN},
                                        {"config", required_argument, NULL, RW_FLAG_OWN + 1},
                                        {"metrics", required_argument, NULL, RW_FLAG_OWN + 2},
                                        {"audit-log", required_argument, NULL, RW_FLAG_OWN + 3},
                                        {"etcd", required_argument, NULL, RW_FLAG_OWN + 4},
                                        {"etcd-certs", required_argument, NULL, RW_FLAG_OWN + 5},
                                        {"etcd-prefix", required_argument, NULL, RW_FLAG_OWN + 6},
                                        RW_TRUST_FLAGS};
  plan given = {.options = RW_OPTIONS_INIT};
  const char *listen = NULL;
  const char *config = NULL;
  const char *urls = NULL;
  const char *prefix = NULL;
  const char **values[] = {
      &listen,           &config, &given.options.metrics, &given.options.audit_log, &urls,
      &given.etcd.certs, &prefix};
  rw_flags flags = {"coordinator", help, table, .options = &given.options};
  while (rw_flags_next(&flags, argc, argv)) {
    *values[flags.flag - RW_FLAG_OWN] = optarg;
  }
  if (listen == NULL) {
    rw_cli_usage("coordinator", "--listen is required, as in --listen 0.0.0.0:%d", RW_DEFAULT_PORT);
  }
  rw_error error;
  rw_endpoint metrics;
  if (rw_endpoint_parse("--listen", listen, RW_PORT_OPTIONAL, &given.listen, &error) != RW_OK ||
      rw_value_endpoint(rw_value_of("--metrics", given.options.metrics), RW_PORT_REQUIRED, &metrics,
                        &error) != RW_OK ||
      plan_etcd(urls, prefix, &given, &error) != RW_OK) {
    rw_cli_usage("coordinator", "%s", error.message);
  }
  rw_status status = load_config(config, &given.config, &error);
  if (status == RW_OK) {
    given.options.trust_domains = given.config.trust_domains;
    status = run(&given, &error);
  }
  free(given.config.tenancy.tenants);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
