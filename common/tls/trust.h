/* The roots and revocations of a certificate folder, and whether a peer's chain holds under them.
 * A handshake checks only the roots, and only once, so each new or open call is checked here.
 *
 * A caller that resumes a TLS session shows its certificate without the intermediates, so one that
 * rw_chain_check refuses could connect twice and be let in. gRPC cannot turn resumption off. So the
 * intermediates that have been accepted are remembered, and a resumed session must lead to a root
 * through those. */
#pragma once

#include "common/tls/peer_certificates.h"

/* Safe from any thread, and counted. With the secret there is none: it has one root and no list, so
 * rw_trust_verify and rw_trust_recheck take NULL, and then pass every chain. */
typedef struct rw_trust rw_trust;

rw_trust *rw_trust_create(void);
/* These two take NULL. */
rw_trust *rw_trust_ref(rw_trust *trust);
void rw_trust_unref(rw_trust *trust);

/* Takes over `roots`. */
void rw_trust_set_roots(rw_trust *trust, rw_chain *roots);
/* As rw_revocations_add. */
RW_MUST_USE rw_status rw_trust_add_crl(rw_trust *trust, X509_CRL *list, rw_error *warning);

/* What a peer has proved. Free with rw_validity_release. */
typedef struct rw_validity {
  time_t end;           /* of its certificate, which is for the caller to check */
  time_t authority_end; /* the first of an authority above it */
  rw_chain *path;       /* from its certificate to a root; NULL without an rw_trust */
  uint64_t version;     /* of the roots and revocations that it last passed under */
} rw_validity;

/* For certificates that have passed rw_chain_check. It fills in `validity` even if it fails, with
 * RW_UNAUTHENTICATED and a message that continues "the certificate ...". */
RW_MUST_USE rw_status rw_trust_verify(rw_trust *trust, const rw_peer_certificates *shown,
                                      rw_validity *validity, rw_error *error);
/* The same later on. It verifies no signature, and takes no lock while nothing has changed. */
RW_MUST_USE rw_status rw_trust_recheck(rw_trust *trust, rw_validity *validity, rw_error *error);

rw_validity rw_validity_copy(const rw_validity *validity);
void rw_validity_release(rw_validity *validity);
