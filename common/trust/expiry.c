#include "common/trust/expiry.h"

#include <grpc/grpc_security.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <pthread.h>
#include <string.h>

/* Parsing a certificate takes longer than a unary call, so the last ones are remembered. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  time_t end;
} known[UINT8_MAX + 1];

/* 0, which is long past, if it cannot be read. */
static time_t parse(const grpc_auth_property *pem) {
  BIO *text = BIO_new_mem_buf(pem->value, (int)pem->value_length);
  X509 *certificate = text == NULL ? NULL : PEM_read_bio_X509(text, NULL, NULL, NULL);
  struct tm date = {0};
  bool read = certificate != NULL && ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &date) == 1;
  X509_free(certificate);
  BIO_free(text);
  return read ? timegm(&date) : 0;
}

static time_t look_up(const grpc_auth_property *pem) {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  SHA256((const uint8_t *)pem->value, pem->value_length, digest);
  pthread_mutex_lock(&lock);
  if (memcmp(known[digest[0]].digest, digest, sizeof digest) != 0 || known[digest[0]].end == 0) {
    memcpy(known[digest[0]].digest, digest, sizeof digest);
    known[digest[0]].end = parse(pem);
  }
  time_t end = known[digest[0]].end;
  pthread_mutex_unlock(&lock);
  return end;
}

time_t rw_peer_expiry(grpc_call *call) {
  grpc_auth_context *context = grpc_call_auth_context(call);
  grpc_auth_property_iterator found =
      grpc_auth_context_find_properties_by_name(context, GRPC_X509_PEM_CERT_PROPERTY_NAME);
  const grpc_auth_property *pem = grpc_auth_property_iterator_next(&found);
  time_t end = pem == NULL ? RW_NO_EXPIRY : look_up(pem);
  grpc_auth_context_release(context);
  return end;
}
