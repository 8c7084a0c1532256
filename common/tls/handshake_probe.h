/* A handshake made without gRPC, which does not report why a server closed a connection. */
#pragma once

#include "common/net/address.h"
#include "common/tls/certificate_folder.h"

typedef struct rw_handshake {
  bool speaks_tls; /* the server has shown a certificate */
  bool rejected;   /* it proved to be of our authority, and then closed without any data */
  int alert;       /* the SSL_AD_ number that it gave as its reason, or 0 */
} rw_handshake;

/* Shows the certificate of `folder`, else that of `bundle`, else none; and only to a server of
 * their authority. It sends no data. A rejection is an alert, or an orderly close in each of three
 * handshakes, and never a reset. Each handshake blocks for a second at most. */
rw_handshake rw_probe_tls(const rw_address *address, const rw_folder *folder,
                          const rw_bundle *bundle);
