/* What goes into our X.509 certificates. */
#pragma once

#include <openssl/x509v3.h>
#include <rankwire/buffer.h>

#include "common/tls/authority.h"

/* An authority's own certificate: the same bytes for the same arguments. NULL if OpenSSL fails. */
X509 *rw_certificate_for_authority(EVP_PKEY *key, time_t start, time_t end);

RW_MUST_USE rw_status rw_certificate_for_identity(const rw_certificate_request *request,
                                                  EVP_PKEY *key, X509 *issuer, EVP_PKEY *issuer_key,
                                                  X509 **certificate, rw_error *error);

/* As in SPIFFE, the certificate must have exactly one URI name. */
RW_MUST_USE rw_status rw_certificate_identity(const X509 *certificate, rw_identity *identity,
                                              rw_domain *domain, rw_error *error);

/* Empty for a name of another kind. */
rw_bytes rw_certificate_uri(const GENERAL_NAME *name);

/* With its first URI, whether or not that is an identity. */
void rw_certificate_id_of(const X509 *certificate, rw_certificate_id *id);
rw_serial_text rw_serial_format(const ASN1_INTEGER *serial);

/* Whether both have the same name and key, as when an authority's certificate is issued again. */
bool rw_certificate_same_authority(const X509 *one, const X509 *other);

typedef struct rw_date {
  time_t time;
  char text[32]; /* for messages */
} rw_date;

rw_date rw_date_of(const ASN1_TIME *moment);
