/* A client's check of a server: by the identity in its certificate, not by a host name. */
#pragma once

#include "common/tls/chain.h"
#include "common/tls/credentials.h"

/* gRPC's details of the failed connection carry the reason for a rejection between these two: the
 * URI of a server that is not the one expected, why its chain is refused, or nothing if the
 * server has no identity. None of them can hold the second. */
#define RW_REJECTION_START "rankwire<<"
#define RW_REJECTION_END ">>"

/* Copies `self` and `domains`, and takes a reference to `trust`. Free with
 * grpc_tls_certificate_verifier_release. */
grpc_tls_certificate_verifier *rw_verifier_create(const rw_identity *self,
                                                  const rw_accepted_domains *domains,
                                                  rw_trust *trust, rw_expected_server expected);
