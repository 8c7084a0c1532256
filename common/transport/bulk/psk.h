/* TLS 1.3 with an external pre-shared key and an ephemeral exchange, and no certificate. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct rw_psk {
  uint8_t identity[16]; /* is sent in the clear */
  uint8_t key[32];
} rw_psk;

/* One end of a handshake, which it must outlive. */
typedef struct rw_psk_handshake {
  rw_psk psk; /* a client's own; at a server, what `find` has filled in */
  /* A server's: fills in the key of `psk.identity`, if it knows it. NULL at a client. */
  bool (*find)(struct rw_psk_handshake *handshake);
  /* Whether reads may take more than they need from the socket. A server's `find` sets it. */
  bool read_ahead;
} rw_psk_handshake;

/* These return NULL if memory ran out. */
SSL_CTX *rw_psk_context_create(void);
SSL *rw_psk_connection_create(SSL_CTX *context, int socket, rw_psk_handshake *handshake);
