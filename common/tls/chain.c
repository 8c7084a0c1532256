/* Checks a peer's chain for authorities with an identity, and for its trust domain. */
#include "common/tls/chain.h"

#include <openssl/x509v3.h>
#include <string.h>

#include "common/base/error.h"
#include "common/tls/certificate.h"

/* True for CA:TRUE, and for the older forms that OpenSSL also accepts as an authority. */
static bool is_authority(X509 *certificate) {
  return (X509_get_extension_flags(certificate) & EXFLAG_CA) != 0 ||
         X509_check_ca(certificate) != 0;
}

rw_status rw_chain_check_issuer(X509 *certificate, rw_error *error) {
  GENERAL_NAMES *names = is_authority(certificate)
                             ? X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL)
                             : NULL;
  rw_status status = RW_OK;
  for (int i = 0; status == RW_OK && i < sk_GENERAL_NAME_num(names); i++) {
    rw_bytes uri = rw_certificate_uri(sk_GENERAL_NAME_value(names, i));
    rw_identity ignored;
    if (rw_identity_parse(uri.data, uri.size, &ignored, NULL) == RW_OK) {
      status = rw_fail(error, RW_UNAUTHENTICATED,
                       "an authority in the chain has the Rankwire identity %.*s, and no holder of "
                       "one may sign certificates: use an authority without such a URI",
                       (int)uri.size, (const char *)uri.data);
    }
  }
  GENERAL_NAMES_free(names);
  return status;
}

rw_status rw_chain_check(X509 *leaf, const rw_chain *issuers, rw_error *error) {
  if (is_authority(leaf)) {
    return rw_fail(error, RW_UNAUTHENTICATED,
                   "the certificate is an authority, so its holder could sign any identity: have "
                   "it issued with basicConstraints CA:FALSE (isCA: false in cert-manager)");
  }
  for (int i = 0; i < sk_X509_num(issuers); i++) {
    RW_TRY(rw_chain_check_issuer(sk_X509_value(issuers, i), error));
  }
  return RW_OK;
}

rw_status rw_chain_identify(X509 *leaf, const rw_chain *issuers, const rw_accepted_domains *domains,
                            const char *acceptor, rw_identity *peer, rw_error *error) {
  rw_identity identity;
  rw_domain domain;
  RW_TRY(rw_certificate_identity(leaf, &identity, &domain, error));
  RW_TRY(rw_chain_check(leaf, issuers, error));
  if (strcmp(domain.name, domains->own.name) != 0 &&
      !rw_trust_domains_contain(&domains->listed, domain.name)) {
    return rw_fail(error, RW_UNAUTHENTICATED,
                   "the certificate is in the trust domain %s, and %s is in %s: issue both in one "
                   "domain, or list the other's in RANKWIRE_TRUST_DOMAINS at each end",
                   domain.name, acceptor, domains->own.name);
  }
  *peer = identity;
  return RW_OK;
}
