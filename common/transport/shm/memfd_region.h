/* Anonymous memory that another process of this user on this host can map. It has no name in any
 * file system, so it ends with the last process that holds it. A forked child does not inherit it.
 */
#pragma once

#include <rankwire/error.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "proto/peer.upb.h"

/* Where to find a region while its maker holds it. The nonce proves that it is the one meant, and
 * so that both processes are on one host. */
typedef struct rw_region_name {
  int32_t process;
  int32_t descriptor;
  uint64_t nonce;
} rw_region_name;

rw_region_name rw_region_from_wire(const rankwire_v1_Region *message);
void rw_region_to_wire(const rw_region_name *name, rankwire_v1_Region *message);

typedef struct rw_region {
  uint8_t *memory; /* NULL unless it is open */
  size_t size;
  rw_region_name name; /* in this process */
  struct rw_failed_range *failed;
  LIST_ENTRY(rw_region) regions;
} rw_region;

/* It starts as zeros, and takes memory only where it is touched. Its size never changes. The
 * structure must not move until rw_region_close. */
RW_MUST_USE rw_status rw_region_create(rw_region *region, size_t size, rw_error *error);
/* `name` came from a peer. */
RW_MUST_USE rw_status rw_region_open(rw_region *region, const rw_region_name *name, size_t size,
                                     rw_error *error);
/* Does nothing to one that is not open, or in a forked child. */
void rw_region_close(rw_region *region);

/* Gives up the addresses from `offset` on, a multiple of the page size, which becomes its `size`.
 */
void rw_region_unmap_from(rw_region *region, size_t offset);

/* Gives a range's memory back to the system, in every process. */
void rw_region_discard(const rw_region *region, size_t offset, size_t size);

/* Marks one byte as held, until it is let go, the region is closed or this process ends. */
RW_MUST_USE rw_status rw_region_hold(const rw_region *region, size_t offset, rw_error *error);
void rw_region_let_go(const rw_region *region, size_t offset);

/* Maps a range anew, so that a write changes only this process's copy. The range is held until that
 * has been unmapped, in forked children too. NULL if it cannot be done. */
void *rw_region_map_private(const rw_region *region, size_t offset, size_t size);

/* The rest need a lock of the caller's, which it also holds across a fork. */

/* Maps a range privately in place, where a forked child inherits it, and the peer cannot change it:
 * it is held until the last such mapping has gone, or else copied. If it cannot be mapped, a child
 * that reads it faults. */
void rw_region_make_private(rw_region *region, size_t offset, size_t size);
/* If that fails, the range is held for good. */
void rw_region_make_shared(rw_region *region, size_t offset, size_t size);

/* Whether any of a range is held, other than by this process's rw_region_hold. */
bool rw_region_is_held(const rw_region *region, size_t offset, size_t size);
