/* The audit log: JSON lines, rate-limited by tenant, and appended by a thread of its own. */
#pragma once

#include <rankwire/error.h>
#include <stdint.h>

typedef struct rw_audit rw_audit;

/* A tenant has a rate limit for each kind, so that many refusals cannot displace a loss. */
typedef enum rw_audit_kind {
  RW_AUDIT_MEMBERSHIP,
  RW_AUDIT_REFUSAL,
  RW_AUDIT_REMOVAL,
  RW_AUDIT_ACCESS,
  RW_AUDIT_KINDS
} rw_audit_kind;

/* What is NULL or empty is left out of the line. Only `event` and `tenant` must not be NULL. */
typedef struct rw_audit_entry {
  const char *event, *tenant, *job, *worker, *role, *address, *origin, *method, *code, *cause;
  const char *uri, *serial;   /* of the caller's certificate */
  const char *charged_tenant; /* whose rate limit applies, if not that of `tenant` */
} rw_audit_entry;

/* Free it with rw_audit_close, which writes what is queued. */
RW_MUST_USE rw_status rw_audit_open(const char *path, rw_audit **audit, rw_error *error);
void rw_audit_close(rw_audit *audit);

/* These two are safe from any thread, and never wait for the file. */
void rw_audit_record(rw_audit *audit, rw_audit_kind kind, const rw_audit_entry *entry);
uint64_t rw_audit_dropped(const rw_audit *audit);
