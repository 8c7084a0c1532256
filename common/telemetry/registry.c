#include "common/telemetry/registry.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

void rw_registry_init(rw_registry *registry, size_t record_size, size_t limit) {
  *registry = (rw_registry){.arena = upb_Arena_New(), .record_size = record_size, .limit = limit};
  registry->records = (void **)gpr_zalloc((limit + 1) * sizeof(void *));
  (void)upb_strtable_init(&registry->index, 8, registry->arena);
}

void rw_registry_free(rw_registry *registry) {
  for (size_t i = 0; i < registry->count; i++) {
    free(registry->records[i]);
  }
  free((void *)registry->records);
  upb_Arena_Free(registry->arena);
}

static rw_record *append(rw_registry *registry, const char *tenant, const char *name) {
  rw_record *record = gpr_zalloc(registry->record_size);
  rw_text_copy(record->tenant, sizeof record->tenant, tenant);
  rw_text_copy(record->name, sizeof record->name, name);
  registry->records[registry->count++] = record;
  return record;
}

void *rw_registry_get(rw_registry *registry, const char *tenant, const char *name) {
  char key[sizeof(rw_record)];
  char *end = mempcpy(key, tenant, strnlen(tenant, RW_MAX_NAME));
  *end++ = '\0';
  end = mempcpy(end, name, strnlen(name, RW_MAX_NAME));
  size_t size = (size_t)(end - key);
  upb_value found;
  if (upb_strtable_lookup2(&registry->index, key, size, &found)) {
    return upb_value_getptr(found);
  }
  if (registry->count >= registry->limit) {
    return registry->count > registry->limit ? registry->records[registry->limit]
                                             : append(registry, RW_OTHERS, RW_OTHERS);
  }
  rw_record *record = append(registry, tenant, name);
  (void)upb_strtable_insert(&registry->index, key, size, upb_value_ptr(record), registry->arena);
  return record;
}
