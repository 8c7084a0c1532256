/* A map from keys of any bytes to pointers, on libc's balanced tree, which no choice of keys can
 * make slow. It has no lock. */
#pragma once

#include <stdint.h>
#include <string.h>

/* Start from {0}, and free it with rw_map_clear. */
typedef struct rw_map {
  void *root;
} rw_map;

typedef struct rw_key {
  const void *data;
  size_t size;
} rw_key;

#define RW_ID_KEY(id) ((rw_key){&(uint64_t){(id)}, sizeof(uint64_t)})
#define RW_TEXT_KEY(text) ((rw_key){(text), strlen(text)})

/* NULL if there is no such key. */
void *rw_map_get(const rw_map *map, rw_key key);
/* Adds or replaces. The key is copied, as by RW_NEW, so the caller bounds its size. */
void rw_map_put(rw_map *map, rw_key key, void *value);
void rw_map_remove(rw_map *map, rw_key key);
/* Does nothing to the values. */
void rw_map_clear(rw_map *map);
