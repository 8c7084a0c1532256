/* The certificates that the other end of a connection has shown. Safe from any thread. */
#pragma once

#include <grpc/grpc.h>
#include <stdbool.h>

#include "common/tls/pem.h"

/* Free with rw_peer_certificates_release. */
typedef struct rw_peer_certificates {
  X509 *leaf;        /* NULL without TLS */
  rw_chain *issuers; /* as they were sent, unverified; a server's start with its leaf */
  bool resumed;      /* the TLS session was resumed, so the issuers were not sent */
} rw_peer_certificates;

rw_peer_certificates rw_peer_certificates_of_call(grpc_call *call);
/* Either text may be NULL. */
rw_peer_certificates rw_peer_certificates_from_pem(const char *leaf, const char *issuers);
void rw_peer_certificates_release(rw_peer_certificates *certificates);

#define RW_NO_EXPIRY ((time_t)INT64_MAX / 2)
