/* The serial numbers that a process has seen revoked. None is ever forgotten, so no later file can
 * bring a certificate back. The caller serializes access. */
#pragma once

#include <sys/queue.h>

#include "common/tls/pem.h"

/* Start from {0}, and free with rw_revocations_clear. */
typedef struct rw_revocations {
  SLIST_HEAD(, rw_revoked_by) authorities;
  rw_crls *unverified; /* lists whose signer is not known yet, the oldest first */
} rw_revocations;

/* Takes over `list`. It counts once its signer is among `authorities`, now or in
 * rw_revocations_verify. A failure is only a warning, which continues "the list ...". */
RW_MUST_USE rw_status rw_revocations_add(rw_revocations *revocations, X509_CRL *list,
                                         const rw_chain *authorities, rw_error *warning);
/* For an authority that has become known. Returns whether it had signed any waiting list. */
bool rw_revocations_verify(rw_revocations *revocations, X509 *authority);

bool rw_revocations_contain(const rw_revocations *revocations, const X509 *certificate,
                            const X509 *issuer);
void rw_revocations_clear(rw_revocations *revocations);
