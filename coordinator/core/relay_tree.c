/* Chooses each fetcher's source, and those that it may turn to. */
#include "coordinator/core/relay_tree.h"

#include "common/base/assert.h"
#include "common/base/memory.h"

/* A host's link, which all its replicas send through. */
typedef struct rw_relay_host {
  uint32_t replicas;
  uint32_t readers; /* on other hosts */
} rw_relay_host;

enum {
  /* What a hop adds to a transfer, in the time that one piece takes. */
  HOP_COST = 2,
  /* A replica is told of each of its nearest ancestors, and of ever fewer of the others. So every
   * replica is tried by about as many others, and a whole one is not tried by all. */
  NEAR_ANCESTORS = 8,
};

void rw_relay_tree_init(rw_relay_tree *tree, uint64_t size) {
  *tree = (rw_relay_tree){.size = size};
  TAILQ_INIT(&tree->relays);
}

static void set_source(rw_relay *relay, rw_relay *source) {
  if (relay->source != NULL) {
    relay->source->readers--;
    relay->source->uplink->readers -= relay->source->host != relay->host;
  }
  relay->source = source;
  if (source != NULL) {
    source->readers++;
    source->uplink->readers += source->host != relay->host;
  }
}

void rw_relay_add(rw_relay_tree *tree, rw_relay *relay) {
  *relay = (rw_relay){.host = relay->host, .order = ++tree->last_order};
  relay->uplink = rw_map_get(&tree->hosts, RW_ID_KEY(relay->host));
  if (relay->uplink == NULL) {
    relay->uplink = RW_NEW(rw_relay_host);
    rw_map_put(&tree->hosts, RW_ID_KEY(relay->host), relay->uplink);
    tree->host_count++;
  }
  relay->uplink->replicas++;
  tree->fetching++;
  TAILQ_INSERT_TAIL(&tree->relays, relay, relays);
}

void rw_relay_set_whole(rw_relay_tree *tree, rw_relay *relay) {
  RW_ASSERT(!relay->whole);
  set_source(relay, NULL);
  relay->whole = true;
  tree->fetching--;
  tree->whole++;
}

void rw_relay_remove(rw_relay_tree *tree, rw_relay *relay) {
  for (rw_relay *each = TAILQ_FIRST(&tree->relays); each != NULL && relay->readers > 0;
       each = TAILQ_NEXT(each, relays)) {
    if (each->source == relay) {
      set_source(each, relay->source);
    }
  }
  set_source(relay, NULL);
  tree->whole -= relay->whole;
  tree->fetching -= !relay->whole;
  TAILQ_REMOVE(&tree->relays, relay, relays);
  if (--relay->uplink->replicas == 0) {
    rw_map_remove(&tree->hosts, RW_ID_KEY(relay->host));
    free(relay->uplink);
    tree->host_count--;
  }
}

static bool may_read(const rw_relay *relay, const rw_relay *source) {
  return source->whole || source->order < relay->order;
}

/* Its source has been measured before it, or is whole. */
static void measure(rw_relay *relay) {
  const rw_relay *source = relay->source;
  bool relayed = source != NULL && !source->whole;
  relay->depth = relayed ? source->depth : 0;
  relay->share = relayed ? source->share : 1;
  if (source != NULL && source->host != relay->host) {
    relay->depth++;
    relay->share = RW_MAX(relay->share, source->uplink->readers);
  }
}

static bool reads_neighbour(const rw_relay *relay) {
  return relay->source != NULL && relay->source->host == relay->host;
}

/* Whether it is next in line to receive for its host. It is the best there to read from: if either
 * of the two is lost, the other goes on, and no link gets a second reader. */
static bool is_next_receiver(const rw_relay *relay) {
  return reads_neighbour(relay) && !reads_neighbour(relay->source);
}

/* How long `relay` should take from `source`, in the time of one piece on a link of its own. */
static uint64_t estimate(const rw_relay_tree *tree, const rw_relay *relay, const rw_relay *source) {
  if (source->host == relay->host) {
    return !source->whole;
  }
  uint64_t pieces = (tree->size / RW_RELAY_PIECE_SIZE) + 1;
  uint64_t share = RW_MAX(source->share, source->uplink->readers + 1);
  /* If a chain of all would be too long, links will be shared anyway, so a tree is built at once.
   */
  share = HOP_COST * (uint64_t)tree->expected_hosts > pieces ? RW_MAX(share, 2) : share;
  return (HOP_COST * (source->depth + (uint64_t)1)) + (pieces * share) + !is_next_receiver(source);
}

/* Of equals it takes the last, which spares the publisher, and makes one host's workers a chain. */
static rw_relay *choose(rw_relay_tree *tree, const rw_relay *relay) {
  rw_relay *best = NULL;
  uint64_t least = UINT64_MAX;
  TAILQ_EACH (each, &tree->relays, relays) {
    measure(each);
    uint64_t time = estimate(tree, relay, each);
    if (may_read(relay, each) && time <= least) {
      best = each;
      least = time;
    }
  }
  return best;
}

/* A whole replica other than `root`, with the fewest readers. Each caller starts its search at
 * another, so that they do not all get the same. */
static rw_relay *find_other_whole(const rw_relay_tree *tree, const rw_relay *relay,
                                  const rw_relay *root) {
  rw_relay *best = NULL;
  uint64_t least = UINT64_MAX;
  uint64_t index = 0;
  for (rw_relay *each = TAILQ_FIRST(&tree->relays); each != NULL && index < tree->whole;
       each = TAILQ_NEXT(each, relays)) {
    uint64_t place =
        ((uint64_t)each->uplink->readers * tree->whole) + ((index + relay->order) % tree->whole);
    index += each->whole;
    if (each->whole && each != root && place < least) {
      best = each;
      least = place;
    }
  }
  return best;
}

size_t rw_relay_route(rw_relay_tree *tree, rw_relay *relay, rw_relay *wanted,
                      rw_relay *sources[RW_MAX_RELAY_SOURCES]) {
  RW_ASSERT(!relay->whole);
  set_source(relay, NULL);
  set_source(relay, wanted != NULL && may_read(relay, wanted) ? wanted : choose(tree, relay));
  size_t count = 0;
  const rw_relay *last = NULL;
  /* Distances count hosts: a neighbour has no more than the worker that receives for both. */
  size_t distance = 0;
  size_t next = 0;
  for (rw_relay *each = relay->source; each != NULL && count < RW_MAX_RELAY_SOURCES - 1;
       each = each->source) {
    bool receives = !reads_neighbour(each);
    distance += receives;
    if (count == 0 || (receives && distance >= next)) {
      sources[count++] = each;
      next = distance < NEAR_ANCESTORS ? distance + 1 : distance + (distance / 2);
    }
    last = each;
  }
  rw_relay *other = count == 0 ? NULL : find_other_whole(tree, relay, last);
  if (other != NULL && (distance <= NEAR_ANCESTORS || other->uplink->readers == 0)) {
    sources[count++] = other;
  }
  return count;
}
