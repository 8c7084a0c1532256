/* What a tenant uses of a coordinator, against its quotas. Safe from any thread. */
#pragma once

#include <rankwire/buffer.h>
#include <stdbool.h>

typedef enum rw_quota {
  RW_QUOTA_JOBS,
  RW_QUOTA_WORKERS,
  RW_QUOTA_STORE_BYTES,
  RW_QUOTA_WAITING_REQUESTS,
  RW_QUOTA_BYTES_IN_FLIGHT,
  RW_QUOTA_OPEN_CALLS,
  RW_QUOTA_CONNECTIONS,
  RW_QUOTAS,
} rw_quota;

#define RW_UNLIMITED UINT64_MAX

typedef struct rw_quotas {
  uint64_t limits[RW_QUOTAS];
} rw_quotas;

/* "jobs", "store_bytes" and so on. */
const char *rw_quota_name(rw_quota quota);

/* Those of a tenant of a standalone coordinator, and those of a job that has one to itself. */
rw_quotas rw_quotas_default(void);
rw_quotas rw_quotas_of_own_coordinator(void);

typedef struct rw_usage rw_usage;

/* Each gives a reference. A child, such as a job's, also counts in its parent, whose limits hold.
 */
rw_usage *rw_usage_create(const char *tenant, const rw_quotas *limits);
rw_usage *rw_usage_create_child(rw_usage *parent);
/* The room that all tenants share in an etcd with this limit on its database. */
rw_usage *rw_usage_create_etcd_budget(uint64_t etcd_quota);
/* Call it before anything is charged to `tenant`, which then gets half of that room at most. */
void rw_usage_share_etcd_budget(rw_usage *tenant, rw_usage *etcd_budget);

rw_usage *rw_usage_ref(rw_usage *usage);
void rw_usage_unref(rw_usage *usage);

const char *rw_usage_tenant(const rw_usage *usage);
uint64_t rw_usage_used(const rw_usage *usage, rw_quota quota);
uint64_t rw_usage_limit(const rw_usage *usage, rw_quota quota);

/* RW_RESOURCE_EXHAUSTED, naming the quota, unless there is room for `more`. */
RW_MUST_USE rw_status rw_usage_check(const rw_usage *usage, rw_quota quota, uint64_t more,
                                     rw_error *error);
void rw_usage_add(rw_usage *usage, rw_quota quota, int64_t amount);
/* Gives back all that `usage` is charged of `quota`. */
void rw_usage_clear(rw_usage *usage, rw_quota quota);

/* About what one message or waiting request takes, beside its bytes. */
enum { RW_MESSAGE_FOOTPRINT = 768 };

/* A reference to the contents of `message`, which has two segments at most. While it lasts, `bytes`
 * and the footprint are in flight. */
rw_buffer *rw_usage_hold(rw_usage *usage, rw_buffer *message, size_t bytes);
