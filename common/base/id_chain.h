/* Records that share an id, linked in the order in which they came. A table holds the last of each
 * id, so a chain needs no memory of its own. It has no lock. */
#pragma once

#include "common/base/id_table.h"

/* RW_CONTAINER finds its record. */
typedef struct rw_id_chain_entry {
  rw_id_entry entry;
  struct rw_id_chain_entry *earlier;
  struct rw_id_chain_entry *later;
} rw_id_chain_entry;

/* The entry has its id, and is in no chain. */
void rw_id_chain_append(rw_id_table *chains, rw_id_chain_entry *added);
/* Returns the entry that this makes the first of its chain; or NULL. */
rw_id_chain_entry *rw_id_chain_remove(rw_id_table *chains, rw_id_chain_entry *removed);
