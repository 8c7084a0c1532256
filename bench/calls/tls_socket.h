/* OpenSSL on a blocking socket, tuned for bulk data: TLS 1.3 with AES-128-GCM, 256 KiB of
 * read-ahead and a write buffer of 128 KiB. A function that fails ends the process. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>

/* Makes the handshake. Free the result with SSL_free, which leaves `fd` open. */
SSL *tls_socket_open(int fd, bool server);
void tls_socket_send(SSL *tls, const void *data, size_t size);
/* Returns false if the connection ends first. */
bool tls_socket_receive(SSL *tls, void *data, size_t size);
