/* This process's certificate and authority, and gRPC's TLS set up from them. */
#pragma once

#include <grpc/credentials.h>
#include <grpc/grpc.h>

#include "common/config/settings.h"
#include "common/tls/identity.h"
#include "common/tls/trust.h"

/* Safe from any thread. gRPC must be initialized while one lives. */
typedef struct rw_credentials rw_credentials;

/* From the folder of certificates if there is one, else from the secret, with a certificate of
 * `role` made in memory. A folder's certificate may have any role. With `settings->insecure` there
 * is no TLS, and a warning. Free with rw_credentials_destroy. */
RW_MUST_USE rw_status rw_credentials_load(const rw_settings *settings, rw_role role,
                                          rw_credentials **credentials, rw_error *error);
void rw_credentials_destroy(rw_credentials *credentials);

/* Our role and tenant, and the job that we act in, which is never empty: the setting (refused if
 * the certificate is for another), else the certificate's, else the launcher's, else "default".
 * The tenant is empty for the coordinator and admin roles. */
const rw_identity *rw_credentials_self(const rw_credentials *credentials);
bool rw_credentials_insecure(const rw_credentials *credentials);

/* When our certificate, as it is now, or an authority above it expires; far in the future for one
 * made from the secret, and without TLS. It may read our files. */
time_t rw_credentials_expiry(const rw_credentials *credentials);

/* Borrowed. NULL unless the credentials are from a folder, as only those can change. */
rw_trust *rw_credentials_trust(const rw_credentials *credentials);
/* With TLS. Rises whenever our certificate has been renewed. */
uint64_t rw_credentials_certificate_version(const rw_credentials *credentials);

/* What a server must prove to be before anything is sent to it. */
typedef enum rw_expected_server {
  RW_EXPECT_WORKER,      /* a worker of our job */
  RW_EXPECT_COORDINATOR, /* that, or the coordinator role; an admin accepts any job's worker */
} rw_expected_server;

/* Both are borrowed. TLS 1.3 only, and the server demands a certificate. */
grpc_server_credentials *rw_credentials_for_server(const rw_credentials *credentials);
grpc_channel_credentials *rw_credentials_for_channel(const rw_credentials *credentials,
                                                     rw_expected_server expected);

/* Only with TLS: a server's, which also asks `verifier`, unless that is NULL, about each caller.
 * Free it with grpc_server_credentials_release. */
grpc_server_credentials *rw_credentials_create_for_server(const rw_credentials *credentials,
                                                          grpc_tls_certificate_verifier *verifier);

/* Who made a call that a server received. Without TLS: a worker of our own job. RW_UNAUTHENTICATED
 * for certificates that fail rw_chain_identify or rw_trust_verify. Even then it fills in what is
 * known, and `validity` must be released. */
RW_MUST_USE rw_status rw_credentials_peer(const rw_credentials *credentials, grpc_call *call,
                                          rw_identity *peer, rw_certificate_id *certificate,
                                          rw_validity *validity, rw_error *error);

/* Given gRPC's `details` of a failed connection to `address`: true if TLS refused it, so that
 * trying again is pointless. `error` then has the cause and the remedy, as RW_UNAUTHENTICATED, or
 * as RW_PERMISSION_DENIED for a trusted server with the wrong identity. It may read our files. */
bool rw_credentials_explain(const rw_credentials *credentials, const char *address,
                            const char *details, rw_error *error);

/* The same, for a server that has just hung up on us, which it asks again with rw_probe_tls. That
 * blocks for up to three seconds, so it is only for a first connection, and for a thread that no
 * running job needs. */
bool rw_credentials_probe(const rw_credentials *credentials, const char *address,
                          const char *details, rw_error *error);
