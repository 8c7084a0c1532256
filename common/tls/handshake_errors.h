/* Turning gRPC's account of a failed handshake into a cause and a remedy. */
#pragma once

#include "common/tls/certificate_folder.h"

/* Who tried to connect. It has a folder or a bundle, or neither if TLS is off. */
typedef struct rw_dialer {
  const rw_identity *self;
  const rw_folder *folder;
  const rw_bundle *bundle;
  const char *secret_file; /* if the bundle was made from one */
} rw_dialer;

/* As rw_credentials_explain. */
bool rw_handshake_explain(rw_dialer dialer, const char *address, const char *details,
                          rw_error *error);

/* Whether the server took the connection, and any handshake of ours, and never spoke HTTP/2. */
bool rw_handshake_was_dropped(const char *details);
/* As rw_credentials_probe. */
bool rw_handshake_diagnose(rw_dialer dialer, const char *address, const char *details,
                           rw_error *error);
