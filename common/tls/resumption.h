/* The check of a resumed TLS session.
 *
 * A caller that resumes a TLS session shows its certificate without the intermediates, so one that
 * rw_chain_check refuses could connect twice and be let in. gRPC cannot turn resumption off. So a
 * server remembers the intermediates that it has accepted, and a resumed session must lead to a
 * root through those. */
#pragma once

#include "common/tls/certificate_provider.h"
#include "common/tls/peer_certificates.h"

/* Safe from any thread. Free with rw_intermediates_destroy. */
typedef struct rw_intermediates rw_intermediates;

rw_intermediates *rw_intermediates_create(void);
void rw_intermediates_destroy(rw_intermediates *intermediates);

/* For certificates that have passed rw_chain_check. */
RW_MUST_USE rw_status rw_resumption_check(rw_intermediates *intermediates, rw_provider *provider,
                                          const rw_peer_certificates *shown, rw_error *error);
