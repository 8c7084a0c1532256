/* Who a peer is, according to its certificate. */
#ifndef RANKWIRE_IDENTITY_H
#define RANKWIRE_IDENTITY_H

#include <rankwire/error.h>

/* The longest name of a tenant, job, worker or function, in bytes. */
enum { RW_MAX_NAME = 255 };

typedef enum rw_role {
  RW_ROLE_WORKER = 1,
  RW_ROLE_CLIENT,
  RW_ROLE_OBSERVER,
  RW_ROLE_COORDINATOR,
  RW_ROLE_ADMIN,
} rw_role;

typedef struct rw_identity {
  rw_role role;
  char tenant[RW_MAX_NAME + 1]; /* empty for the coordinator and admin roles */
  char job[RW_MAX_NAME + 1];    /* empty if the certificate holds for every job of the tenant */
} rw_identity;

/* "worker", "client" and so on. Never NULL. */
RW_API const char *rw_role_name(rw_role role);

#endif
