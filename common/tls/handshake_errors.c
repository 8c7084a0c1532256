/* Matches gRPC's text for a failed handshake, and words the error for each cause. */
#include "common/tls/handshake_errors.h"

#include <openssl/ssl.h>
#include <string.h>

#include "common/base/log.h"
#include "common/tls/handshake_probe.h"
#include "common/tls/verifier.h"

#define OR_CERTS "; or give this process a certificate too"

static bool mentions(const char *details, const char *words) {
  return strcasestr(details, words) != NULL;
}

static void explain_rejection(const rw_identity *self, const char *address, const char *rejection,
                              rw_error *error) {
  const char *end = strstr(rejection, RW_REJECTION_END);
  size_t size = end == NULL ? strlen(rejection) : (size_t)(end - rejection);
  rw_identity server;
  if (size == 0) {
    rw_fail(error, RW_PERMISSION_DENIED,
            "the server at %s has a certificate of our authority, but no Rankwire identity: check "
            "the address",
            address);
    return;
  }
  if (rw_identity_parse(rejection, size, &server, NULL) != RW_OK) {
    rw_fail(error, RW_UNAUTHENTICATED, "the server at %s is refused: %.*s", address, (int)size,
            rejection);
    return;
  }
  bool other_job = server.role == RW_ROLE_WORKER && strcmp(server.tenant, self->tenant) == 0;
  rw_fail(error, RW_PERMISSION_DENIED, "the server at %s is %s, and this process is %s: %s",
          address, rw_identity_describe(&server).text, rw_identity_describe(self).text,
          other_job ? "check RANKWIRE_JOB or --job, and give each job an address of its own"
                    : "check the address, and the role and tenant of both certificates");
}

static void explain_unknown_authority(rw_dialer dialer, const char *address, rw_error *error) {
  if (dialer.folder != NULL) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a certificate from a different authority than the one in %s: "
            "issue every certificate of a job from one authority, and set RANKWIRE_CERTS for every "
            "process",
            address, dialer.folder->authority.text);
  } else if (dialer.secret_file != NULL) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a different secret, or uses RANKWIRE_CERTS: copy %s to every "
            "host, or set RANKWIRE_SECRET to the same value on all of them" OR_CERTS,
            address, dialer.secret_file);
  } else {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s has a different secret, or uses RANKWIRE_CERTS: set RANKWIRE_SECRET "
            "to the same value on every host" OR_CERTS,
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
    explain_unknown_authority(dialer, address, error);
  }
}

/* Our certificate may have expired since the start, or been replaced by one that servers refuse. */
static bool explain_own_files(rw_dialer dialer, const char *address, const char *details,
                              rw_error *error) {
  rw_identity identity;
  rw_domain domain;
  rw_error cause;
  if (dialer.folder == NULL || mentions(details, "Failed to connect to remote host") ||
      rw_folder_check(dialer.folder, &identity, &domain, &cause) != RW_UNAUTHENTICATED) {
    return false;
  }
  rw_fail(error, RW_UNAUTHENTICATED, "the server at %s closed the connection, and %s", address,
          cause.message);
  return true;
}

static const char *rejection_remedy(int alert) {
  switch (alert) {
    case SSL_AD_UNKNOWN_CA:
      return "add our authority to its ca.crt, or get a certificate from one that it trusts";
    case SSL_AD_CERTIFICATE_EXPIRED:
    case SSL_AD_BAD_CERTIFICATE:
      return "compare the two hosts' clocks, and renew the certificate";
    default:
      return "it does not trust our authority, so add that to its ca.crt; if it is there, compare "
             "the two hosts' clocks, and see whether its log has this certificate at the limit on "
             "handshakes";
  }
}

bool rw_handshake_was_dropped(const char *details) {
  return mentions(details, "failed to connect to all addresses") &&
         !mentions(details, "Failed to connect to remote host") &&
         !mentions(details, "handshake") && !mentions(details, "timed out");
}

/* In TLS 1.3 a server checks our certificate after our side of the handshake has ended, and gRPC
 * reports only a closed socket, as it does if the server has died. A second try tells which. */
bool rw_handshake_diagnose(rw_dialer dialer, const char *address, const char *details,
                           rw_error *error) {
  rw_endpoint endpoint;
  rw_address resolved;
  if (!rw_handshake_was_dropped(details) ||
      rw_endpoint_parse("address", address, RW_PORT_REQUIRED, &endpoint, NULL) != RW_OK ||
      rw_endpoint_resolve(&endpoint, &resolved, NULL) != RW_OK) {
    return false;
  }
  rw_handshake found = rw_probe_tls(&resolved, dialer.folder, dialer.bundle);
  rw_log(RW_LOG_DEBUG, "%s closed our connection; in a second TLS handshake it %s our certificate",
         address, found.rejected ? "rejected" : "did not reject");
  if (found.speaks_tls && dialer.folder == NULL && dialer.bundle == NULL) {
    rw_fail(error, RW_UNAUTHENTICATED,
            "the server at %s speaks TLS, which is off here: drop RANKWIRE_INSECURE and --insecure",
            address);
    return true;
  }
  if (found.rejected) {
    rw_fail(error, RW_UNAUTHENTICATED, "the server at %s rejects our certificate (%s): %s", address,
            found.alert != 0 ? SSL_alert_desc_string_long(found.alert) : "which is valid here",
            rejection_remedy(found.alert));
  }
  return found.rejected;
}

bool rw_handshake_explain(rw_dialer dialer, const char *address, const char *details,
                          rw_error *error) {
  const char *rejection = strstr(details, RW_REJECTION_START);
  if (rejection != NULL) {
    explain_rejection(dialer.self, address, rejection + strlen(RW_REJECTION_START), error);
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
    return explain_own_files(dialer, address, details, error);
  }
  return true;
}
