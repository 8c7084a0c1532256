/* Identities as certificates spell them: spiffe://<domain>/tenant/<t>/job/<j>/<role> and kin. */
#ifndef RW_COMMON_TRUST_IDENTITY_H
#define RW_COMMON_TRUST_IDENTITY_H

#include <rankwire/identity.h>
#include <stdbool.h>

typedef struct rw_identity_text {
  char text[(2 * RW_MAX_NAME) + 64];
} rw_identity_text;

/* `uri` need not be terminated. RW_UNAUTHENTICATED if it is no Rankwire identity. */
RW_MUST_USE rw_status rw_identity_parse(const char *uri, size_t size, rw_identity *identity,
                                        rw_error *error);
rw_identity_text rw_identity_uri(const rw_identity *identity);

/* For messages: `a worker of job "train" (tenant "vision")`. */
rw_identity_text rw_identity_describe(const rw_identity *identity);

/* Whether the identity, whatever its role, holds in this job of this tenant. The coordinator and
 * admin roles hold in all. */
bool rw_identity_covers(const rw_identity *identity, const char *tenant, const char *job);

/* Checks the name of a `what` ("job", "tenant"): 1 to 255 of A-Z a-z 0-9 . _ -, and not "." or
 * "..". */
RW_MUST_USE rw_status rw_scope_check(const char *what, const char *name, rw_error *error);

RW_MUST_USE rw_status rw_role_parse(const char *name, rw_role *role, rw_error *error);

#endif
