/* The coordinator's list of tenants, and the removal of jobs that stay far past a quota. */
#include <string.h>

#include "common/net/descriptor_limit.h"
#include "coordinator/service/coordinator_internal.h"
#include "server/connection_limits.h"

/* A burst of table updates may keep a tenant at 2 to 4 times its bytes in flight for this long. */
static const rw_time burst_time = 2 * RW_SECOND;

static rw_quotas quotas_of(const rw_tenancy *tenancy, const char *name) {
  if (tenancy == NULL) {
    return rw_quotas_of_own_coordinator();
  }
  rw_quotas quotas = tenancy->defaults;
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    if (strcmp(tenancy->tenants[i].name, name) == 0) {
      quotas = tenancy->tenants[i].quotas;
    }
  }
  int capacity = tenancy->connections > 0 ? tenancy->connections : rw_descriptors_for_connections();
  uint64_t *connections = &quotas.limits[RW_QUOTA_CONNECTIONS];
  *connections = RW_MIN(*connections, (uint64_t)rw_connections_of_tenant(capacity));
  return quotas;
}

rw_tenant *rw_tenant_of(rw_coordinator *coordinator, const char *name) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_tenant *next = TAILQ_FIRST(&coordinator->tenants);
  while (next != NULL && strcmp(next->name, name) < 0) {
    next = TAILQ_NEXT(next, tenants);
  }
  if (next != NULL && strcmp(next->name, name) == 0) {
    return next;
  }
  rw_tenant *tenant = RW_NEW(rw_tenant);
  rw_quotas quotas = quotas_of(coordinator->tenancy, name);
  rw_text_copy(tenant->name, sizeof tenant->name, name);
  tenant->usage = rw_usage_create(name, &quotas);
  if (coordinator->failover != NULL) {
    rw_usage_share_etcd_budget(tenant->usage, coordinator->failover->etcd_budget);
  }
  TAILQ_INIT(&tenant->jobs);
  TAILQ_INIT(&tenant->backlog);
  if (next == NULL) {
    TAILQ_INSERT_TAIL(&coordinator->tenants, tenant, tenants);
  } else {
    TAILQ_INSERT_BEFORE(next, tenant, tenants);
  }
  return tenant;
}

/* Requests are refused at the quota. But each refusal, like each table update, is one more message
 * for a worker that reads none. */
void rw_tenant_enforce(rw_tenant *tenant) {
  uint64_t limit = rw_usage_limit(tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT);
  uint64_t in_flight = rw_usage_used(tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT);
  if (in_flight / 2 <= limit) {
    tenant->within_bounds_at = rw_now();
  }
  if (in_flight / 4 <= limit && rw_now() - tenant->within_bounds_at < burst_time) {
    return;
  }
  rw_job_driver *worst = NULL;
  uint64_t most = 0;
  uint64_t total = 0; /* without that of jobs which are gone, and whose streams are closing */
  TAILQ_EACH (each, &tenant->jobs, jobs) {
    uint64_t used = rw_usage_used(each->usage, RW_QUOTA_BYTES_IN_FLIGHT);
    total += used;
    worst = used > most ? each : worst;
    most = RW_MAX(most, used);
  }
  rw_error reason;
  if (total > limit &&
      rw_usage_check(tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, 1, &reason) != RW_OK) {
    rw_error_prefix(&reason, "the job was removed, since its workers do not read their answers");
    rw_job_driver_remove(worst, NULL, &reason);
  }
}
