/* A bounded set of records, indexed by tenant and name. */
#include "common/telemetry/metric_registry.h"

#include <string.h>

#include "common/base/assert.h"
#include "common/base/memory.h"
#include "common/base/text.h"

void rw_registry_init(rw_registry *registry, size_t record_size, size_t limit) {
  *registry = (rw_registry){.record_size = record_size, .limit = limit};
  registry->records = (void **)gpr_zalloc((limit + 1) * sizeof(void *));
}

void rw_registry_free(rw_registry *registry) {
  for (size_t i = 0; i < registry->count; i++) {
    free(registry->records[i]);
  }
  free((void *)registry->records);
  rw_map_clear(&registry->index);
}

static rw_record *append(rw_registry *registry, const char *tenant, const char *name) {
  RW_ASSERT(registry->count <= registry->limit);
  rw_record *record = gpr_zalloc(registry->record_size);
  rw_text_copy(record->tenant, sizeof record->tenant, tenant);
  rw_text_copy(record->name, sizeof record->name, name);
  registry->records[registry->count++] = record;
  return record;
}

void *rw_registry_get(rw_registry *registry, const char *tenant, const char *name) {
  char names[sizeof(rw_record)];
  char *end = mempcpy(names, tenant, strnlen(tenant, RW_MAX_NAME));
  *end++ = '\0';
  end = mempcpy(end, name, strnlen(name, RW_MAX_NAME));
  rw_key key = {names, (size_t)(end - names)};
  rw_record *record = rw_map_get(&registry->index, key);
  if (record != NULL) {
    return record;
  }
  if (registry->count >= registry->limit) {
    return registry->count > registry->limit ? registry->records[registry->limit]
                                             : append(registry, RW_OTHERS, RW_OTHERS);
  }
  record = append(registry, tenant, name);
  rw_map_put(&registry->index, key, record);
  return record;
}
