#include "cli/doctor/probe.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include "common/trust/folder.h"

/* Returns a socket whose reads and writes time out, or a negated errno. */
static int dial(const rw_address *address) {
  struct sockaddr_storage storage;
  socklen_t size = rw_address_to_socket(address, &storage);
  int connection = socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0) {
    return -errno;
  }
  struct timeval limit = {.tv_sec = RW_PROBE_SECONDS};
  if (setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
      setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
      connect(connection, (struct sockaddr *)&storage, size) != 0) {
    int cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
    close(connection);
    return -cause;
  }
  return connection;
}

int rw_probe_tcp(const rw_address *address) {
  int connection = dial(address);
  if (connection < 0) {
    return -connection;
  }
  close(connection);
  return 0;
}

static bool use_folder(SSL *tls, const char *path) {
  rw_folder folder;
  return rw_folder_locate(path, &folder, NULL) == RW_OK &&
         SSL_use_certificate_chain_file(tls, folder.certificate.text) == 1 &&
         SSL_use_PrivateKey_file(tls, folder.key.text, SSL_FILETYPE_PEM) == 1;
}

static bool use_bundle(SSL *tls, const rw_bundle *bundle) {
  BIO *certificate_text = BIO_new_mem_buf(bundle->certificate, -1);
  BIO *key_text = BIO_new_mem_buf(bundle->key, -1);
  X509 *certificate = PEM_read_bio_X509(certificate_text, NULL, NULL, NULL);
  EVP_PKEY *key = PEM_read_bio_PrivateKey(key_text, NULL, NULL, NULL);
  bool used = SSL_use_certificate(tls, certificate) == 1 && SSL_use_PrivateKey(tls, key) == 1;
  EVP_PKEY_free(key);
  X509_free(certificate);
  BIO_free(key_text);
  BIO_free(certificate_text);
  return used;
}

/* A handshake judges the authority and the dates, so any identity will do. */
static bool use_secret(SSL *tls, const char *secret) {
  rw_authority *authority = NULL;
  rw_certificate_request request = {
      .identity = {.role = RW_ROLE_OBSERVER, .tenant = RW_DEFAULT_SCOPE},
      .start = time(NULL),
      .end = time(NULL) + RW_DAY_SECONDS};
  rw_bundle bundle = {0};
  bool used = rw_authority_from_secret(secret, &authority, NULL) == RW_OK &&
              rw_authority_issue(authority, &request, &bundle, NULL) == RW_OK &&
              use_bundle(tls, &bundle);
  rw_bundle_release(&bundle);
  rw_authority_destroy(authority);
  return used;
}

static bool equip(SSL *tls, const rw_settings *settings) {
  static const unsigned char http2[] = {2, 'h', '2'};
  if (SSL_set_alpn_protos(tls, http2, sizeof http2) != 0) {
    return false;
  }
  if (settings->insecure) {
    return true;
  }
  return settings->certs[0] != '\0' ? use_folder(tls, settings->certs)
                                    : use_secret(tls, settings->secret);
}

/* In TLS 1.3 the verdict on our certificate comes with the first read. A gRPC server that accepts
 * it speaks first. */
static rw_handshake shake(SSL *tls) {
  char byte = 0;
  ERR_clear_error();
  int result = SSL_connect(tls);
  result = result == 1 ? SSL_read(tls, &byte, 1) : result;
  rw_handshake outcome = {.speaks_tls = SSL_get0_peer_certificate(tls) != NULL};
  outcome.rejected =
      outcome.speaks_tls && result <= 0 && SSL_get_error(tls, result) != SSL_ERROR_WANT_READ;
  unsigned long failure = ERR_peek_last_error();
  if (ERR_GET_LIB(failure) == ERR_LIB_SSL && ERR_GET_REASON(failure) > SSL_AD_REASON_OFFSET &&
      ERR_GET_REASON(failure) <= SSL_AD_REASON_OFFSET + UINT8_MAX) {
    outcome.alert = ERR_GET_REASON(failure) - SSL_AD_REASON_OFFSET;
  }
  ERR_clear_error();
  return outcome;
}

rw_handshake rw_probe_tls(const rw_address *address, const rw_settings *settings) {
  rw_handshake outcome = {0};
  int connection = dial(address);
  if (connection < 0) {
    return outcome;
  }
  SSL_CTX *context = SSL_CTX_new(TLS_client_method());
  SSL *tls = SSL_new(context);
  if (tls != NULL && equip(tls, settings) && SSL_set_fd(tls, connection) == 1) {
    outcome = shake(tls);
  }
  SSL_free(tls);
  SSL_CTX_free(context);
  close(connection);
  return outcome;
}
