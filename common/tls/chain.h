/* What we demand of a certificate chain, beyond what TLS has verified. */
#pragma once

#include "common/config/trust_domains.h"
#include "common/tls/identity.h"
#include "common/tls/pem.h"

/* Fails for an authority that has a Rankwire identity: its holder could issue any other. The
 * messages of this header have no quotation marks, which gRPC would escape. */
RW_MUST_USE rw_status rw_chain_check_issuer(X509 *certificate, rw_error *error);

/* Fails if `leaf` is an authority, or if rw_chain_check_issuer fails for one of `issuers`. */
RW_MUST_USE rw_status rw_chain_check(X509 *leaf, const rw_chain *issuers, rw_error *error);

typedef struct rw_accepted_domains {
  rw_domain own;
  rw_trust_domains listed;
} rw_accepted_domains;

/* The identity of a peer that has shown these certificates, if they pass rw_chain_check and it is
 * in an accepted domain. Otherwise RW_UNAUTHENTICATED, and `peer` is left alone. `acceptor` names
 * this process in the message. */
RW_MUST_USE rw_status rw_chain_identify(X509 *leaf, const rw_chain *issuers,
                                        const rw_accepted_domains *domains, const char *acceptor,
                                        rw_identity *peer, rw_error *error);
