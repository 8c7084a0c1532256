/* rw_map, on tsearch. */
#include "common/base/map.h"

#include <search.h>

#include "common/base/memory.h"

/* The tree's comparisons see only `key`. */
typedef struct map_entry {
  rw_key key;
  void *value;
  char bytes[];
} map_entry;

static int compare(const void *left, const void *right) {
  const rw_key *a = left;
  const rw_key *b = right;
  if (a->size != b->size) {
    return a->size < b->size ? -1 : 1;
  }
  return a->size == 0 ? 0 : memcmp(a->data, b->data, a->size);
}

static map_entry *find(const rw_map *map, rw_key key) {
  map_entry **found = (map_entry **)tfind(&key, &map->root, compare);
  return found == NULL ? NULL : *found;
}

void *rw_map_get(const rw_map *map, rw_key key) {
  const map_entry *found = find(map, key);
  return found == NULL ? NULL : found->value;
}

void rw_map_put(rw_map *map, rw_key key, void *value) {
  map_entry *added = gpr_malloc(sizeof *added + key.size);
  *added = (map_entry){{added->bytes, key.size}, value};
  memcpy(added->bytes, key.data, key.size);
  map_entry **place = (map_entry **)tsearch(added, &map->root, compare);
  if (place == NULL) {
    abort(); /* as RW_NEW does */
  }
  if (*place != added) {
    (*place)->value = value;
    free(added);
  }
}

void rw_map_remove(rw_map *map, rw_key key) {
  map_entry *found = find(map, key);
  if (found != NULL) {
    tdelete(&key, &map->root, compare);
    free(found);
  }
}

void rw_map_clear(rw_map *map) {
  tdestroy(map->root, free);
  map->root = NULL;
}
