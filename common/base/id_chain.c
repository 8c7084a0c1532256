/* Doubly linked chains, each found through its last entry. */
#include "common/base/id_chain.h"

#include "common/base/memory.h"

void rw_id_chain_append(rw_id_table *chains, rw_id_chain_entry *added) {
  rw_id_entry *last = rw_id_table_find(chains, added->entry.id);
  if (last != NULL) {
    added->earlier = RW_CONTAINER(last, rw_id_chain_entry, entry);
    added->earlier->later = added;
    rw_id_table_remove(chains, last);
  }
  rw_id_table_insert(chains, &added->entry);
}

rw_id_chain_entry *rw_id_chain_remove(rw_id_table *chains, rw_id_chain_entry *removed) {
  rw_id_chain_entry *earlier = removed->earlier;
  rw_id_chain_entry *later = removed->later;
  removed->earlier = removed->later = NULL;
  if (later != NULL) {
    later->earlier = earlier;
  } else {
    rw_id_table_remove(chains, &removed->entry);
  }
  if (earlier == NULL) {
    return later;
  }
  earlier->later = later;
  if (later == NULL) {
    rw_id_table_insert(chains, &earlier->entry);
  }
  return NULL;
}
