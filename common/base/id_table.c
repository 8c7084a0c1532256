/* The hash function of the tables of calls. Like RW_NEW, they abort if memory runs out. */
#include "common/base/id_table.h"

#include <stdlib.h>

/* Callers choose ids. Address-space randomization keeps them from choosing ones that collide. */
static unsigned long hash(const void *id) {
  return (*(const uint64_t *)id * (((uintptr_t)hash * 0x9e3779b97f4a7c15U) | 1U)) >> 32U;
}

static int differ(const void *a, const void *b) {
  return *(const uint64_t *)a != *(const uint64_t *)b;
}

OPENSSL_LHASH *rw_id_table_create(void) {
  OPENSSL_LHASH *table = OPENSSL_LH_new(hash, differ);
  if (table == NULL) {
    abort();
  }
  OPENSSL_LH_set_down_load(table, 0); /* it never shrinks, only to grow again */
  return table;
}

void rw_id_table_insert(OPENSSL_LHASH *table, uint64_t *id) {
  if (OPENSSL_LH_insert(table, id) == NULL && OPENSSL_LH_error(table) != 0) {
    abort();
  }
}
