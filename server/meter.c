#include "server/meter.h"

#include <inttypes.h>
#include <rankwire/identity.h>
#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

struct rw_meter {
  atomic_size_t references;
  rw_meter *whole; /* itself, for a tenant's */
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

rw_meter *rw_meter_create(const char *tenant, const rw_quotas *limits) {
  rw_meter *meter = RW_NEW(rw_meter);
  meter->references = 1;
  meter->whole = meter;
  meter->quotas = *limits;
  rw_text_copy(meter->tenant, sizeof meter->tenant, tenant);
  return meter;
}

rw_meter *rw_meter_create_part(rw_meter *whole) {
  rw_meter *part = rw_meter_create(whole->tenant, &whole->quotas);
  part->whole = rw_meter_ref(whole);
  return part;
}

rw_meter *rw_meter_ref(rw_meter *meter) {
  meter->references++;
  return meter;
}

void rw_meter_unref(rw_meter *meter) {
  while (meter != NULL && --meter->references == 0) {
    rw_meter *whole = meter->whole == meter ? NULL : meter->whole;
    free(meter);
    meter = whole;
  }
}

uint64_t rw_meter_used(const rw_meter *meter, rw_quota quota) { return meter->used[quota]; }

uint64_t rw_meter_limit(const rw_meter *meter, rw_quota quota) {
  return meter->quotas.limits[quota];
}

rw_status rw_meter_check(const rw_meter *meter, rw_quota quota, uint64_t more, rw_error *error) {
  uint64_t used = meter->whole->used[quota];
  uint64_t limit = meter->quotas.limits[quota];
  if (more == 0 || (used <= limit && more <= limit - used)) {
    return RW_OK;
  }
  bool shared = meter->quotas.limits[RW_QUOTA_JOBS] != RW_UNLIMITED;
  return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                 "the quota %s of tenant \"%s\" is %" PRIu64 "; it uses %" PRIu64
                 ", and this needs %" PRIu64 " more: %s%s",
                 quotas[quota].name, meter->tenant, limit, used, more, quotas[quota].remedy,
                 shared ? ", or ask the coordinator's operator to raise it" : "");
}

void rw_meter_add(rw_meter *meter, rw_quota quota, int64_t amount) {
  meter->used[quota] += (uint64_t)amount;
  if (meter->whole != meter) {
    meter->whole->used[quota] += (uint64_t)amount;
  }
}

void rw_meter_clear(rw_meter *meter, rw_quota quota) {
  rw_meter_add(meter, quota, -(int64_t)meter->used[quota]);
}

typedef struct hold {
  rw_meter *meter;
  rw_buffer *message;
  int64_t bytes;
} hold;

static void release(void *context) {
  hold *held = context;
  rw_meter_add(held->meter, RW_QUOTA_BYTES_IN_FLIGHT, -held->bytes);
  rw_meter_unref(held->meter);
  rw_buffer_unref(held->message);
  free(held);
}

rw_buffer *rw_meter_hold(rw_meter *meter, rw_buffer *message, size_t bytes) {
  if (rw_meter_limit(meter, RW_QUOTA_BYTES_IN_FLIGHT) == RW_UNLIMITED) {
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
      (hold){rw_meter_ref(meter), rw_buffer_ref(message), (int64_t)(bytes + RW_MESSAGE_FOOTPRINT)};
  rw_meter_add(meter, RW_QUOTA_BYTES_IN_FLIGHT, held->bytes);
  return holder;
}
