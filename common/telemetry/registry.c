#include "common/telemetry/registry.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

void rw_roster_init(rw_roster *roster, size_t record_size, size_t limit) {
  *roster = (rw_roster){.arena = upb_Arena_New(), .record_size = record_size, .limit = limit};
  roster->records = (void **)gpr_zalloc((limit + 1) * sizeof(void *));
  (void)upb_strtable_init(&roster->index, 8, roster->arena);
}

void rw_roster_free(rw_roster *roster) {
  for (size_t i = 0; i < roster->count; i++) {
    free(roster->records[i]);
  }
  free((void *)roster->records);
  upb_Arena_Free(roster->arena);
}

static rw_record *append(rw_roster *roster, const char *tenant, const char *name) {
  rw_record *record = gpr_zalloc(roster->record_size);
  rw_text_copy(record->tenant, sizeof record->tenant, tenant);
  rw_text_copy(record->name, sizeof record->name, name);
  roster->records[roster->count++] = record;
  return record;
}

void *rw_roster_get(rw_roster *roster, const char *tenant, const char *name) {
  char key[sizeof(rw_record)];
  char *end = mempcpy(key, tenant, strnlen(tenant, RW_MAX_NAME));
  *end++ = '\0';
  end = mempcpy(end, name, strnlen(name, RW_MAX_NAME));
  size_t size = (size_t)(end - key);
  upb_value found;
  if (upb_strtable_lookup2(&roster->index, key, size, &found)) {
    return upb_value_getptr(found);
  }
  if (roster->count >= roster->limit) {
    return roster->count > roster->limit ? roster->records[roster->limit]
                                         : append(roster, RW_OTHERS, RW_OTHERS);
  }
  rw_record *record = append(roster, tenant, name);
  (void)upb_strtable_insert(&roster->index, key, size, upb_value_ptr(record), roster->arena);
  return record;
}
