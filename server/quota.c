/* Counts what each job and tenant uses, and checks it against the quotas. */
#include "server/quota.h"

#include <inttypes.h>
#include <rankwire/identity.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/base/assert.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

struct rw_usage {
  atomic_size_t references;
  rw_usage *parent;      /* itself, for a tenant's */
  rw_usage *etcd_budget; /* of a tenant, if the coordinator has etcd */
  uint64_t etcd_quota;   /* of the etcd budget itself */
  char tenant[RW_MAX_NAME + 1];
  rw_quotas quotas;
  _Atomic uint64_t used[RW_QUOTAS];
};

static const struct {
  const char *name;
  uint64_t limit;
  const char *remedy;
} quotas[RW_QUOTAS] = {
    [RW_QUOTA_JOBS] = {"jobs", 64, "end a job"},
    [RW_QUOTA_WORKERS] = {"workers", 4096, "end a job, or start a smaller one"},
    [RW_QUOTA_STORE_BYTES] = {"store_bytes", 256 * RW_MIB, "delete keys, or store less"},
    [RW_QUOTA_WAITING_REQUESTS] = {"waiting_requests", 16384, "wait for fewer things at once"},
    [RW_QUOTA_BYTES_IN_FLIGHT] = {"bytes_in_flight", 512 * RW_MIB, "send or fetch less at once"},
    [RW_QUOTA_OPEN_CALLS] = {"open_calls", 10000, "keep fewer calls open"},
    /* The coordinator lowers it to a share of its own. */
    [RW_QUOTA_CONNECTIONS] = {"connections", INT32_MAX, "end a job, or keep fewer calls open"},
};

const char *rw_quota_name(rw_quota quota) { return quotas[quota].name; }

rw_quotas rw_quotas_default(void) {
  rw_quotas defaults;
  for (size_t quota = 0; quota < RW_QUOTAS; quota++) {
    defaults.limits[quota] = quotas[quota].limit;
  }
  return defaults;
}

rw_quotas rw_quotas_of_own_coordinator(void) {
  rw_quotas own;
  for (size_t quota = 0; quota < RW_QUOTAS; quota++) {
    own.limits[quota] = quota == RW_QUOTA_STORE_BYTES ? 8 * RW_GIB : RW_UNLIMITED;
  }
  return own;
}

rw_usage *rw_usage_create(const char *tenant, const rw_quotas *limits) {
  rw_usage *usage = RW_NEW(rw_usage);
  usage->references = 1;
  usage->parent = usage;
  usage->quotas = *limits;
  rw_text_copy(usage->tenant, sizeof usage->tenant, tenant);
  return usage;
}

rw_usage *rw_usage_create_child(rw_usage *parent) {
  rw_usage *child = rw_usage_create(parent->tenant, &parent->quotas);
  child->parent = rw_usage_ref(parent);
  return child;
}

/* The quotas whose bytes are in etcd, which holds up to 2.5 times as much during a rewrite. */
static const rw_quota stored[] = {RW_QUOTA_STORE_BYTES, RW_QUOTA_BYTES_IN_FLIGHT};

rw_usage *rw_usage_create_etcd_budget(uint64_t etcd_quota) {
  rw_quotas limits = rw_quotas_of_own_coordinator();
  for (size_t i = 0; i < RW_COUNT(stored); i++) {
    /* Together they must also fit in one protobuf message. */
    limits.limits[stored[i]] = RW_MIN(etcd_quota / 6, 768 * RW_MIB);
  }
  rw_usage *etcd_budget = rw_usage_create("", &limits);
  etcd_budget->etcd_quota = etcd_quota;
  return etcd_budget;
}

void rw_usage_share_etcd_budget(rw_usage *tenant, rw_usage *etcd_budget) {
  tenant->etcd_budget = rw_usage_ref(etcd_budget);
  for (size_t i = 0; i < RW_COUNT(stored); i++) {
    uint64_t *limit = &tenant->quotas.limits[stored[i]];
    *limit = RW_MIN(*limit, etcd_budget->quotas.limits[stored[i]] / 2);
  }
}

rw_usage *rw_usage_ref(rw_usage *usage) {
  usage->references++;
  return usage;
}

void rw_usage_unref(rw_usage *usage) {
  while (usage != NULL && --usage->references == 0) {
    rw_usage *above = usage->parent == usage ? usage->etcd_budget : usage->parent;
    free(usage);
    usage = above;
  }
}

const char *rw_usage_tenant(const rw_usage *usage) { return usage->tenant; }

uint64_t rw_usage_used(const rw_usage *usage, rw_quota quota) { return usage->used[quota]; }

uint64_t rw_usage_limit(const rw_usage *usage, rw_quota quota) {
  return usage->quotas.limits[quota];
}

static bool has_room(uint64_t used, uint64_t limit, uint64_t more) {
  return more == 0 || (used <= limit && more <= limit - used);
}

/* It does not say what the other tenants use. */
static rw_status check_etcd_budget(const rw_usage *etcd_budget, rw_quota quota, uint64_t more,
                                   rw_error *error) {
  if (etcd_budget == NULL ||
      has_room(etcd_budget->used[quota], etcd_budget->quotas.limits[quota], more)) {
    return RW_OK;
  }
  return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                 "etcd's database is limited to %" PRIu64
                 " bytes (etcd_quota), which leaves %" PRIu64
                 " for the %s of all tenants, and %" PRIu64
                 " more do not fit: %s, or ask the coordinator's operator to raise it",
                 etcd_budget->etcd_quota, etcd_budget->quotas.limits[quota], quotas[quota].name,
                 more, quotas[quota].remedy);
}

static rw_status check_own(const rw_usage *usage, rw_quota quota, uint64_t more, rw_error *error) {
  uint64_t used = usage->parent->used[quota];
  uint64_t limit = usage->quotas.limits[quota];
  const rw_usage *etcd_budget = usage->parent->etcd_budget;
  if (has_room(used, limit, more)) {
    return RW_OK;
  }
  char cap[96] = "";
  if (etcd_budget != NULL && limit == etcd_budget->quotas.limits[quota] / 2) {
    (void)snprintf(cap, sizeof cap, ", its share of etcd's database of %" PRIu64 " (etcd_quota)",
                   etcd_budget->etcd_quota);
  }
  bool shared = usage->quotas.limits[RW_QUOTA_JOBS] != RW_UNLIMITED;
  return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                 "the quota %s of tenant \"%s\" is %" PRIu64 "%s; it uses %" PRIu64
                 ", and this needs %" PRIu64 " more: %s%s",
                 quotas[quota].name, usage->tenant, limit, cap, used, more, quotas[quota].remedy,
                 shared ? ", or ask the coordinator's operator to raise it" : "");
}

rw_status rw_usage_check(const rw_usage *usage, rw_quota quota, uint64_t more, rw_error *error) {
  const rw_usage *etcd_budget = usage->parent->etcd_budget;
  /* A pop is never refused, so a tenant could move any amount through its store into flight. */
  if (etcd_budget != NULL && quota == RW_QUOTA_STORE_BYTES && more > 0) {
    RW_TRY(check_own(usage, RW_QUOTA_BYTES_IN_FLIGHT, 1, error));
  }
  RW_TRY(check_own(usage, quota, more, error));
  return check_etcd_budget(etcd_budget, quota, more, error);
}

void rw_usage_add(rw_usage *usage, rw_quota quota, int64_t amount) {
  if (usage->parent != usage) {
    usage->used[quota] += (uint64_t)amount;
  }
  uint64_t before = atomic_fetch_add(&usage->parent->used[quota], (uint64_t)amount);
  RW_ASSERT(amount >= 0 || before >= (uint64_t)-amount);
  if (usage->parent->etcd_budget != NULL) {
    /* What a tenant uses beyond its limit must not take the others' room. */
    uint64_t limit = usage->quotas.limits[quota];
    usage->parent->etcd_budget->used[quota] +=
        RW_MIN(before + (uint64_t)amount, limit) - RW_MIN(before, limit);
  }
}

void rw_usage_clear(rw_usage *usage, rw_quota quota) {
  rw_usage_add(usage, quota, -(int64_t)usage->used[quota]);
}

typedef struct hold {
  rw_usage *usage;
  rw_buffer *message;
  int64_t bytes;
} hold;

static void release(void *context) {
  hold *held = context;
  rw_usage_add(held->usage, RW_QUOTA_BYTES_IN_FLIGHT, -held->bytes);
  rw_usage_unref(held->usage);
  rw_buffer_unref(held->message);
  free(held);
}

rw_buffer *rw_usage_hold(rw_usage *usage, rw_buffer *message, size_t bytes) {
  if (message == NULL || rw_usage_limit(usage, RW_QUOTA_BYTES_IN_FLIGHT) == RW_UNLIMITED) {
    return rw_buffer_ref(message);
  }
  hold *held = RW_NEW(hold);
  rw_bytes segments[] = {rw_buffer_segment(message, 0), rw_buffer_segment(message, 1)};
  rw_buffer *holder =
      rw_buffer_wrap(segments, RW_MIN(rw_buffer_count(message), RW_COUNT(segments)), release, held);
  if (holder == NULL) {
    free(held);
    return rw_buffer_ref(message);
  }
  *held =
      (hold){rw_usage_ref(usage), rw_buffer_ref(message), (int64_t)(bytes + RW_MESSAGE_FOOTPRINT)};
  rw_usage_add(usage, RW_QUOTA_BYTES_IN_FLIGHT, held->bytes);
  return holder;
}
