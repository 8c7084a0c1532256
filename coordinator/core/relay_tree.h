/* Who takes one version of a snapshot from whom. It has no I/O, lock or clock.
 *
 * A replica reads only from one that is whole or that began before it, so there is no cycle. While
 * it is quicker, each host feeds one other, so that every link carries one copy at once. */
#pragma once

#include <stdbool.h>

#include "common/base/list.h"
#include "common/base/map.h"

enum {
  /* What a relay waits for before it passes anything on. */
  RW_RELAY_PIECE_SIZE = 256 * 1024,
  RW_MAX_RELAY_SOURCES = 20,
};

/* One worker's copy of the version. Embedded in its owner, which sets `host`. */
typedef struct rw_relay {
  uint64_t host; /* the same for workers that can share memory */
  bool whole;
  struct rw_relay *source; /* NULL once it is whole, or while it has none */
  uint32_t readers;

  uint64_t order;
  struct rw_relay_host *uplink;
  /* As of the last choice: the hops from a whole replica, and the most readers that share one. */
  uint32_t depth;
  uint32_t share;
  TAILQ_ENTRY(rw_relay) relays;
} rw_relay;

/* It holds no memory once it is empty. */
typedef struct rw_relay_tree {
  uint64_t size;           /* of the version, in bytes */
  uint32_t expected_hosts; /* the owner may set it, as a guess */
  TAILQ_HEAD(, rw_relay) relays;
  rw_map hosts;
  uint32_t host_count;
  uint64_t last_order;
  uint32_t whole;
  uint32_t fetching;
} rw_relay_tree;

void rw_relay_tree_init(rw_relay_tree *tree, uint64_t size);

/* It starts with no source, and is not whole. */
void rw_relay_add(rw_relay_tree *tree, rw_relay *relay);
void rw_relay_set_whole(rw_relay_tree *tree, rw_relay *relay);
/* Its readers get its source. */
void rw_relay_remove(rw_relay_tree *tree, rw_relay *relay);

/* Gives a replica that is not whole its source: `wanted`, if it may read from that, or else the one
 * from which it should finish first. `wanted` may be NULL.
 *
 * `sources` gets that source, and then others to turn to, the most promising first. Returns their
 * number, which is 0 if there is none. */
size_t rw_relay_route(rw_relay_tree *tree, rw_relay *relay, rw_relay *wanted,
                      rw_relay *sources[RW_MAX_RELAY_SOURCES]);
