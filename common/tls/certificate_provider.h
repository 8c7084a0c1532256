/* Hands our certificates to gRPC, and their renewals too. gRPC's own file watcher takes a file
 * whose modification time is 0 for a missing one, and uses a key that does not match. */
#pragma once

#include <grpc/credentials.h>

#include "common/tls/certificate_folder.h"
#include "common/tls/trust.h"

/* Safe from any thread. Free with rw_provider_destroy, while gRPC is initialized. */
typedef struct rw_provider rw_provider;

/* Reads the folder now, and again whenever its contents change. While a file cannot be read, or the
 * key does not match, the last good one stays in use. Without `identity` only ca.crt and ca.crl
 * are read. Roots that fail rw_chain_check_issuer are left out. */
RW_MUST_USE rw_status rw_provider_watch(const rw_folder *folder, bool identity,
                                        rw_provider **provider, rw_error *error);
RW_MUST_USE rw_status rw_provider_from_bundle(const rw_bundle *bundle, rw_provider **provider,
                                              rw_error *error);
void rw_provider_destroy(rw_provider *provider);

void rw_provider_attach(const rw_provider *provider, grpc_tls_credentials_options *options);

/* The folder's roots and revocations, borrowed. NULL for a bundle. */
rw_trust *rw_provider_trust(const rw_provider *provider);
/* Rises whenever new connections begin to show another certificate. */
uint64_t rw_provider_certificate_version(const rw_provider *provider);

/* As rw_trust_verify, for the certificate in the folder. The message names the file. */
RW_MUST_USE rw_status rw_provider_verify_own(const rw_provider *provider, rw_error *error);
