/* Builds gRPC's credentials from a certificate folder or the secret, and identifies callers. */
#include "common/tls/credentials.h"

#include <grpc/grpc_security.h>
#include <stdatomic.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/tls/certificate_provider.h"
#include "common/tls/handshake_errors.h"
#include "common/tls/secret_file.h"
#include "common/tls/verifier.h"

struct rw_credentials {
  rw_identity self;
  rw_accepted_domains domains;
  bool insecure;
  rw_folder folder;
  rw_path secret_file;
  rw_bundle bundle;
  rw_dialer dialer; /* points to those of the three above that are in use */
  rw_provider *provider;
  grpc_server_credentials *server;
  grpc_channel_credentials *channels[RW_EXPECT_COORDINATOR + 1];
};

static grpc_tls_credentials_options *tls_options(const rw_provider *provider) {
  grpc_tls_credentials_options *options = grpc_tls_credentials_options_create();
  grpc_tls_credentials_options_set_min_tls_version(options, TLS1_3);
  rw_provider_attach(provider, options);
  return options;
}

grpc_server_credentials *rw_credentials_create_for_server(const rw_credentials *credentials,
                                                          grpc_tls_certificate_verifier *verifier) {
  grpc_tls_credentials_options *options = tls_options(credentials->provider);
  grpc_tls_credentials_options_set_cert_request_type(
      options, GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  if (verifier != NULL) {
    grpc_tls_credentials_options_set_certificate_verifier(options, verifier);
  }
  return grpc_tls_server_credentials_create(options);
}

/* gRPC takes over each set of options. */
static rw_status use_tls(rw_credentials *credentials, rw_error *error) {
  const rw_provider *provider = credentials->provider;
  credentials->server = rw_credentials_create_for_server(credentials, NULL);
  bool made = credentials->server != NULL;
  for (size_t i = 0; i < RW_COUNT(credentials->channels); i++) {
    grpc_tls_certificate_verifier *verifier =
        rw_verifier_create(&credentials->self, &credentials->domains, rw_provider_trust(provider),
                           (rw_expected_server)i);
    grpc_tls_credentials_options *options = tls_options(provider);
    grpc_tls_credentials_options_set_certificate_verifier(options, verifier);
    grpc_tls_credentials_options_set_check_call_host(options, false);
    grpc_tls_certificate_verifier_release(verifier);
    credentials->channels[i] = grpc_tls_credentials_create(options);
    made = made && credentials->channels[i] != NULL;
  }
  return made ? RW_OK : rw_fail(error, RW_INTERNAL, "gRPC refused the options for TLS");
}

static void choose_job(const rw_settings *settings, rw_identity *self) {
  const char *choices[] = {settings->job, settings->launcher_job, RW_DEFAULT_SCOPE};
  for (size_t i = 0; self->job[0] == '\0' && i < RW_COUNT(choices); i++) {
    rw_text_copy(self->job, sizeof self->job, choices[i]);
  }
}

static rw_status load_folder(const rw_settings *settings, rw_credentials *credentials,
                             rw_error *error) {
  rw_folder *folder = &credentials->folder;
  credentials->dialer.folder = folder;
  rw_identity *self = &credentials->self;
  RW_TRY(rw_folder_locate(settings->certs, folder, error));
  RW_TRY(rw_folder_check(folder, self, &credentials->domains.own, error));
  if (settings->job[0] != '\0' && !rw_identity_covers(self, self->tenant, settings->job)) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "the job is \"%s\", but the certificate in %s is for %s: drop --job and "
                   "RANKWIRE_JOB, or use a certificate for that job",
                   settings->job, folder->certificate.text, rw_identity_describe(self).text);
  }
  choose_job(settings, self);
  RW_TRY(rw_provider_watch(folder, true, &credentials->provider, error));
  RW_TRY(rw_provider_verify_own(credentials->provider, error));
  return use_tls(credentials, error);
}

static rw_status load_secret(const rw_settings *settings, rw_credentials *credentials,
                             rw_error *error) {
  if (settings->secret[0] == '\0') {
    RW_TRY(rw_secret_path(&credentials->secret_file, error));
    credentials->dialer.secret_file = credentials->secret_file.text;
  }
  rw_authority *authority = NULL;
  RW_TRY(rw_authority_from_secret(settings->secret, &authority, error));
  /* Whoever holds the secret can make another, so a short life would protect nothing. */
  time_t now = time(NULL);
  time_t decade = 3653 * RW_DAY_SECONDS;
  rw_certificate_request request = {
      .identity = credentials->self, .start = now - decade, .end = now + decade};
  /* An observer that names no job asks about all of them. */
  if (request.identity.role == RW_ROLE_OBSERVER && settings->job[0] == '\0') {
    request.identity.job[0] = '\0';
  }
  rw_status status = rw_authority_issue(authority, &request, &credentials->bundle, error);
  rw_authority_destroy(authority);
  RW_TRY(status);
  credentials->dialer.bundle = &credentials->bundle;
  credentials->domains.own = (rw_domain){RW_ISSUED_DOMAIN};
  RW_TRY(rw_provider_from_bundle(&credentials->bundle, &credentials->provider, error));
  return use_tls(credentials, error);
}

static void load_insecure(rw_credentials *credentials) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (!atomic_flag_test_and_set(&warned)) {
    rw_log(RW_LOG_WARNING,
           "TLS is off (RANKWIRE_INSECURE): anyone who can connect is trusted as a worker");
  }
  credentials->insecure = true;
  credentials->server = grpc_insecure_server_credentials_create();
  for (size_t i = 0; i < RW_COUNT(credentials->channels); i++) {
    credentials->channels[i] = grpc_insecure_credentials_create();
  }
}

static rw_status load(const rw_settings *settings, rw_role role, rw_credentials *credentials,
                      rw_error *error) {
  if (!settings->insecure && settings->certs[0] != '\0') {
    return load_folder(settings, credentials, error);
  }
  rw_identity *self = &credentials->self;
  self->role = role;
  rw_text_copy(self->tenant, sizeof self->tenant, rw_role_has_tenant(role) ? RW_DEFAULT_SCOPE : "");
  choose_job(settings, self);
  if (settings->insecure) {
    load_insecure(credentials);
    return RW_OK;
  }
  return load_secret(settings, credentials, error);
}

rw_status rw_credentials_load(const rw_settings *settings, rw_role role,
                              rw_credentials **credentials, rw_error *error) {
  rw_credentials *loaded = RW_NEW(rw_credentials);
  loaded->dialer.self = &loaded->self;
  loaded->domains.listed = settings->trust_domains;
  rw_status status = load(settings, role, loaded, error);
  if (status != RW_OK) {
    rw_credentials_destroy(loaded);
    return status;
  }
  *credentials = loaded;
  return RW_OK;
}

void rw_credentials_destroy(rw_credentials *credentials) {
  if (credentials == NULL) {
    return;
  }
  grpc_server_credentials_release(credentials->server);
  for (size_t i = 0; i < RW_COUNT(credentials->channels); i++) {
    grpc_channel_credentials_release(credentials->channels[i]);
  }
  rw_provider_destroy(credentials->provider);
  rw_bundle_release(&credentials->bundle);
  free(credentials);
}

const rw_identity *rw_credentials_self(const rw_credentials *credentials) {
  return &credentials->self;
}

bool rw_credentials_insecure(const rw_credentials *credentials) { return credentials->insecure; }

time_t rw_credentials_expiry(const rw_credentials *credentials) {
  rw_expiry expiry;
  const rw_folder *folder = credentials->dialer.folder;
  bool known = folder != NULL && rw_folder_expiry(folder, &expiry, NULL) == RW_OK;
  return known ? expiry.end.time : RW_NO_EXPIRY;
}

rw_trust *rw_credentials_trust(const rw_credentials *credentials) {
  return credentials->insecure ? NULL : rw_provider_trust(credentials->provider);
}

uint64_t rw_credentials_certificate_version(const rw_credentials *credentials) {
  return rw_provider_certificate_version(credentials->provider);
}

grpc_server_credentials *rw_credentials_for_server(const rw_credentials *credentials) {
  return credentials->server;
}

grpc_channel_credentials *rw_credentials_for_channel(const rw_credentials *credentials,
                                                     rw_expected_server expected) {
  return credentials->channels[expected];
}

static rw_status identify(const rw_credentials *credentials, const rw_peer_certificates *shown,
                          rw_identity *peer, rw_validity *validity, rw_error *error) {
  rw_identity identity;
  rw_error cause;
  if (rw_chain_identify(shown->leaf, shown->issuers, &credentials->domains, "the server", &identity,
                        &cause) != RW_OK) {
    return rw_fail(error, cause.code, "the caller is refused: %s", cause.message);
  }
  rw_status status = rw_trust_verify(rw_credentials_trust(credentials), shown, validity, &cause);
  /* A revoked caller is still known to be who it says. */
  if (status == RW_OK || validity->path != NULL) {
    *peer = identity;
  }
  return status == RW_OK ? RW_OK
                         : rw_fail(error, status, "the caller's certificate %s", cause.message);
}

rw_status rw_credentials_peer(const rw_credentials *credentials, grpc_call *call, rw_identity *peer,
                              rw_certificate_id *certificate, rw_validity *validity,
                              rw_error *error) {
  *certificate = (rw_certificate_id){0};
  *validity = (rw_validity){.end = RW_NO_EXPIRY, .authority_end = RW_NO_EXPIRY};
  if (credentials->insecure) {
    *peer = (rw_identity){.role = RW_ROLE_WORKER, .tenant = RW_DEFAULT_SCOPE};
    bool one_job = rw_role_has_tenant(credentials->self.role);
    rw_text_copy(peer->job, sizeof peer->job, one_job ? credentials->self.job : "");
    return RW_OK;
  }
  rw_peer_certificates shown = rw_peer_certificates_of_call(call);
  rw_status status = RW_UNAUTHENTICATED;
  if (shown.leaf == NULL) {
    rw_fail(error, status, "the caller is refused: its certificate cannot be read");
  } else {
    rw_certificate_id_of(shown.leaf, certificate);
    status = identify(credentials, &shown, peer, validity, error);
  }
  rw_peer_certificates_release(&shown);
  return status;
}

bool rw_credentials_explain(const rw_credentials *credentials, const char *address,
                            const char *details, rw_error *error) {
  if (details != NULL &&
      (strcasestr(details, "handshake") != NULL || strstr(details, RW_REJECTION_START) != NULL)) {
    rw_log(RW_LOG_DEBUG, "the TLS handshake with %s failed: %s", address, details);
  }
  return details != NULL && rw_handshake_explain(credentials->dialer, address, details, error);
}

bool rw_credentials_probe(const rw_credentials *credentials, const char *address,
                          const char *details, rw_error *error) {
  return details != NULL && rw_handshake_diagnose(credentials->dialer, address, details, error);
}
