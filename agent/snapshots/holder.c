/* Keeps a worker's images by name, and answers the reads of other workers. */
#include "agent/snapshots/holder.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"

typedef struct pending_read {
  rw_call *call;
  uint64_t id;
  uint64_t offset;
  uint64_t size; /* 0 for the manifest */
  uint64_t nonce;
  bool may_wait;   /* unless it is a probe */
  rw_image *image; /* a reference, once it can be answered; NULL if it is to fail */
  TAILQ_ENTRY(pending_read) order;
} pending_read;

typedef TAILQ_HEAD(read_list, pending_read) read_list;

struct rw_holding {
  rw_holder *holder;
  char name[RW_MAX_NAME + 1];
  size_t users;
  rw_image_list images; /* the last that was added first */
  rw_image *spare;      /* a version that nobody is told of, whose memory the next one takes */
  bool fetching;
  read_list reads; /* that wait for the fetch */
  LIST_ENTRY(rw_holding) holdings;
};

/* To unmap gigabytes takes long, so a task does it. */
static void free_discarded(rw_task *task) {
  rw_holder *holder = RW_CONTAINER(task, rw_holder, freeing);
  rw_lock(&holder->lock);
  rw_image *first = LIST_FIRST(&holder->discarded);
  LIST_INIT(&holder->discarded);
  rw_unlock(&holder->lock);
  RW_EACH_SAFE (image, first, LIST_NEXT(image, images)) {
    rw_image_unref(image);
  }
}

/* Takes over a reference to an image that is on no list. */
static void discard(rw_holder *holder, rw_image *image) {
  RW_ASSERT_HELD(&holder->lock);
  if (image == NULL) {
    return;
  }
  if (LIST_EMPTY(&holder->discarded)) {
    rw_pool_submit(holder->runtime->pool, RW_TASK_CALLBACK, &holder->freeing);
  }
  LIST_INSERT_HEAD(&holder->discarded, image, images);
}

void rw_holding_unref(rw_holding *holding, rw_image *image) {
  size_t references = image == NULL ? 0 : image->references;
  while (references > 1 &&
         !atomic_compare_exchange_weak(&image->references, &references, references - 1)) {
  }
  if (references == 1) {
    rw_lock(&holding->holder->lock);
    discard(holding->holder, image);
    rw_unlock(&holding->holder->lock);
  }
}

static void free_if_unused(rw_holding *holding) {
  rw_holder *holder = holding->holder;
  if (holding->users == 0 && LIST_EMPTY(&holding->images) && holding != holder->interrupted) {
    discard(holder, holding->spare);
    rw_map_remove(&holder->by_name, RW_TEXT_KEY(holding->name));
    LIST_REMOVE(holding, holdings);
    free(holding);
  }
}

/* Only a file's last writer keeps it as a spare, or the workers of a host would keep each other
 * from reusing it. But any of them may be the first to resume a fetch. */
static void retire(rw_holding *holding, rw_image *image, bool resumable) {
  bool keep = image->own || resumable;
  LIST_REMOVE(image, images);
  discard(holding->holder, keep ? holding->spare : image);
  holding->spare = keep ? image : holding->spare;
}

static rw_image *find_image(const rw_holding *holding, uint64_t id) {
  rw_image *image = holding == NULL ? NULL : LIST_FIRST(&holding->images);
  while (image != NULL && image->manifest->id != id) {
    image = LIST_NEXT(image, images);
  }
  return image;
}

void rw_holder_release(rw_holder *holder, upb_StringView name, uint64_t id) {
  rw_lock(&holder->lock);
  rw_holding *holding = rw_map_get(&holder->by_name, (rw_key){name.data, name.size});
  rw_image *image = find_image(holding, id);
  if (image != NULL && rw_image_is_whole(image)) {
    retire(holding, image, false);
    free_if_unused(holding);
  }
  rw_unlock(&holder->lock);
}

rw_holding *rw_holding_open(rw_holder *holder, const char *name) {
  rw_lock(&holder->lock);
  rw_holding *holding = rw_map_get(&holder->by_name, RW_TEXT_KEY(name));
  if (holding == NULL) {
    holding = RW_NEW(rw_holding);
    holding->holder = holder;
    rw_text_copy(holding->name, sizeof holding->name, name);
    TAILQ_INIT(&holding->reads);
    rw_map_put(&holder->by_name, RW_TEXT_KEY(name), holding);
    LIST_INSERT_HEAD(&holder->holdings, holding, holdings);
  }
  holding->users++;
  rw_unlock(&holder->lock);
  return holding;
}

void rw_holding_close(rw_holding *holding) {
  rw_holder *holder = holding->holder;
  rw_lock(&holder->lock);
  holding->users--;
  free_if_unused(holding);
  rw_unlock(&holder->lock);
}

rw_image *rw_holding_find(rw_holding *holding, uint64_t id) {
  rw_lock(&holding->holder->lock);
  rw_image *image = LIST_FIRST(&holding->images);
  while (image != NULL && !(rw_image_is_whole(image) && (id == 0 || image->manifest->id == id))) {
    image = LIST_NEXT(image, images);
  }
  image = image == NULL ? NULL : rw_image_ref(image);
  rw_unlock(&holding->holder->lock);
  return image;
}

uint64_t rw_holding_resume_offset(rw_holding *holding, uint64_t id) {
  rw_lock(&holding->holder->lock);
  const rw_image *spare = holding->spare;
  uint64_t offset = spare != NULL && spare->manifest->id == id ? spare->ready : 0;
  rw_unlock(&holding->holder->lock);
  return offset;
}

rw_status rw_holding_make_image(rw_holding *holding, rw_manifest *manifest, rw_image **image,
                                rw_error *error) {
  rw_lock(&holding->holder->lock);
  rw_image *spare = holding->spare;
  holding->spare = NULL;
  rw_unlock(&holding->holder->lock);
  if (spare != NULL && rw_image_reuse(spare, manifest)) {
    *image = spare;
  } else {
    rw_holding_unref(holding, spare);
    rw_status status = rw_image_create(manifest, image, error);
    if (status != RW_OK) {
      free(manifest);
      return status;
    }
  }
  (*image)->base = rw_holding_find(holding, 0);
  return RW_OK;
}

void rw_holding_add(rw_holding *holding, rw_image *image) {
  rw_holder *holder = holding->holder;
  rw_lock(&holder->lock);
  LIST_INSERT_HEAD(&holding->images, image, images);
  rw_image_ref(image);
  if (!image->own) {
    discard(holder, holding->spare);
    holding->spare = NULL;
  }
  if (holder->interrupted == holding) {
    holder->interrupted = NULL;
  }
  rw_unlock(&holder->lock);
}

static rw_buffer *encode_manifest(const rw_image *image, bool shares_memory) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Manifest *message = rankwire_v1_Manifest_new(arena);
  rw_manifest_to_wire(image->manifest, message, arena);
  if (shares_memory) {
    const rw_region *region = rw_image_region(image);
    rw_region_to_wire(&region->name, rankwire_v1_Manifest_mutable_region(message, arena));
    rankwire_v1_Manifest_set_region_size(message, region->size);
    rankwire_v1_Manifest_set_ready(message, image->ready);
  }
  return rw_message_encode(message, &rankwire__v1__Manifest_msg_init, arena);
}

/* A probe gets only what has no gap before it. A worker that is stalled has a few pieces further
 * on, from its own probes, and would pass for a quick source. */
static bool can_answer(const rw_image *image, const pending_read *read) {
  return read->may_wait ? rw_image_has(image, read->offset, read->size)
                        : read->offset + read->size <= image->ready;
}

/* Without the lock. It frees `read`. */
static void answer(const rw_holder *holder, pending_read *read) {
  rw_image *image = read->image;
  rw_buffer *reply = NULL;
  if (image == NULL) {
    rw_call_fail(read->call, RW_NOT_FOUND, "it does not have that version");
  } else if (!can_answer(image, read)) {
    rw_call_fail(read->call, RW_OUT_OF_RANGE, "it does not have those bytes");
  } else if (read->size > 0 && read->nonce == rw_image_region(image)->name.nonce) {
    rw_call_reply(read->call, NULL);
  } else {
    reply = read->size > 0 ? rw_image_slice(image, read->offset, read->size)
                           : encode_manifest(image, !holder->runtime->settings.grpc_only);
    if (reply == NULL) {
      rw_call_fail(read->call, RW_UNAVAILABLE, "it has no memory for the reply");
    } else {
      rw_call_reply(read->call, reply);
    }
  }
  rw_buffer_unref(reply);
  rw_image_unref(image);
  free(read);
}

/* Returns false if the read should wait for the fetch that is under way. */
static bool settle(const rw_holding *holding, pending_read *read) {
  rw_image *image = find_image(holding, read->id);
  if (read->may_wait && holding != NULL && holding->fetching && !rw_call_cancelled(read->call)) {
    /* Until it has a manifest, the fetch may turn out to be of that version. */
    const rw_image *last = LIST_FIRST(&holding->images);
    if (image == NULL ? last == NULL || rw_image_is_whole(last)
                      : !rw_image_is_whole(image) && !can_answer(image, read)) {
      return false;
    }
  }
  read->image = image == NULL ? NULL : rw_image_ref(image);
  return true;
}

static void advance_and_unlock(rw_holding *holding) {
  read_list settled = TAILQ_HEAD_INITIALIZER(settled);
  TAILQ_EACH_SAFE (read, &holding->reads, order) {
    if (settle(holding, read)) {
      TAILQ_REMOVE(&holding->reads, read, order);
      TAILQ_INSERT_TAIL(&settled, read, order);
    }
  }
  rw_unlock(&holding->holder->lock);
  TAILQ_EACH_SAFE (read, &settled, order) {
    answer(holding->holder, read);
  }
}

void rw_holding_advance(rw_holding *holding) {
  rw_lock(&holding->holder->lock);
  advance_and_unlock(holding);
}

static void handle_read(rw_call *call, void *context) {
  rw_holder *holder = context;
  upb_Arena *arena = rw_arena_create();
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  const rankwire_v1_SnapshotRead *request =
      bytes.size > RW_KIB ? NULL : rankwire_v1_SnapshotRead_parse(bytes.data, bytes.size, arena);
  if (request == NULL || rankwire_v1_SnapshotRead_size(request) >
                             UINT64_MAX - rankwire_v1_SnapshotRead_offset(request)) {
    upb_Arena_Free(arena);
    rw_call_fail(call, RW_INVALID_ARGUMENT, "the request is no rankwire.v1.SnapshotRead");
    return;
  }
  pending_read *read = RW_NEW(pending_read);
  *read = (pending_read){call,
                         rankwire_v1_SnapshotRead_id(request),
                         rankwire_v1_SnapshotRead_offset(request),
                         rankwire_v1_SnapshotRead_size(request),
                         rankwire_v1_SnapshotRead_nonce(request),
                         .may_wait = rankwire_v1_SnapshotRead_wait(request)};
  upb_StringView name = rankwire_v1_SnapshotRead_name(request);
  rw_lock(&holder->lock);
  rw_holding *holding = rw_map_get(&holder->by_name, (rw_key){name.data, name.size});
  bool settled = settle(holding, read);
  if (!settled) {
    TAILQ_INSERT_TAIL(&holding->reads, read, order);
  }
  rw_unlock(&holder->lock);
  upb_Arena_Free(arena);
  if (settled) {
    answer(holder, read);
  }
}

bool rw_holding_begin_fetch(rw_holding *holding, rw_time deadline) {
  rw_holder *holder = holding->holder;
  rw_lock(&holder->lock);
  while (holding->fetching &&
         rw_pool_wait(holder->runtime->pool, &holder->changed, &holder->lock, deadline)) {
  }
  bool begun = !holding->fetching;
  holding->fetching = true;
  rw_unlock(&holder->lock);
  return begun;
}

void rw_holding_end_fetch(rw_holding *holding, rw_image *unfinished, bool resumable) {
  rw_holder *holder = holding->holder;
  rw_lock(&holder->lock);
  if (unfinished != NULL) {
    retire(holding, unfinished, resumable);
  }
  /* Nobody tells us when a name that we hold nothing of is unpublished, so one alone is kept. */
  if (unfinished != NULL && resumable && LIST_EMPTY(&holding->images)) {
    rw_holding *earlier = holder->interrupted;
    holder->interrupted = holding;
    if (earlier != NULL) {
      free_if_unused(earlier);
    }
  }
  holding->fetching = false;
  pthread_cond_broadcast(&holder->changed);
  advance_and_unlock(holding);
}

void rw_holder_init(rw_holder *holder, rw_runtime *runtime, rw_server *server) {
  *holder = (rw_holder){runtime, RW_MUTEX(RW_LOCK_SNAPSHOTS), .freeing.run = free_discarded};
  rw_cond_init(&holder->changed);
  rw_server_register_internal(server, RW_SNAPSHOT_FUNCTION, handle_read, holder);
}

void rw_holder_finish(rw_holder *holder) {
  LIST_EACH_SAFE (holding, &holder->holdings, holdings) {
    LIST_EACH_SAFE (image, &holding->images, images) {
      rw_image_unref(image);
    }
    rw_image_unref(holding->spare);
    free(holding);
  }
  rw_map_clear(&holder->by_name);
}
