/* The versions of snapshots that a worker holds or is fetching, and the function from which other
 * workers read them. Safe from any thread. */
#pragma once

#include "agent/snapshots/image.h"
#include "common/base/map.h"
#include "common/base/mutex.h"
#include "common/runtime/runtime.h"
#include "server/server.h"

#define RW_SNAPSHOT_FUNCTION "rankwire.snapshot"

typedef LIST_HEAD(rw_image_list, rw_image) rw_image_list;

typedef struct rw_holder {
  rw_runtime *runtime;
  rw_mutex lock;
  /* A fetch has ended, or a reply to one has come. `wakeups` counts those. */
  pthread_cond_t changed;
  uint64_t wakeups;
  rw_map by_name;
  LIST_HEAD(, rw_holding) holdings;
  struct rw_holding *interrupted; /* it has only what an unfinished fetch has left; or NULL */
  rw_image_list discarded;
  rw_task freeing;
} rw_holder;

/* What the worker has of one name. */
typedef struct rw_holding rw_holding;

/* Registers RW_SNAPSHOT_FUNCTION. Finish it after the runtime has been destroyed. */
void rw_holder_init(rw_holder *holder, rw_runtime *runtime, rw_server *server);
void rw_holder_finish(rw_holder *holder);

/* The coordinator no longer counts this worker as a holder of that version. It does not block. */
void rw_holder_release(rw_holder *holder, upb_StringView name, uint64_t id);

/* The holding lasts at least until rw_holding_close. */
rw_holding *rw_holding_open(rw_holder *holder, const char *name);
void rw_holding_close(rw_holding *holding);

/* A reference to the whole image of version `id`, or with 0 to the last; or NULL. */
rw_image *rw_holding_find(rw_holding *holding, uint64_t id);
/* Drops a reference on another thread. `image` may be NULL. */
void rw_holding_unref(rw_holding *holding, rw_image *image);

/* How far an unfinished fetch of version `id` has come without a gap; or 0. */
uint64_t rw_holding_resume_offset(rw_holding *holding, uint64_t id);
/* An image to be filled: the one that an unfinished fetch of that version has left, or else one in
 * the memory of an old version if that is free. It takes over `manifest`, and gives a reference.
 * Whoever fills the image drops its `base`. */
RW_MUST_USE rw_status rw_holding_make_image(rw_holding *holding, rw_manifest *manifest,
                                            rw_image **image, rw_error *error);
/* Lets others read it, as far as it is ready, until it is released. */
void rw_holding_add(rw_holding *holding, rw_image *image);

/* One thread at a time fetches a name. Meanwhile a read waits for what has yet to arrive. False if
 * another has not finished by `deadline`. */
RW_MUST_USE bool rw_holding_begin_fetch(rw_holding *holding, rw_time deadline);
/* Answers the reads that an image can now meet. */
void rw_holding_advance(rw_holding *holding);
/* `unfinished`, unless it is NULL, is the image that was added and is not whole. With `resumable`,
 * the next fetch need not get again what is in it. */
void rw_holding_end_fetch(rw_holding *holding, rw_image *unfinished, bool resumable);
