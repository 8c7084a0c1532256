/* Parses the certificates that gRPC reports for a peer, through a cache. */
#include "common/tls/peer_certificates.h"

#include <grpc/grpc_security.h>
#include <openssl/sha.h>
#include <string.h>

#include "common/base/mutex.h"

/* Parsing a certificate takes longer than a unary call, so the last ones are remembered. */
static rw_mutex lock = RW_MUTEX(RW_LOCK_PEER_CERTIFICATES);
static struct {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  rw_chain *chain;
} known[UINT8_MAX + 1];

/* NULL if `pem` is, or cannot be read. */
static rw_chain *look_up(const char *pem) {
  if (pem == NULL || pem[0] == '\0') {
    return NULL;
  }
  uint8_t digest[SHA256_DIGEST_LENGTH];
  SHA256((const uint8_t *)pem, strlen(pem), digest);
  rw_lock(&lock);
  rw_chain **chain = &known[digest[0]].chain;
  if (*chain == NULL || memcmp(known[digest[0]].digest, digest, sizeof digest) != 0) {
    memcpy(known[digest[0]].digest, digest, sizeof digest);
    rw_chain_destroy(*chain);
    if (rw_pem_parse_chain("", pem, strlen(pem), chain, NULL) != RW_OK) {
      *chain = NULL;
    }
  }
  rw_chain *copy = *chain == NULL ? NULL : X509_chain_up_ref(*chain);
  rw_unlock(&lock);
  return copy;
}

rw_peer_certificates rw_peer_certificates_from_pem(const char *leaf, const char *issuers) {
  rw_peer_certificates found = {.issuers = look_up(issuers)};
  /* Unreadable issuers must not look like a chain without any, so the leaf stays NULL. */
  if (found.issuers != NULL || issuers == NULL || issuers[0] == '\0') {
    rw_chain *single = look_up(leaf);
    found.leaf = sk_X509_shift(single);
    rw_chain_destroy(single);
  }
  return found;
}

/* gRPC terminates each value. NULL if there is none. */
static const char *property(const grpc_auth_context *context, const char *name) {
  grpc_auth_property_iterator all = grpc_auth_context_find_properties_by_name(context, name);
  const grpc_auth_property *first = grpc_auth_property_iterator_next(&all);
  return first == NULL ? NULL : first->value;
}

rw_peer_certificates rw_peer_certificates_of_call(grpc_call *call) {
  grpc_auth_context *context = grpc_call_auth_context(call);
  rw_peer_certificates found =
      rw_peer_certificates_from_pem(property(context, GRPC_X509_PEM_CERT_PROPERTY_NAME),
                                    property(context, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME));
  const char *reused = property(context, GRPC_SSL_SESSION_REUSED_PROPERTY);
  found.resumed = reused == NULL || strcmp(reused, "false") != 0;
  grpc_auth_context_release(context);
  return found;
}

void rw_peer_certificates_release(rw_peer_certificates *certificates) {
  X509_free(certificates->leaf);
  rw_chain_destroy(certificates->issuers);
}
