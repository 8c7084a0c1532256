/* gRPC's callback that checks a server's identity during the handshake. */
#include "common/tls/verifier.h"

#include <grpc/support/string_util.h>

#include "common/base/memory.h"
#include "common/tls/certificate.h"
#include "common/tls/peer_certificates.h"

/* gRPC owns it, and may keep it for longer than the credentials live. */
typedef struct verifier {
  grpc_tls_certificate_verifier_external hooks;
  rw_identity self;
  rw_accepted_domains domains;
  rw_trust *trust;
  rw_expected_server expected;
} verifier;

static bool accepts(const verifier *check, const rw_identity *server) {
  if (server->role == RW_ROLE_COORDINATOR) {
    return check->expected == RW_EXPECT_COORDINATOR;
  }
  if (check->self.role == RW_ROLE_ADMIN && check->expected == RW_EXPECT_COORDINATOR) {
    return server->role == RW_ROLE_WORKER;
  }
  return server->role == RW_ROLE_WORKER &&
         rw_identity_covers(server, check->self.tenant, check->self.job);
}

/* NULL if the server is accepted; else gRPC's details, which it frees. */
static char *check_server(const verifier *check, const rw_peer_certificates *shown) {
  static const char format[] = RW_REJECTION_START "%s" RW_REJECTION_END;
  rw_identity server;
  rw_domain domain;
  rw_error error;
  rw_validity validity = {0};
  char *details = NULL;
  if (shown->leaf == NULL ||
      rw_certificate_identity(shown->leaf, &server, &domain, NULL) != RW_OK) {
    gpr_asprintf(&details, format, "");
  } else if (rw_chain_identify(shown->leaf, shown->issuers, &check->domains, "this process",
                               &server, &error) != RW_OK) {
    gpr_asprintf(&details, format, error.message);
  } else if (rw_trust_verify(check->trust, shown, &validity, &error) != RW_OK) {
    gpr_asprintf(&details, RW_REJECTION_START "its certificate %s" RW_REJECTION_END, error.message);
  } else if (!accepts(check, &server)) {
    gpr_asprintf(&details, format, rw_identity_uri(&server).text);
  }
  rw_validity_release(&validity);
  return details;
}

static int verify(void *context, grpc_tls_custom_verification_check_request *request,
                  grpc_tls_on_custom_verification_check_done_cb callback RW_UNUSED,
                  void *callback_argument RW_UNUSED, grpc_status_code *status, char **details) {
  rw_peer_certificates shown = rw_peer_certificates_from_pem(
      request->peer_info.peer_cert, request->peer_info.peer_cert_full_chain);
  *details = check_server(context, &shown);
  *status = *details == NULL ? GRPC_STATUS_OK : GRPC_STATUS_UNAUTHENTICATED;
  rw_peer_certificates_release(&shown);
  return true;
}

/* Never called, since `verify` always answers at once. */
static void cancel(void *context RW_UNUSED,
                   grpc_tls_custom_verification_check_request *request RW_UNUSED) {}

static void destroy(void *context) {
  verifier *check = context;
  rw_trust_unref(check->trust);
  free(check);
}

grpc_tls_certificate_verifier *rw_verifier_create(const rw_identity *self,
                                                  const rw_accepted_domains *domains,
                                                  rw_trust *trust, rw_expected_server expected) {
  verifier *check = RW_NEW(verifier);
  *check = (verifier){
      .hooks = {.user_data = check, .verify = verify, .cancel = cancel, .destruct = destroy},
      .self = *self,
      .domains = *domains,
      .trust = rw_trust_ref(trust),
      .expected = expected,
  };
  return grpc_tls_certificate_verifier_external_create(&check->hooks);
}
