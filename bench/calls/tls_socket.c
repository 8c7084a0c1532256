/* The floor for encrypted payloads: OpenSSL on a socket, with nothing above it. */
#include "bench/calls/tls_socket.h"

#include <stdio.h>
#include <string.h>

#include "bench/calls/workload.h"

enum { READ_AHEAD = 256 << 10, WRITE_BUFFER = 128 << 10, KEY_BYTES = 32 };

/* Both ends are this program, on a connection that it made to itself, so the key is no secret. */
static unsigned server_key(SSL *tls, const char *identity, unsigned char *key, unsigned room) {
  (void)tls;
  (void)identity;
  bench_require(room >= KEY_BYTES, "no room for the key");
  memset(key, 1, KEY_BYTES);
  return KEY_BYTES;
}

static unsigned client_key(SSL *tls, const char *hint, char *identity, unsigned identity_room,
                           unsigned char *key, unsigned room) {
  (void)hint;
  (void)snprintf(identity, identity_room, "floor");
  return server_key(tls, identity, key, room);
}

static SSL *new_tls(void) {
  SSL_CTX *context = SSL_CTX_new(TLS_method());
  bench_require(context != NULL && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1,
                "OpenSSL lacks TLS 1.3 with AES-128-GCM");
  SSL_CTX_set_psk_client_callback(context, client_key);
  SSL_CTX_set_psk_server_callback(context, server_key);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD);
  SSL *tls = SSL_new(context);
  SSL_CTX_free(context);
  return tls;
}

SSL *tls_socket_open(int fd, bool server) {
  SSL *tls = new_tls();
  BIO *in = BIO_new_socket(fd, BIO_NOCLOSE);
  BIO *out = BIO_new_socket(fd, BIO_NOCLOSE);
  BIO *buffer = BIO_new(BIO_f_buffer());
  bench_require(tls != NULL && in != NULL && out != NULL && buffer != NULL &&
                    BIO_set_write_buffer_size(buffer, WRITE_BUFFER) == 1,
                "out of memory");
  SSL_set_bio(tls, in, BIO_push(buffer, out));
  bench_require((server ? SSL_accept(tls) : SSL_connect(tls)) == 1, "the TLS handshake failed");
  return tls;
}

void tls_socket_send(SSL *tls, const void *data, size_t size) {
  size_t sent = 0;
  bench_require(SSL_write_ex(tls, data, size, &sent) == 1 && BIO_flush(SSL_get_wbio(tls)) == 1,
                "cannot send");
}

bool tls_socket_receive(SSL *tls, void *data, size_t size) {
  for (size_t done = 0, got = 0; done < size; done += got) {
    if (SSL_read_ex(tls, (char *)data + done, size - done, &got) != 1) {
      return false;
    }
  }
  return true;
}
