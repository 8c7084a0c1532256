#include "common/trust/refusal.h"

#include <string.h>

#include "common/base/error.h"
#include "common/trust/verifier.h"

static bool mentions(const char *details, const char *words) {
  return strcasestr(details, words) != NULL;
}

static void explain_identity(const rw_identity *self, const char *address, const char *uri,
                             rw_error *error) {
  const char *end = strstr(uri, RW_VERDICT_END);
  rw_identity server;
  if (end == NULL || rw_identity_parse(uri, (size_t)(end - uri), &server, NULL) != RW_OK) {
    rw_fail(error, RW_PERMISSION_DENIED,
            "the server at %s has a certificate of our authority, but no Rankwire identity: check "
            "the address",
            address);
    return;
  }
  bool other_job = server.role == RW_ROLE_WORKER && strcmp(server.tenant, self->tenant) == 0;
  rw_fail(error, RW_PERMISSION_DENIED, "the server at %s is %s, and this process is %s: %s",
          address, rw_identity_describe(&server).text, rw_identity_describe(self).text,
          other_job ? "check RANKWIRE_JOB, and give each job an address of its own"
                    : "check the address, and the role and tenant of both certificates");
}

static void explain_stranger(rw_dialer dialer, const char *address, rw_error *error) {
  if (dialer.folder != NULL) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a certificate from a different authority than the one in %s: "
            "issue every certificate of a job from one authority, and set RANKWIRE_CERTS for every "
            "process",
            address, dialer.folder->authority.text);
  } else if (dialer.secret_file != NULL) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a different secret, or uses RANKWIRE_CERTS: copy %s to every "
            "host, or set RANKWIRE_SECRET to the same value on all of them",
            address, dialer.secret_file);
  } else {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a different secret, or uses RANKWIRE_CERTS: set RANKWIRE_SECRET "
            "to the same value on every host",
            address);
  }
}

static void explain_certificate(rw_dialer dialer, const char *address, const char *details,
                                rw_error *error) {
  bool expired = mentions(details, "has expired");
  if (expired || mentions(details, "not yet valid")) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the certificate of the server at %s %s: check both hosts' clocks, or renew it",
            address, expired ? "has expired" : "is not valid yet");
  } else {
    explain_stranger(dialer, address, error);
  }
}

/* In TLS 1.3 a server judges our certificate after our side of the handshake has ended, and gRPC
 * then reports only a closed socket. What we can find out is whether ours has gone bad. */
static bool explain_own_certificate(rw_dialer dialer, const char *address, const char *details,
                                    rw_error *error) {
  rw_identity ignored;
  rw_error cause;
  if (dialer.folder == NULL || mentions(details, "Failed to connect to remote host") ||
      rw_folder_check(dialer.folder, &ignored, &cause) != RW_UNAUTHENTICATED) {
    return false;
  }
  rw_fail(error, RW_UNAUTHENTICATED, "the server at %s closed the connection, and %s", address,
          cause.message);
  return true;
}

bool rw_refusal_explain(rw_dialer dialer, const char *address, const char *details,
                        rw_error *error) {
  const char *verdict = strstr(details, RW_VERDICT_START);
  if (verdict != NULL) {
    explain_identity(dialer.self, address, verdict + strlen(RW_VERDICT_START), error);
  } else if (mentions(details, "certificate verify failed")) {
    explain_certificate(dialer, address, details, error);
  } else if (mentions(details, "wrong version number")) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s does not speak TLS: check the address, and set RANKWIRE_INSECURE for "
            "every process of a job or for none",
            address);
  } else if (mentions(details, "handshake failed (TSI_PROTOCOL_FAILURE)")) {
    rw_fail(
        error, RW_UNAUTHENTICATED,
        "the server at %s refused TLS 1.3, so it may be another program: check the address (%s)",
        address, details);
  } else {
    return explain_own_certificate(dialer, address, details, error);
  }
  return true;
}
