/* Identities as certificates spell them: spiffe://<domain>/tenant/<t>/job/<j>/<role> and so on. */
#pragma once

#include <rankwire/identity.h>
#include <stdbool.h>

#include "common/config/job_and_tenant_names.h"

/* The trust domain of the certificates that we issue. */
#define RW_ISSUED_DOMAIN "rankwire"

typedef struct rw_domain {
  char name[RW_MAX_NAME + 1];
} rw_domain;

typedef struct rw_identity_text {
  char text[(2 * RW_MAX_NAME) + 64];
} rw_identity_text;

/* In hexadecimal, as `openssl x509 -serial` prints it. The standard allows 20 bytes. */
typedef struct rw_serial_text {
  char text[68];
} rw_serial_text;

/* Which certificate a caller has shown, for the audit log. Both are empty without TLS. */
typedef struct rw_certificate_id {
  char uri[(3 * RW_MAX_NAME) + 35];
  rw_serial_text serial;
} rw_certificate_id;

/* `uri` need not be terminated. RW_UNAUTHENTICATED if it is no Rankwire identity. */
RW_MUST_USE rw_status rw_identity_parse(const char *uri, size_t size, rw_identity *identity,
                                        rw_error *error);

/* The trust domain of a URI that rw_identity_parse has accepted. */
rw_domain rw_identity_domain(const char *uri);

/* In RW_ISSUED_DOMAIN. */
rw_identity_text rw_identity_uri(const rw_identity *identity);

/* For messages: `a worker of job "train" (tenant "vision")`. */
rw_identity_text rw_identity_describe(const rw_identity *identity);

/* Whether the identity, whatever its role, holds in this job of this tenant. The coordinator and
 * admin roles hold in all. */
bool rw_identity_covers(const rw_identity *identity, const char *tenant, const char *job);

RW_MUST_USE rw_status rw_role_parse(const char *name, rw_role *role, rw_error *error);

/* False for the coordinator and admin roles, which belong to no tenant and no job. */
bool rw_role_has_tenant(rw_role role);
