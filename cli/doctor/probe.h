/* Connections made without gRPC, which keeps to itself why one has failed. */
#ifndef RW_CLI_DOCTOR_PROBE_H
#define RW_CLI_DOCTOR_PROBE_H

#include "common/config/settings.h"

/* How long the other side has for each step. */
enum { RW_PROBE_SECONDS = 3 };

/* Returns 0 if something accepts a connection, or else an errno, such as ETIMEDOUT. */
int rw_probe_tcp(const rw_address *address);

typedef struct rw_handshake {
  bool speaks_tls; /* the server has shown a certificate */
  bool rejected;   /* and has then ended the connection, without sending any data */
  int alert;       /* the SSL_AD_ number that it gave as its reason, or 0 */
} rw_handshake;

/* Shows the certificate that `settings` give, if any. It sends no data, so it does not judge the
 * server's. SIGPIPE must be ignored. */
rw_handshake rw_probe_tls(const rw_address *address, const rw_settings *settings);

#endif
