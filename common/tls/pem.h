/* OpenSSL's objects from and to PEM. */
#pragma once

#include <openssl/x509.h>
#include <stdbool.h>

#include "common/tls/files.h"

typedef STACK_OF(X509) rw_chain;
typedef STACK_OF(X509_CRL) rw_crls;
typedef STACK_OF(ASN1_INTEGER) rw_serials;

/* Comes before any other use of OpenSSL, gRPC's included. It keeps OpenSSL from freeing itself at
 * exit, under threads that are still running. */
void rw_openssl_init(void);

/* Fails with OpenSSL's own reason, and empties this thread's queue of them. */
rw_status rw_openssl_fail(rw_error *error, const char *doing);

/* Fails for PEM that OpenSSL would silently skip. */
RW_MUST_USE rw_status rw_pem_check_text(const char *path, const rw_file *file, rw_error *error);

/* Every certificate in the file, and at least one. Free with rw_chain_destroy. The messages of
 * both readers name the file and the cause. */
RW_MUST_USE rw_status rw_pem_read_chain(const char *path, rw_chain **chain, rw_error *error);
/* The same from memory. `name` stands for the file in messages. */
RW_MUST_USE rw_status rw_pem_parse_chain(const char *name, const char *text, size_t size,
                                         rw_chain **chain, rw_error *error);
void rw_chain_destroy(rw_chain *chain);

/* Never asks for a passphrase. */
RW_MUST_USE rw_status rw_pem_read_key(const char *path, EVP_PKEY **key, rw_error *error);

/* NULL if OpenSSL fails. Free with rw_pem_destroy, which wipes the text. */
char *rw_pem_from_certificate(const X509 *certificate);
char *rw_pem_from_chain(const rw_chain *chain);
char *rw_pem_from_crls(const rw_crls *lists);
char *rw_pem_from_key(const EVP_PKEY *key);
void rw_pem_destroy(char *pem);
