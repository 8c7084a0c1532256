/* Certificate revocation lists as files: reading them, and adding to an authority's own. */
#pragma once

#include "common/tls/files.h"
#include "common/tls/pem.h"

/* Adds each list in the file, PEM or DER, to `lists`. Fails if there is none, or if one is damaged,
 * and adds the whole ones even then. No signature is checked. */
RW_MUST_USE rw_status rw_crls_parse(const char *path, const rw_file *file, rw_crls *lists,
                                    rw_error *error);
/* The same, but a missing file adds nothing and is no failure. */
RW_MUST_USE rw_status rw_crls_read(const char *path, rw_crls *lists, rw_error *error);
void rw_crls_destroy(rw_crls *lists);

bool rw_crl_is_signed_by(X509_CRL *list, const X509 *authority);

/* Replaces the lists of `authority` in the file with one that has their entries and `serials`. */
RW_MUST_USE rw_status rw_crl_extend(const char *path, X509 *authority, EVP_PKEY *key,
                                    const rw_serials *serials, rw_error *error);

/* The PEM of the lists in the file `source`, and of those in `target` that other authorities have
 * issued. NULL if there is no file `source`. Free with rw_pem_destroy. */
RW_MUST_USE rw_status rw_crl_merge_files(const char *source, const char *target, char **pem,
                                         rw_error *error);
