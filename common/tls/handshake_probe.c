/* Runs TLS handshakes with OpenSSL alone, to learn why a server closes connections. */
#include "common/tls/handshake_probe.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <unistd.h>

#include "common/base/clock.h"

static const rw_time timeout = RW_SECOND;
enum { CLOSES_FOR_REJECTION = 3 };

static bool trust(SSL *tls, BIO *authorities) {
  X509_STORE *store = SSL_CTX_get_cert_store(SSL_get_SSL_CTX(tls));
  bool any = false;
  for (X509 *each; (each = PEM_read_bio_X509(authorities, NULL, NULL, "")) != NULL;) {
    any |= X509_STORE_add_cert(store, each) == 1;
    X509_free(each);
  }
  BIO_free(authorities);
  ERR_clear_error();
  SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
  return any && SSL_set_min_proto_version(tls, TLS1_3_VERSION) == 1;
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
  return used && trust(tls, BIO_new_mem_buf(bundle->authority, -1));
}

static bool use_folder(SSL *tls, const rw_folder *folder) {
  /* Or OpenSSL would ask the terminal for the passphrase of an encrypted key. */
  SSL_set_default_passwd_cb_userdata(tls, "");
  return SSL_use_certificate_chain_file(tls, folder->certificate.text) == 1 &&
         SSL_use_PrivateKey_file(tls, folder->key.text, SSL_FILETYPE_PEM) == 1 &&
         SSL_check_private_key(tls) == 1 && trust(tls, BIO_new_file(folder->authority.text, "r"));
}

static bool configure(SSL *tls, const rw_folder *folder, const rw_bundle *bundle) {
  static const unsigned char http2[] = {2, 'h', '2'};
  /* In memory, since OpenSSL's own writes to a socket can raise SIGPIPE. */
  SSL_set_bio(tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_connect_state(tls);
  if (SSL_get_rbio(tls) == NULL || SSL_get_wbio(tls) == NULL ||
      SSL_set_alpn_protos(tls, http2, sizeof http2) != 0) {
    return false;
  }
  return folder != NULL ? use_folder(tls, folder) : bundle == NULL || use_bundle(tls, bundle);
}

static bool is_ready(int connection, short event, rw_time deadline) {
  rw_time left = deadline - rw_now();
  return left > 0 && poll(&(struct pollfd){.fd = connection, .events = event}, 1,
                          (int)(left / RW_MILLISECOND)) == 1;
}

typedef enum step { PROGRESSED, CLOSED, RESET, TIMED_OUT } step;

/* Sends what OpenSSL has written, and gives it what comes back. */
static step exchange(SSL *tls, int connection, rw_time deadline) {
  char bytes[4096];
  bool reset = false; /* only one call reports it */
  for (int size; (size = BIO_read(SSL_get_wbio(tls), bytes, sizeof bytes)) > 0;) {
    if (!is_ready(connection, POLLOUT, deadline)) {
      return TIMED_OUT;
    }
    /* After a failure, there may still be an alert to read. */
    reset |= send(connection, bytes, (size_t)size, MSG_NOSIGNAL) < 0 && errno == ECONNRESET;
  }
  if (!is_ready(connection, POLLIN, deadline)) {
    return TIMED_OUT;
  }
  ssize_t size = recv(connection, bytes, sizeof bytes, 0);
  if (size < 0 || (size == 0 && reset)) {
    return RESET;
  }
  return size > 0 && BIO_write(SSL_get_rbio(tls), bytes, (int)size) > 0 ? PROGRESSED : CLOSED;
}

/* In TLS 1.3 only the first read tells whether the server accepts our certificate. A gRPC server
 * that does sends data unasked. */
static rw_handshake run_handshake(SSL *tls, int connection) {
  rw_time deadline = rw_after(timeout);
  char byte = 0;
  int result = 0;
  step last = PROGRESSED;
  while (last == PROGRESSED && (result = SSL_read(tls, &byte, 1)) <= 0) {
    last = SSL_want_read(tls) ? exchange(tls, connection, deadline) : CLOSED;
  }
  rw_handshake outcome = {.speaks_tls = SSL_get0_peer_certificate(tls) != NULL};
  /* We finish only once the server has proved that its certificate is its own. */
  bool verified =
      SSL_get_verify_mode(tls) == SSL_VERIFY_PEER && SSL_get_finished(tls, &byte, 1) > 0;
  outcome.rejected = verified && result <= 0 && last == CLOSED;
  unsigned long failure = ERR_peek_last_error();
  if (ERR_GET_LIB(failure) == ERR_LIB_SSL && ERR_GET_REASON(failure) > SSL_AD_REASON_OFFSET &&
      ERR_GET_REASON(failure) <= SSL_AD_REASON_OFFSET + UINT8_MAX) {
    outcome.alert = ERR_GET_REASON(failure) - SSL_AD_REASON_OFFSET;
  }
  return outcome;
}

static rw_handshake probe_once(const rw_address *address, const rw_folder *folder,
                               const rw_bundle *bundle) {
  rw_handshake outcome = {0};
  struct sockaddr_storage to;
  socklen_t size = rw_address_to_socket(address, &to);
  int connection = socket(to.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (connection < 0) {
    return outcome;
  }
  SSL_CTX *context = SSL_CTX_new(TLS_client_method());
  SSL *tls = SSL_new(context);
  if (tls != NULL && configure(tls, folder, bundle) &&
      (connect(connection, (struct sockaddr *)&to, size) == 0 || errno == EINPROGRESS)) {
    outcome = run_handshake(tls, connection);
  }
  ERR_clear_error();
  SSL_free(tls);
  SSL_CTX_free(context);
  close(connection);
  return outcome;
}

/* gRPC's server sends no alert, and its close looks like a proxy's, or that of a server that dies.
 * But it rejects every time. */
rw_handshake rw_probe_tls(const rw_address *address, const rw_folder *folder,
                          const rw_bundle *bundle) {
  rw_handshake outcome = probe_once(address, folder, bundle);
  for (int i = 1; i < CLOSES_FOR_REJECTION && outcome.rejected && outcome.alert == 0; i++) {
    outcome = probe_once(address, folder, bundle);
  }
  return outcome;
}
