/* Records that are found by name, made on first use and never removed. Not thread-safe. */
#pragma once

#include <rankwire/identity.h>

#include "common/base/map.h"

/* Both names of the overflow record, which all keys past the limit share. No tenant has it. */
#define RW_OTHERS "(other)"

enum { RW_MAX_TENANT_RECORDS = 1024 };

/* The first member of each record. */
typedef struct rw_record {
  char tenant[RW_MAX_NAME + 1];
  char name[RW_MAX_NAME + 1];
} rw_record;

typedef struct rw_registry {
  rw_map index;
  size_t record_size;
  size_t limit;
  size_t count;
  void **records; /* oldest first; neither the array nor a record ever moves */
} rw_registry;

void rw_registry_init(rw_registry *registry, size_t record_size, size_t limit);
void rw_registry_free(rw_registry *registry);

/* Never NULL. A new record is zero but for its names. */
void *rw_registry_get(rw_registry *registry, const char *tenant, const char *name);
