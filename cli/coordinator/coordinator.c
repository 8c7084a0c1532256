/* `rankwire coordinator`: a service for the jobs of many tenants. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/cli.h"
#include "cli/coordinator/config.h"
#include "cli/flags.h"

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

/* Every worker takes a descriptor or two, and the usual soft limit is 1024. */
static void raise_descriptor_limit(void) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    (void)setrlimit(RLIMIT_NOFILE, &limit);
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
    rw_cli_say("coordinator at %s", rw_address_format(&address).text);
    int received = 0;
    (void)sigwait(stops, &received);
  }
  rw_coordinator_destroy(coordinator);
  return status;
}

static rw_status run(const rw_options *options, const rw_endpoint *listen,
                     const rw_tenancy *tenancy, rw_error *error) {
  rw_address address;
  RW_TRY(rw_endpoint_resolve(listen, &address, error));
  raise_descriptor_limit();
  /* Before there are threads, which inherit the mask. */
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTERM);
  sigaddset(&stops, SIGINT);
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
