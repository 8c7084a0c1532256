/* A certificate authority, and the certificates that it issues. */
#pragma once

#include <time.h>

#include "common/tls/identity.h"
#include "common/tls/pem.h"

#define RW_DAY_SECONDS ((time_t)86400)

/* The files of an authority's folder. */
#define RW_AUTHORITY_FILE "ca.crt"
#define RW_AUTHORITY_KEY_FILE "ca.key"
#define RW_CRL_FILE "ca.crl"

/* Free with rw_authority_destroy. */
typedef struct rw_authority rw_authority;

/* The same authority for everyone who holds `secret`. If empty, it is read from its file. */
RW_MUST_USE rw_status rw_authority_from_secret(const char *secret, rw_authority **authority,
                                               rw_error *error);
RW_MUST_USE rw_status rw_authority_open(const char *folder, rw_authority **authority,
                                        rw_error *error);
void rw_authority_destroy(rw_authority *authority);

/* Makes an authority for ten years in `folder`. RW_ALREADY_EXISTS rather than replace any file. */
RW_MUST_USE rw_status rw_authority_init(const char *folder, rw_error *error);

/* Adds the serial number of the first certificate in the file `path`, or in tls.crt of the folder
 * `path`, to `serials`. Fails unless the authority has signed it. */
RW_MUST_USE rw_status rw_authority_find_serial(const rw_authority *authority, const char *path,
                                               rw_serials *serials, rw_error *error);
/* Adds `serials` to the revocation list in `folder`, from which the authority was opened. */
RW_MUST_USE rw_status rw_authority_revoke(const rw_authority *authority, const char *folder,
                                          const rw_serials *serials, rw_error *error);

/* Accepts a DNS name, which may start with "*.", or an IP address. */
RW_MUST_USE rw_status rw_certificate_host_check(const char *host, rw_error *error);

typedef struct rw_certificate_request {
  rw_identity identity;
  const char *const *hosts; /* further names, which passed rw_certificate_host_check */
  size_t host_count;
  time_t start; /* the certificate holds from a day earlier, for hosts whose clocks are behind */
  time_t end;   /* or the authority's end, if that is sooner */
} rw_certificate_request;

/* What one process needs for TLS, as PEM. Free with rw_bundle_release, which wipes it. */
typedef struct rw_bundle {
  char *authority;
  char *certificate;
  char *key;
  char *crl; /* or NULL; rw_authority_issue makes none */
} rw_bundle;

/* Makes a new key and its certificate. */
RW_MUST_USE rw_status rw_authority_issue(const rw_authority *authority,
                                         const rw_certificate_request *request, rw_bundle *bundle,
                                         rw_error *error);
void rw_bundle_release(rw_bundle *bundle);
