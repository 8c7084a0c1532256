/* A hash table with chains, which doubles when it is full. Like RW_NEW, it aborts without memory.
 */
#include "common/base/id_table.h"

#include "common/base/assert.h"
#include "common/base/memory.h"

/* The link that points to the entry of `id`, or else the one that ends its chain. Callers choose
 * ids, and address-space randomization keeps them from choosing ones that collide. */
static rw_id_entry **link_to(const rw_id_table *table, uint64_t id) {
  uint64_t hash = id * (((uintptr_t)link_to * 0x9e3779b97f4a7c15U) | 1U);
  rw_id_entry **link = &table->buckets[hash >> (unsigned)(64 - __builtin_ctzl(table->capacity))];
  while (*link != NULL && (*link)->id != id) {
    link = &(*link)->next;
  }
  return link;
}

static void append(const rw_id_table *table, rw_id_entry *entry) {
  rw_id_entry **end = link_to(table, entry->id);
  RW_ASSERT(*end == NULL);
  entry->next = NULL;
  *end = entry;
}

static void grow(rw_id_table *table) {
  rw_id_table old = *table;
  table->capacity = RW_MAX(2 * old.capacity, (size_t)16);
  table->buckets = (rw_id_entry **)gpr_zalloc(table->capacity * sizeof(rw_id_entry *));
  for (size_t i = 0; i < old.capacity; i++) {
    RW_EACH_SAFE (entry, old.buckets[i], entry->next) {
      append(table, entry);
    }
  }
  free((void *)old.buckets);
}

void rw_id_table_free(rw_id_table *table) {
  RW_ASSERT(table->count == 0);
  free((void *)table->buckets);
}

void rw_id_table_insert(rw_id_table *table, rw_id_entry *entry) {
  if (table->count++ == table->capacity) {
    grow(table);
  }
  append(table, entry);
}

void rw_id_table_remove(rw_id_table *table, const rw_id_entry *entry) {
  *link_to(table, entry->id) = entry->next;
  table->count--;
}

rw_id_entry *rw_id_table_find(const rw_id_table *table, uint64_t id) {
  return table->count == 0 ? NULL : *link_to(table, id);
}
