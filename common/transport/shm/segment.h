/* The shared memory of one connection. In each direction it has a FIFO for frames, and a payload
 * arena in which the sender puts large payloads for the receiver to use in place. */
#pragma once

#include <rankwire/buffer.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/transport/shm/memfd_region.h"

enum { RW_FIFO_SIZE = 512 * 1024, RW_SHM_SLOTS = 256, RW_PAGE = 64 * 1024 };
#define RW_SHM_ARENA_SIZE (4 * RW_GIB)

/* One direction, as both processes see it. The counts only grow. A writer moves `written` after it
 * has copied, so one that dies on the way has sent nothing. */
typedef struct rw_shm_direction {
  _Alignas(128) _Atomic uint64_t written;
  _Alignas(128) _Atomic uint64_t read;
  _Atomic uint32_t writer_waits;
  _Alignas(128) _Atomic uint8_t lent[RW_SHM_SLOTS]; /* set by the sender, cleared by the receiver */
  _Atomic uint64_t borrowed; /* the bytes of all that the receiver has taken */
  _Alignas(4096) uint8_t fifo[RW_FIFO_SIZE];
} rw_shm_direction;

typedef struct rw_shm_layout {
  rw_region_name server_doorbell;
  rw_shm_direction directions[2]; /* the caller's, and the server's */
} rw_shm_layout;

/* A block in our payload arena. */
typedef struct rw_block {
  struct rw_shm_segment *segment;
  size_t offset;
  size_t size;  /* 0 for a slot that is not in use */
  bool staged;  /* a buffer of ours refers to it, or it is being discarded */
  rw_time used; /* when it was last seen to be needed */
} rw_block;

/* Its payloads keep it alive after the connection. */
typedef struct rw_shm_segment {
  rw_region region;
  rw_shm_layout *memory;
  rw_shm_direction *out;
  rw_shm_direction *in;
  size_t out_arena; /* these two are offsets in the region */
  size_t in_arena;

  _Atomic uint64_t lent; /* the bytes of all that we have handed over */

  /* Guarded by rw_shm_lock. */
  size_t references;
  bool closed;
  bool swept; /* its peer has died, and the peer's blocks have been discarded */
  rw_block blocks[RW_SHM_SLOTS];
  LIST_HEAD(, rw_payload_lease) leases;
  LIST_ENTRY(rw_shm_segment) segments;
} rw_shm_segment;

/* A caller makes it, and a server opens it by the caller's `name`. Close it with rw_shm_close.
 */
RW_MUST_USE rw_status rw_shm_open(const rw_region_name *name, rw_shm_segment **segment,
                                  rw_error *error);
/* Gives back the memory of all but the payloads that are still held. */
void rw_shm_close(rw_shm_segment *segment);

/* A copy of `payload` in our payload arena, which the caller owns; or NULL if there is no room. */
rw_buffer *rw_shm_stage(rw_shm_segment *segment, const rw_buffer *payload);

/* Hands a staged payload over, once. False for any other. The receiver finds it by `*token`. */
bool rw_shm_lend(rw_shm_segment *segment, const rw_buffer *payload, uint64_t *token);

/* The payload that the peer has lent, whose segments have these sizes; or NULL if it is not in the
 * peer's payload arena. */
rw_buffer *rw_shm_borrow(rw_shm_segment *segment, uint64_t token, const size_t *sizes,
                         size_t count);

/* Gives back the memory of blocks that have lain unused for two seconds, and of peers that are
 * gone, in every segment. That can take long, so ask first whether there is any. */
bool rw_shm_needs_trim(void);
void rw_shm_trim(void);
