/* A client's check of a server: by the identity in its certificate, not by a host name. */
#ifndef RW_COMMON_TRUST_VERIFIER_H
#define RW_COMMON_TRUST_VERIFIER_H

#include "common/trust/credentials.h"

/* A refusal comes back inside gRPC's details of the failed connection, between these two. No
 * identity can hold the second. */
#define RW_VERDICT_START "rankwire<<"
#define RW_VERDICT_END ">>"

/* Copies `self`. Free with grpc_tls_certificate_verifier_release. */
grpc_tls_certificate_verifier *rw_verifier_create(const rw_identity *self,
                                                  rw_expected_server expected);

#endif
