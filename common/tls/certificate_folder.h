/* A folder of certificates, laid out like a Kubernetes TLS secret. */
#pragma once

#include "common/tls/certificate.h"
#include "common/tls/files.h"

typedef struct rw_folder {
  rw_path authority;   /* ca.crt */
  rw_path certificate; /* tls.crt */
  rw_path key;         /* tls.key */
  rw_path crl;         /* ca.crl, which need not exist */
} rw_folder;

/* The paths are absolute, so that they outlast a change of the working directory. */
RW_MUST_USE rw_status rw_folder_locate(const char *path, rw_folder *folder, rw_error *error);

/* Finds now whatever would later fail a handshake, and gives the certificate's identity. */
RW_MUST_USE rw_status rw_folder_check(const rw_folder *folder, rw_identity *identity,
                                      rw_domain *domain, rw_error *error);

typedef struct rw_expiry {
  rw_date end;
  bool of_authority; /* an authority above the certificate ends no later than it does */
} rw_expiry;

/* When a folder that passes rw_folder_check will no longer do so. */
RW_MUST_USE rw_status rw_folder_expiry(const rw_folder *folder, rw_expiry *expiry, rw_error *error);

/* Fails if the folder has a certificate that is not for `identity` in RW_ISSUED_DOMAIN, or that the
 * authority with the PEM text `signer`, if any, did not sign. Replacing that would cut its users
 * off. */
RW_MUST_USE rw_status rw_folder_check_renewal(const char *path, const rw_identity *identity,
                                              const char *signer, rw_error *error);

/* Makes the folder, or renews it under running processes. Never an authority's own folder. */
RW_MUST_USE rw_status rw_folder_write(const char *path, const rw_bundle *bundle, rw_error *error);
