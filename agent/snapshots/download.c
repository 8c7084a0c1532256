/* Drives a schedule with calls to workers and requests to the coordinator: first for the manifest,
 * and then for the blocks that this worker lacks. */
#include "agent/snapshots/download.h"

#include <inttypes.h>
#include <stdio.h>

#include "agent/snapshots/progress.h"
#include "agent/snapshots/schedule.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"

/* A relay passes on only whole pieces, and each costs a call. */
enum { WANTED_PIECES = 4096, MAX_PIECE_BLOCKS = 16 };

/* The coordinator's answer wakes nobody. */
static const rw_time answer_poll = 2 * RW_MILLISECOND;

typedef struct open_read {
  uint64_t serial;
  rw_future *future; /* NULL if it could not be started */
} open_read;

typedef struct download {
  const rw_snapshot_access *access;
  const rankwire_v1_SnapshotVersion *version;
  rw_time deadline;
  rw_schedule schedule;
  open_read reads[RW_SCHEDULE_READS];
  rw_request question;
  bool asking;
  rw_error last_failure; /* of a source, since a piece last came */
  rw_progress_line progress;

  rw_image *image; /* NULL until the manifest has come */
  rw_piece *pieces;
  size_t piece_count;
  uint64_t to_receive;
  size_t ready;  /* all pieces before this one are there */
  size_t copied; /* no piece before this one is yet to be copied from the image's `base` */
  bool has_news; /* a piece has come since this worker's own readers were last served */
} download;

rankwire_v1_SnapshotRequest *rw_snapshot_request(const rw_snapshot_access *access,
                                                 rw_request *request, int32_t operation) {
  rw_request_init(request);
  rankwire_v1_SnapshotRequest *message =
      rankwire_v1_Request_mutable_snapshot(request->request, request->arena);
  rankwire_v1_SnapshotRequest_set_operation(message, operation);
  rankwire_v1_SnapshotRequest_set_name(message, rw_view(access->name));
  rankwire_v1_SnapshotRequest_set_shares_memory(message,
                                                !access->holder->runtime->settings.grpc_only);
  return message;
}

/* The coordinator. */

static void take_sources(download *self, const rankwire_v1_SnapshotVersion *answer) {
  rw_snapshot_source sources[RW_SCHEDULE_SOURCES];
  size_t count = 0;
  const rankwire_v1_SnapshotSource *const *named =
      answer == NULL ? NULL : rankwire_v1_SnapshotVersion_sources(answer, &count);
  count = RW_MIN(count, RW_COUNT(sources));
  for (size_t i = 0; i < count; i++) {
    rw_view_to_string(sources[i].worker, sizeof sources[i].worker,
                      rankwire_v1_SnapshotSource_worker(named[i]));
    sources[i].same_host = rankwire_v1_SnapshotSource_same_host(named[i]);
  }
  rw_schedule_set_sources(&self->schedule, sources, count, rw_now());
}

static void ask(download *self) {
  rankwire_v1_SnapshotRequest *message =
      rw_snapshot_request(self->access, &self->question, rankwire_v1_SnapshotRequest_REROUTE);
  if (self->schedule.source_count > 0) {
    rankwire_v1_SnapshotRequest_set_source(message, rw_view(self->schedule.sources->worker));
  }
  rw_request_send(&self->question, self->access->control);
  self->asking = true;
}

/* Without a coordinator, a fetch goes on for as long as it has a source. */
static rw_status take_answer(download *self, rw_error *error) {
  if (!self->asking || !self->question.has_response) {
    return self->schedule.source_count > 0 ? RW_OK : rw_control_check(self->access->control, error);
  }
  rw_status status = rw_request_finish(&self->question, 0, error);
  if (status == RW_OK) {
    take_sources(self, rankwire_v1_Response_snapshot(self->question.response));
  }
  rw_request_free(&self->question);
  self->asking = false;
  return status;
}

/* The manifest, and the pieces that follow from it. */

/* NULL if the neighbour's image cannot be opened, or has less than this worker's last fetch left.
 */
static rw_image *open_shared(const download *self, const rankwire_v1_Manifest *message,
                             rw_manifest *manifest) {
  const rankwire_v1_Region *region = rankwire_v1_Manifest_region(message);
  if (region == NULL || self->access->holder->runtime->settings.grpc_only ||
      rankwire_v1_Manifest_ready(message) <
          rw_holding_resume_offset(self->access->holding, manifest->id)) {
    return NULL;
  }
  rw_region_name name = rw_region_from_wire(region);
  rw_image *image = rw_image_open(manifest, &name, rankwire_v1_Manifest_region_size(message));
  if (image != NULL) {
    image->ready = RW_MIN(rankwire_v1_Manifest_ready(message), manifest->extent);
  }
  return image;
}

static rw_status take_manifest(download *self, const rw_buffer *reply, bool same_host,
                               rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Manifest *message = rankwire_v1_Manifest_new(arena);
  rw_bytes bytes = rw_buffer_segment(reply, 0);
  rw_manifest *manifest = NULL;
  rw_status status = rw_message_try_decode((upb_StringView){bytes.data, bytes.size}, message,
                                           &rankwire__v1__Manifest_msg_init, arena);
  status = status != RW_OK ? rw_fail(error, status, "cannot decode the manifest")
                           : rw_manifest_from_wire(
                                 message, rankwire_v1_SnapshotVersion_id(self->version),
                                 rankwire_v1_SnapshotVersion_size(self->version), &manifest, error);
  if (status == RW_OK && same_host) {
    self->image = open_shared(self, message, manifest);
  }
  upb_Arena_Free(arena);
  if (status == RW_OK && self->image == NULL) {
    status = rw_holding_make_image(self->access->holding, manifest, &self->image, error);
  }
  return status;
}

/* Joins the blocks into pieces, of which each is in place, or is in `base`, or must be read. */
static rw_status plan(download *self, rw_error *error) {
  const rw_manifest *manifest = self->image->manifest;
  self->pieces = calloc(manifest->block_count + 1, sizeof *self->pieces);
  if (self->image->arrived == NULL) {
    self->image->arrived = calloc(manifest->block_count + 1, sizeof(atomic_bool));
  }
  if (self->pieces == NULL || self->image->arrived == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory for the list of its pieces");
  }
  uint64_t blocks = manifest->size / RW_BLOCK_SIZE / WANTED_PIECES;
  uint64_t most = RW_MIN(RW_MAX(blocks, 1), (uint64_t)MAX_PIECE_BLOCKS) * RW_BLOCK_SIZE;
  rw_piece *last = NULL;
  for (size_t i = 0; i < manifest->block_count; i++) {
    const rw_block *block = &manifest->blocks[i];
    uint64_t end = block->offset + block->size;
    bool done =
        rw_image_has(self->image, block->offset, block->size) || rw_image_kept(self->image, block);
    self->image->arrived[i] = done;
    bool local = done || rw_image_find_in_base(self->image, block) != NULL;
    if (last == NULL || last->local != local || last->done != done || end - last->offset > most) {
      last = &self->pieces[self->piece_count++];
      *last = (rw_piece){block->offset, .local = local, .done = done};
    }
    last->size = end - last->offset;
  }
  self->has_news = true;
  return RW_OK;
}

static void note_arrival(download *self, const rw_piece *piece) {
  rw_image_mark_arrived(self->image, piece->offset, piece->size);
  self->has_news = true;
}

/* Copies one piece from `base`, and sets `*more` unless none was left. */
static rw_status copy_next(download *self, bool *more, rw_error *error) {
  while (self->copied < self->piece_count &&
         (!self->pieces[self->copied].local || self->pieces[self->copied].done)) {
    self->copied++;
  }
  *more = self->copied < self->piece_count;
  if (!*more) {
    return RW_OK;
  }
  rw_piece *piece = &self->pieces[self->copied];
  const rw_manifest *manifest = self->image->manifest;
  for (size_t i = rw_manifest_block_from(manifest, piece->offset);
       i < manifest->block_count && manifest->blocks[i].offset < piece->offset + piece->size; i++) {
    const rw_block *block = &manifest->blocks[i];
    rw_bytes bytes = {rw_image_find_in_base(self->image, block), block->size};
    RW_TRY(rw_image_write(self->image, block->offset, bytes, error));
  }
  piece->done = true;
  note_arrival(self, piece);
  return RW_OK;
}

/* Lets this worker's own readers have what has come. A piece does not wait for those before it: a
 * connection that stalls for a moment would then hold up the whole chain, at every hop. */
static void pass_on(download *self) {
  size_t before = self->ready;
  while (self->ready < self->piece_count && self->pieces[self->ready].done) {
    self->ready++;
  }
  if (self->ready > before) {
    self->image->ready = self->ready == self->piece_count ? self->image->manifest->extent
                                                          : self->pieces[self->ready].offset;
  }
  if (self->ready > before || self->has_news) {
    self->has_news = false;
    rw_holding_advance(self->access->holding);
  }
}

/* Reads. */

static void on_reply(rw_buffer *reply RW_UNUSED, const rw_error *error RW_UNUSED, void *context) {
  rw_holder *holder = context;
  rw_lock(&holder->lock);
  holder->wakeups++;
  pthread_cond_broadcast(&holder->changed);
  rw_unlock(&holder->lock);
}

static void close_read(open_read *read) {
  if (read->future != NULL) {
    rw_future_cancel(read->future);
    rw_future_release(read->future);
  }
  *read = (open_read){0};
}

static rw_status start_read(const download *self, const rw_scheduled_read *wanted, open_read *read,
                            rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_SnapshotRead *message = rankwire_v1_SnapshotRead_new(arena);
  rankwire_v1_SnapshotRead_set_name(message, rw_view(self->access->name));
  rankwire_v1_SnapshotRead_set_id(message, rankwire_v1_SnapshotVersion_id(self->version));
  rankwire_v1_SnapshotRead_set_wait(message, wanted->source == 0);
  if (self->image != NULL) {
    rankwire_v1_SnapshotRead_set_offset(message, self->pieces[wanted->piece].offset);
    rankwire_v1_SnapshotRead_set_size(message, self->pieces[wanted->piece].size);
    rankwire_v1_SnapshotRead_set_nonce(message, rw_image_region(self->image)->name.nonce);
  }
  rw_buffer *request = rw_message_encode(message, &rankwire__v1__SnapshotRead_msg_init, arena);
  rw_call_options options = {rw_to_name(self->schedule.sources[wanted->source].worker),
                             RW_SNAPSHOT_FUNCTION,
                             .depth = RW_MAX_DEPTH,
                             .timeout = RW_NO_TIMEOUT,
                             .done = on_reply,
                             .context = self->access->holder};
  read->serial = wanted->serial;
  rw_status status =
      rw_client_start_call(self->access->client, &options, request, &read->future, error);
  rw_buffer_unref(request);
  return status;
}

/* Fails the fetch, unless another source may do better. */
static rw_status take_failure(download *self, size_t slot, const rw_error *failure,
                              rw_error *error) {
  rw_status code = failure->code;
  if (code == RW_ABORTED) {
    return RW_OK; /* The job has regrouped, and the same read is made again. */
  }
  if (slot < RW_SCHEDULE_WINDOW) {
    if (code != RW_WORKER_LOST && code != RW_UNAVAILABLE && code != RW_NOT_FOUND &&
        code != RW_CANCELLED) {
      return rw_fail_with(error, failure);
    }
    self->last_failure = *failure;
  }
  rw_schedule_failed(&self->schedule, slot, rw_now());
  return RW_OK;
}

static rw_status take_reply(download *self, size_t slot, const rw_buffer *reply, rw_error *error) {
  const rw_scheduled_read *read = &self->schedule.reads[slot];
  const rw_snapshot_source *source = &self->schedule.sources[read->source];
  const rw_piece *piece = &self->schedule.pieces[read->piece];
  rw_bytes bytes = rw_buffer_segment(reply, 0);
  if (self->image == NULL) {
    RW_TRY(take_manifest(self, reply, source->same_host, error));
  } else if (bytes.size != piece->size && (bytes.size > 0 || !source->same_host)) {
    return rw_fail(error, RW_DATA_LOSS, "worker \"%s\" sent %zu bytes in place of %" PRIu64,
                   source->worker, bytes.size, piece->size);
  } else if (!piece->done) {
    RW_TRY(rw_image_write(self->image, piece->offset, bytes, error));
    note_arrival(self, piece);
  }
  self->last_failure.code = RW_OK;
  rw_schedule_arrived(&self->schedule, slot, rw_now());
  return RW_OK;
}

/* Makes the read in `slot` the one that the schedule wants, or reports its outcome. In that case it
 * sets `*changed`. */
static rw_status tend(download *self, size_t slot, bool *changed, rw_error *error) {
  const rw_scheduled_read *wanted = &self->schedule.reads[slot];
  open_read *read = &self->reads[slot];
  rw_buffer *reply = NULL;
  rw_error failure;
  rw_status status = RW_OK;
  if (read->serial != wanted->serial) {
    close_read(read);
    status = wanted->serial == 0 ? RW_OK : start_read(self, wanted, read, &failure);
  }
  if (status == RW_OK && (read->future == NULL || !rw_future_wait(read->future, 0))) {
    return RW_OK;
  }
  status = status == RW_OK ? rw_future_result(read->future, &reply, &failure) : status;
  close_read(read);
  *changed = true;
  status = status == RW_OK ? take_reply(self, slot, reply, error)
                           : take_failure(self, slot, &failure, error);
  rw_buffer_unref(reply);
  pass_on(self);
  return status;
}

static rw_status fail_late(const download *self, rw_error *error) {
  const rw_schedule *schedule = &self->schedule;
  rw_fail(error, RW_DEADLINE_EXCEEDED,
          "%" PRIu64 " of %" PRIu64 " bytes of version %" PRIu64 " had yet to come",
          self->image == NULL ? rankwire_v1_SnapshotVersion_size(self->version) : schedule->missing,
          rankwire_v1_SnapshotVersion_size(self->version), self->progress.version);
  rw_worker_row source;
  if (error != NULL && schedule->source_count > 0 &&
      rw_worker_table_find(self->access->holder->runtime->workers, schedule->sources->worker, 0,
                           &source, NULL) == RW_OK) {
    rw_fail(error, error->code, "%s from worker \"%s\"", error->message, source.info.name);
    rw_error_blame(error, source.info.rank);
  }
  if (error != NULL && self->last_failure.code != RW_OK) {
    rw_error_append(error, "; ");
    rw_error_append(error, self->last_failure.message);
  }
  return RW_DEADLINE_EXCEEDED;
}

/* Waits until `until`, unless a reply has come since `*wakeups` was last set. */
static void await_reply(const download *self, uint64_t *wakeups, rw_time until) {
  rw_holder *holder = self->access->holder;
  rw_lock(&holder->lock);
  if (holder->wakeups == *wakeups && until > 0) {
    rw_pool_wait(holder->runtime->pool, &holder->changed, &holder->lock, until);
  } else {
    rw_interrupt_wake_time(RW_NEVER);
    rw_interrupt_wait_on(&holder->lock, RW_NEVER);
  }
  *wakeups = holder->wakeups;
  rw_unlock(&holder->lock);
}

/* Runs the schedule until none of its pieces is missing. */
static rw_status run(download *self, rw_error *error) {
  rw_schedule *schedule = &self->schedule;
  for (uint64_t wakeups = 0;;) {
    bool must_ask = false;
    bool changed = false;
    bool copying = false;
    RW_TRY(take_answer(self, error));
    if (self->access->needed != NULL) {
      RW_TRY(rw_worker_table_check_losses(self->access->needed, true, error));
    }
    rw_time until = rw_schedule_advance(schedule, rw_now(), &must_ask);
    until = RW_MIN(until, self->deadline);
    if (must_ask) {
      ask(self);
    }
    for (size_t slot = 0; slot < RW_SCHEDULE_READS && schedule->missing > 0; slot++) {
      RW_TRY(tend(self, slot, &changed, error));
    }
    RW_TRY(copy_next(self, &copying, error));
    pass_on(self);
    if (schedule->missing == 0 && !copying) {
      return RW_OK;
    }
    if (rw_overdue(self->deadline)) {
      return fail_late(self, error);
    }
    rw_progress_line_update(&self->progress, self->to_receive - schedule->missing, self->to_receive,
                            false);
    until = self->asking ? RW_MIN(until, rw_after(answer_poll)) : until;
    await_reply(self, &wakeups, changed || copying ? 0 : until);
  }
}

static rw_status run_both(download *self, rw_error *error) {
  /* It costs no bandwidth, so where it comes from says nothing about a source. */
  rw_piece manifest = {.size = 1};
  rw_schedule_begin(&self->schedule, &manifest, 1, rw_now());
  take_sources(self, self->version);
  RW_TRY(run(self, error));
  rw_holding_add(self->access->holding, self->image);
  rw_holding_advance(self->access->holding);
  RW_TRY(plan(self, error));
  rw_schedule_begin(&self->schedule, self->pieces, self->piece_count, rw_now());
  self->to_receive = self->schedule.missing;
  return run(self, error);
}

rw_status rw_download(const rw_snapshot_access *access, const rankwire_v1_SnapshotVersion *version,
                      rw_time deadline, rw_image **image, rw_error *error) {
  download *self = RW_NEW(download);
  self->access = access;
  self->version = version;
  self->deadline = deadline;
  self->progress =
      rw_progress_line_begin(access->name, rankwire_v1_SnapshotVersion_number(version));
  rw_activity *activity = access->holder->runtime->activity;
  rw_wait wait = {.operation = "fetch", .subject = access->name};
  rw_wait_begin(activity, &wait);
  rw_status status = run_both(self, error);
  rw_wait_end(activity, &wait);
  rw_progress_line_update(&self->progress, self->to_receive - self->schedule.missing,
                          self->to_receive, true);
  for (size_t slot = 0; slot < RW_SCHEDULE_READS; slot++) {
    close_read(&self->reads[slot]);
  }
  if (self->asking) {
    rw_request_free(&self->question);
  }
  *image = self->image;
  if (self->image != NULL) {
    rw_holding_unref(access->holding, self->image->base);
    self->image->base = NULL;
  }
  free(self->pieces);
  free(self);
  return status;
}
