/* Gives OpenSSL a pre-shared key in the form that it takes: as a session to resume. */
#include "common/transport/bulk/psk.h"

#include <string.h>

#include "common/base/memory.h"

static const size_t read_ahead_size = 256 * RW_KIB;

static SSL_SESSION *session_of(SSL *tls, const rw_psk_handshake *handshake) {
  static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
  if (handshake->read_ahead) {
    SSL_set_read_ahead(tls, 1);
    SSL_set_default_read_buffer_len(tls, read_ahead_size);
  }
  SSL_SESSION *session = SSL_SESSION_new();
  if (session == NULL ||
      !SSL_SESSION_set1_master_key(session, handshake->psk.key, sizeof handshake->psk.key) ||
      !SSL_SESSION_set_cipher(session, SSL_CIPHER_find(tls, aes_128_gcm_sha256)) ||
      !SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
    SSL_SESSION_free(session);
    return NULL;
  }
  return session;
}

static int use_session(SSL *tls, const EVP_MD *digest RW_UNUSED, const unsigned char **identity,
                       size_t *size, SSL_SESSION **session) {
  const rw_psk_handshake *handshake = SSL_get_app_data(tls);
  *identity = handshake->psk.identity;
  *size = sizeof handshake->psk.identity;
  *session = session_of(tls, handshake);
  return *session != NULL;
}

/* Failing ends the handshake at the first unknown identity, before any key exchange. */
static int find_session(SSL *tls, const unsigned char *identity, size_t size,
                        SSL_SESSION **session) {
  rw_psk_handshake *handshake = SSL_get_app_data(tls);
  if (size != sizeof handshake->psk.identity) {
    return 0;
  }
  memcpy(handshake->psk.identity, identity, size);
  *session = handshake->find(handshake) ? session_of(tls, handshake) : NULL;
  return *session != NULL;
}

SSL_CTX *rw_psk_context_create(void) {
  SSL_CTX *context = SSL_CTX_new(TLS_method());
  if (context == NULL || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
      !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
      !SSL_CTX_set_num_tickets(context, 0)) {
    SSL_CTX_free(context);
    return NULL;
  }
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_psk_use_session_callback(context, use_session);
  SSL_CTX_set_psk_find_session_callback(context, find_session);
  return context;
}

SSL *rw_psk_connection_create(SSL_CTX *context, int socket, rw_psk_handshake *handshake) {
  SSL *tls = SSL_new(context);
  if (tls == NULL || !SSL_set_fd(tls, socket) || !SSL_set_app_data(tls, handshake)) {
    SSL_free(tls);
    return NULL;
  }
  if (handshake->find == NULL) {
    /* It trusts no authority, so a server that shows a certificate instead of the key fails. */
    SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
    SSL_set_connect_state(tls);
  } else {
    SSL_set_accept_state(tls);
  }
  return tls;
}
