/* Writes batches to etcd and reads them back. One batch can exceed etcd's limit on a transaction,
 * so it is written in chunks, to the keys "log/N", and counts once the last of them has moved
 * "head". */
#include "coordinator/failover/etcd_log.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "coordinator/failover/compaction.h"
#include "proto/storage/state.upb.h"

enum {
  LARGEST_CHUNK = 512 * 1024,
  SMALLEST_CHUNK = 1024,
  CHUNKS_PER_READ = 64,
  CHUNK_OVERHEAD = 512, /* the bytes that a chunk takes in etcd beside its data */
  CHUNK_COST = 4096,    /* a chunk delays a takeover as much as this many bytes more */
};

#define CHUNK_NAME "log/%020" PRIu64

static upb_StringView chunk_key(const rw_etcd_log *log, uint64_t number, upb_Arena *arena) {
  char name[32];
  (void)snprintf(name, sizeof name, CHUNK_NAME, number);
  return rw_term_key(log->term, name, arena);
}

static void set_range(const rw_etcd_log *log, etcd_Range *range, uint64_t first, uint64_t end,
                      upb_Arena *arena) {
  etcd_Range_set_key(range, chunk_key(log, first, arena));
  etcd_Range_set_end(range, chunk_key(log, end, arena));
}

static void format_head(const rw_log_head *head, char text[static 64]) {
  (void)snprintf(text, 64, "%" PRIu64 " %" PRIu64 " %" PRIu64, head->first, head->end,
                 head->history);
}

static rw_status read_head(rw_etcd_log *log, upb_Arena *arena, rw_error *error) {
  etcd_Txn *txn = rw_term_begin(log->term, arena);
  rw_term_get(log->term, etcd_Txn_add_success(txn, arena), "head", arena);
  const etcd_TxnResult *result = NULL;
  RW_TRY(rw_term_transact(log->term, txn, arena, &result, error));
  const etcd_Pair *stored = rw_etcd_pair(result, 0);
  if (stored == NULL) {
    return RW_OK;
  }
  rw_view_to_string(log->stored_head, sizeof log->stored_head, etcd_Pair_value(stored));
  char *at = log->stored_head;
  log->head.first = strtoull(at, &at, 10);
  log->head.end = strtoull(at, &at, 10);
  log->head.history = strtoull(at, &at, 10);
  char again[sizeof log->stored_head];
  format_head(&log->head, again);
  return rw_view_equals(etcd_Pair_value(stored), again) && log->head.first < log->head.end
             ? RW_OK
             : rw_fail(error, RW_DATA_LOSS, "its head is damaged");
}

typedef struct replay {
  rw_etcd_log *log;
  rw_coordinator *coordinator;
  uint64_t next;
  char *batch; /* its chunks so far */
  size_t size;
  bool later; /* than the first batch */
} replay;

static rw_status take_chunk(replay *self, const etcd_Pair *pair, upb_Arena *arena,
                            rw_error *error) {
  upb_StringView value = etcd_Pair_value(pair);
  const rankwire_storage_Chunk *chunk = rankwire_storage_Chunk_parse_ex(
      value.data, value.size, NULL, kUpb_DecodeOption_AliasString, arena);
  bool last = chunk != NULL && rankwire_storage_Chunk_last(chunk);
  if (chunk == NULL || (!last && self->next + 1 == self->log->head.end) ||
      !upb_StringView_IsEqual(etcd_Pair_key(pair), chunk_key(self->log, self->next, arena))) {
    return rw_fail(error, RW_DATA_LOSS, "it is damaged or missing");
  }
  upb_StringView data = rankwire_storage_Chunk_data(chunk);
  char *grown = realloc(self->batch, self->size + data.size + 1);
  if (grown == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory to read it from etcd");
  }
  self->batch = grown;
  rw_view_to_string(self->batch + self->size, data.size + 1, data);
  self->size += data.size;
  if (self->later) {
    self->log->later_cost += data.size + CHUNK_COST;
  } else {
    self->log->first_size += data.size;
  }
  if (last) {
    RW_TRY(
        rw_coordinator_load(self->coordinator, (upb_StringView){self->batch, self->size}, error));
    self->size = 0;
    self->later = true;
  }
  self->next++;
  return RW_OK;
}

static rw_status read_chunks(replay *self, upb_Arena *arena, rw_error *error) {
  const rw_etcd_log *log = self->log;
  uint64_t wanted = RW_MIN(log->head.end - self->next, (uint64_t)CHUNKS_PER_READ);
  etcd_Txn *txn = rw_term_begin(log->term, arena);
  set_range(log, etcd_Step_mutable_get(etcd_Txn_add_success(txn, arena), arena), self->next,
            self->next + wanted, arena);
  const etcd_TxnResult *result = NULL;
  RW_TRY(rw_term_transact(log->term, txn, arena, &result, error));
  size_t count = 0;
  const etcd_Pair *const *pairs = rw_etcd_pairs(result, 0, &count);
  for (size_t i = 0; i < wanted; i++) {
    if ((i < count ? take_chunk(self, pairs[i], arena, error)
                   : rw_fail(error, RW_DATA_LOSS, "it is missing")) != RW_OK) {
      rw_error_prefix(error, "chunk %" PRIu64, self->next);
      return error->code;
    }
  }
  return RW_OK;
}

rw_status rw_etcd_log_replay(rw_etcd_log *log, rw_coordinator *coordinator, rw_error *error) {
  log->chunk_size = LARGEST_CHUNK;
  upb_Arena *arena = rw_arena_create();
  rw_status status = read_head(log, arena, error);
  upb_Arena_Free(arena);
  replay self = {.log = log, .coordinator = coordinator, .next = log->head.first};
  while (status == RW_OK && self.next < log->head.end) {
    arena = rw_arena_create();
    status = read_chunks(&self, arena, error);
    upb_Arena_Free(arena);
  }
  free(self.batch);
  return status;
}

/* With this rule etcd holds 2.5 times the jobs' size at most, and a byte is written 3 times. */
bool rw_etcd_log_wants_whole(const rw_etcd_log *log) {
  return log->later_cost > RW_MAX(log->first_size / 2, RW_MIN(16 * RW_MIB, log->quota / 32));
}

/* An attempt that was given up on may arrive after later ones, and must not move the head back. */
static void move_head(const rw_etcd_log *log, etcd_Txn *txn, const char *text, upb_Arena *arena) {
  etcd_Condition *unmoved = etcd_Txn_add_conditions(txn, arena);
  etcd_Condition_set_key(unmoved, rw_term_key(log->term, "head", arena));
  if (log->stored_head[0] == '\0') {
    etcd_Condition_set_target(unmoved, etcd_Condition_CREATE);
    etcd_Condition_set_create_revision(unmoved, 0);
  } else {
    etcd_Condition_set_target(unmoved, etcd_Condition_VALUE);
    etcd_Condition_set_value(unmoved, rw_view(log->stored_head));
  }
  rw_term_put(log->term, txn, "head", rw_view(text), arena);
  rw_term_get(log->term, etcd_Txn_add_failure(txn, arena), "head", arena);
}

/* Writes chunk `next->end - 1`, and with the last of a batch `next` itself. */
static rw_status write_chunk(rw_etcd_log *log, const rw_log_head *next, upb_StringView data,
                             bool last, upb_Arena *arena, int64_t *revision, rw_error *error) {
  rankwire_storage_Chunk *chunk = rankwire_storage_Chunk_new(arena);
  rankwire_storage_Chunk_set_data(chunk, data);
  rankwire_storage_Chunk_set_last(chunk, last);
  upb_StringView value;
  value.data = rankwire_storage_Chunk_serialize(chunk, arena, &value.size);
  etcd_Txn *txn = rw_term_begin(log->term, arena);
  char name[32];
  (void)snprintf(name, sizeof name, CHUNK_NAME, next->end - 1);
  rw_term_put(log->term, txn, name, value, arena);
  char text[sizeof log->stored_head];
  format_head(next, text);
  if (last) {
    move_head(log, txn, text, arena);
  } else {
    /* Unchanged but for its version, by which compaction.c knows this revision for ours. */
    rw_term_put(log->term, txn, "format", rw_view(RW_STORED_FORMAT), arena);
  }
  if (last && next->first != log->head.first) {
    set_range(log, etcd_Step_mutable_erase(etcd_Txn_add_success(txn, arena), arena), 0, next->first,
              arena);
  }
  const etcd_TxnResult *result = NULL;
  RW_TRY(rw_term_transact(log->term, txn, arena, &result, error));
  const etcd_Pair *head = rw_etcd_pair(result, 1);
  if (!etcd_TxnResult_succeeded(result) &&
      (head == NULL || !rw_view_equals(etcd_Pair_value(head), text))) {
    return rw_fail(error, RW_ABORTED, "something else has changed its keys in etcd");
  }
  if (last) {
    log->head = *next;
    memcpy(log->stored_head, text, sizeof text);
  }
  const etcd_Header *header = etcd_TxnResult_header(result);
  *revision = header == NULL ? 0 : etcd_Header_revision(header);
  return RW_OK;
}

/* Fails unless our key is still in etcd. */
static rw_status prove_term(const rw_etcd_log *log, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  const etcd_TxnResult *result = NULL;
  rw_status status =
      rw_term_transact(log->term, rw_term_begin(log->term, arena), arena, &result, error);
  upb_Arena_Free(arena);
  return status;
}

/* etcd keeps what was erased, by default for ever. */
static void compact_if_due(rw_etcd_log *log, int64_t revision) {
  rw_error error;
  if (log->head.history < log->quota / 16) {
    return;
  }
  bool failed =
      rw_compact_if_ours(log->etcd, log->prefix, revision, &log->shared_at, &error) != RW_OK;
  if (!failed) {
    log->head.history = 0;
  } else if (!log->warned) {
    rw_log(RW_LOG_WARNING,
           "not compacting etcd's history, as %s. Unless something else does, it will fill etcd: "
           "start etcd with --auto-compaction-retention%s",
           error.message,
           log->shared_at != 0 ? ", or give the coordinators an etcd of their own"
                               : ", or give our user the role root");
  }
  log->warned = failed;
}

rw_status rw_etcd_log_commit(rw_etcd_log *log, rw_bytes batch, bool whole, rw_error *error) {
  if (batch.size == 0 && !whole) {
    return prove_term(log, error);
  }
  rw_log_head next = log->head;
  next.first = whole ? next.end : next.first;
  uint64_t start = next.end;
  int64_t revision = 0;
  for (size_t written = 0; log->head.end == start;) {
    upb_StringView data = {(const char *)batch.data + written,
                           RW_MIN(batch.size - written, log->chunk_size)};
    rw_log_head after = {next.first, next.end + 1, next.history + data.size + CHUNK_OVERHEAD};
    upb_Arena *arena = rw_arena_create();
    rw_status status =
        write_chunk(log, &after, data, written + data.size == batch.size, arena, &revision, error);
    upb_Arena_Free(arena);
    /* etcd's limit on a request is the operator's to choose, and no call tells it. */
    if (status == RW_OUT_OF_RANGE && log->chunk_size > SMALLEST_CHUNK) {
      log->chunk_size /= 2;
      continue;
    }
    RW_TRY(status);
    written += data.size;
    next = after;
  }
  if (whole) {
    log->first_size = batch.size;
    log->later_cost = 0;
    compact_if_due(log, revision);
  } else {
    log->later_cost += batch.size + ((next.end - start) * CHUNK_COST);
  }
  return RW_OK;
}
