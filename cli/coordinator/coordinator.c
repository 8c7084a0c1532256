/* `rankwire coordinator`: a service for the jobs of many tenants. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/coordinator/config.h"
#include "cli/flags.h"
#include "common/rpc/descriptors.h"

static const char help[] =
    "Usage: rankwire coordinator --listen ADDRESS [OPTION]...\n"
    "Coordinates any job of any tenant, until SIGTERM or Ctrl-C. Workers find it by\n"
    "RANKWIRE_COORDINATOR.\n"
    "\n"
    "  --listen ADDRESS       host:port to serve at; port 0 takes any\n"
    "  --config FILE          the quotas and limits; else the defaults\n"
    "  --metrics ADDRESS      host:port to serve Prometheus metrics at (RANKWIRE_METRICS)\n"
    "  --audit-log FILE       append joins, losses and refusals to it (RANKWIRE_AUDIT_LOG)\n"  //
    RW_TRUST_HELP;

static rw_status load_config(const char *path, rw_tenancy *tenancy, rw_error *error) {
  /* One byte more than the parser takes shows it a file that is too large. */
  static char text[RW_MAX_CONFIG_SIZE + 1];
  if (path == NULL) {
    return rw_config_parse("", "", 0, tenancy, error);
  }
  FILE *file = fopen(path, "re");
  size_t size = file == NULL ? 0 : fread(text, 1, sizeof text, file);
  rw_status status = file == NULL || ferror(file)
                         ? rw_fail(error, RW_INVALID_ARGUMENT, "cannot read %s: %s; check --config",
                                   path, strerror(errno))
                         : rw_config_parse(path, text, size, tenancy, error);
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
    rw_cli_say("warning: [%s%s] has workers = %" PRIu64 " but open_calls = %" PRIu64
               ", and a worker may need two: raise open_calls",
               name == NULL ? "defaults" : "tenant ", name == NULL ? "" : name, workers, calls);
  }
}

/* A forgotten --certs, or a misspelt tenant, is no error, so it has to show. */
static void describe(const rw_settings *settings, const rw_tenancy *tenancy) {
  if (settings->insecure) {
    rw_cli_say("TLS is off: whoever reaches the port can do anything");
  } else if (settings->certs[0] != '\0') {
    rw_cli_say("trusting the authority in %s", settings->certs);
  } else {
    rw_cli_say(
        "trusting the secret, whose holders are all one tenant: --certs keeps tenants apart");
  }
  warn_of_few_calls(NULL, &tenancy->defaults);
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    rw_cli_say("tenant \"%s\" has quotas of its own", tenancy->tenants[i].name);
    warn_of_few_calls(tenancy->tenants[i].name, &tenancy->tenants[i].quotas);
  }
}

static rw_status serve(rw_node *node, const rw_tenancy *tenancy, rw_address address,
                       const sigset_t *stops, rw_error *error) {
  const rw_identity *self = rw_credentials_self(node->credentials);
  if (self->role != RW_ROLE_COORDINATOR) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "the certificate in %s is for %s: get one with `rankwire certs issue --role "
                   "coordinator`, or with the identity spiffe://DOMAIN/coordinator",
                   node->settings.certs, rw_identity_describe(self).text);
  }
  rw_coordinator *coordinator = rw_coordinator_create_shared(node, tenancy);
  rw_status status = rw_coordinator_listen(coordinator, &address, error);
  if (status == RW_OK) {
    describe(&node->settings, tenancy);
    rw_cli_say("coordinator at %s", rw_address_format(&address).text);
    for (int received = 0; sigwait(stops, &received) == 0 && received == SIGHUP;) {
      rw_cli_say("ignoring SIGHUP: the configuration is read only at the start");
    }
  }
  rw_coordinator_destroy(coordinator);
  return status;
}

static rw_status run(const rw_options *options, const rw_endpoint *listen,
                     const rw_tenancy *tenancy, rw_error *error) {
  rw_address address;
  RW_TRY(rw_endpoint_resolve(listen, &address, error));
  RW_TRY(make_room_for(tenancy->connections, error));
  /* Before there are threads, which inherit the mask. */
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTERM);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &stops, NULL);
  /* The jobs must outlive whoever reads our log. */
  (void)signal(SIGPIPE, SIG_IGN);
  rw_node *node = NULL;
  RW_TRY(rw_node_create(options, RW_ROLE_COORDINATOR, &node, error));
  rw_status status = serve(node, tenancy, address, &stops, error);
  rw_node_destroy(node);
  return status;
}

int rw_cli_coordinator(int argc, char **argv) {
  enum { FLAG_LISTEN = RW_FLAG_OWN, FLAG_CONFIG, FLAG_METRICS, FLAG_AUDIT_LOG };
  static const struct option flags[] = {{"listen", required_argument, NULL, FLAG_LISTEN},
                                        {"config", required_argument, NULL, FLAG_CONFIG},
                                        {"metrics", required_argument, NULL, FLAG_METRICS},
                                        {"audit-log", required_argument, NULL, FLAG_AUDIT_LOG},
                                        RW_TRUST_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  const char *listen = NULL;
  const char *config = NULL;
  const char **values[] = {&listen, &config, &options.metrics, &options.audit_log};
  for (int flag, index = 0; (flag = getopt_long(argc, argv, ":h", flags, &index)) != -1;) {
    if (flag < RW_FLAG_COORDINATOR) {
      return flag == 'h' ? rw_cli_help(help) : rw_cli_bad_option("coordinator", flag, argv);
    }
    /* An unset shell variable must not drop the audit log, or put the secret in charge. */
    if (optarg != NULL && optarg[0] == '\0') {
      return rw_cli_usage("coordinator", "--%s is empty", flags[index].name);
    }
    if (!rw_flags_take(flag, &options)) {
      *values[flag - FLAG_LISTEN] = optarg;
    }
  }
  if (optind < argc) {
    return rw_cli_usage("coordinator", "unexpected argument \"%s\"", argv[optind]);
  }
  if (listen == NULL) {
    return rw_cli_usage("coordinator", "--listen is required, as in --listen 0.0.0.0:%d",
                        RW_DEFAULT_PORT);
  }
  rw_endpoint endpoint;
  rw_error error;
  if (rw_endpoint_parse("--listen", listen, RW_PORT_OPTIONAL, &endpoint, &error) != RW_OK) {
    return rw_cli_usage("coordinator", "%s", error.message);
  }
  rw_tenancy tenancy = {0};
  rw_status status = load_config(config, &tenancy, &error);
  if (status == RW_OK) {
    status = run(&options, &endpoint, &tenancy, &error);
  }
  free(tenancy.tenants);
  return status == RW_OK ? RW_EXIT_DONE : rw_cli_failed(&error);
}
