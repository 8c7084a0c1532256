/* Calls by id: a hash table whose entries lie in the records themselves. rw_map's tree would cost a
 * third of the rate of calls, and an allocation for each entry a tenth. It has no lock. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* RW_CONTAINER finds its record. */
typedef struct rw_id_entry {
  uint64_t id;
  struct rw_id_entry *next;
} rw_id_entry;

/* Start from {0}. Free it, once it is empty, with rw_id_table_free. */
typedef struct rw_id_table {
  rw_id_entry **buckets;
  size_t capacity; /* 0, or a power of two */
  size_t count;
} rw_id_table;

void rw_id_table_free(rw_id_table *table);

/* The entry's id must not be in the table. */
void rw_id_table_insert(rw_id_table *table, rw_id_entry *entry);
void rw_id_table_remove(rw_id_table *table, const rw_id_entry *entry);
/* NULL if there is none. */
rw_id_entry *rw_id_table_find(const rw_id_table *table, uint64_t id);
