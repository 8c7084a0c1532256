#include "common/trust/verifier.h"

#include <grpc/support/string_util.h>
#include <string.h>

#include "common/base/memory.h"

/* gRPC owns it, and may keep it for longer than the credentials live. */
typedef struct verifier {
  grpc_tls_certificate_verifier_external hooks;
  rw_identity self;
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

static int verify(void *context, grpc_tls_custom_verification_check_request *request,
                  grpc_tls_on_custom_verification_check_done_cb callback, void *callback_argument,
                  grpc_status_code *status, char **details) {
  (void)callback;
  (void)callback_argument;
  size_t count = request->peer_info.san_names.uri_names_size;
  const char *uri = count > 0 ? request->peer_info.san_names.uri_names[0] : "";
  rw_identity server;
  bool known = rw_identity_of_certificate(count, uri, strlen(uri), &server, NULL) == RW_OK;
  *status = GRPC_STATUS_OK;
  if (!known || !accepts(context, &server)) {
    *status = GRPC_STATUS_UNAUTHENTICATED;
    gpr_asprintf(details, RW_VERDICT_START "%s" RW_VERDICT_END,
                 known ? rw_identity_uri(&server).text : "");
  }
  return true;
}

/* Never called, as every verdict is given at once. */
static void cancel(void *context, grpc_tls_custom_verification_check_request *request) {
  (void)context;
  (void)request;
}

grpc_tls_certificate_verifier *rw_verifier_create(const rw_identity *self,
                                                  rw_expected_server expected) {
  verifier *check = RW_NEW(verifier);
  *check = (verifier){
      .hooks = {.user_data = check, .verify = verify, .cancel = cancel, .destruct = free},
      .self = *self,
      .expected = expected,
  };
  return grpc_tls_certificate_verifier_external_create(&check->hooks);
}
