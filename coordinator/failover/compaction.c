/* Searches etcd's history for keys of other programs, and compacts it if there are none.
 *
 * Reading every revision would take too long. But most revisions are a coordinator's chunks, each
 * of which adds one to the version of its key "head" or "format". So the versions at two revisions
 * tell how many others lie between them, and a binary search looks only at those. */
#include "coordinator/failover/compaction.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "coordinator/failover/term.h"

/* Outside its log, a prefix has three keys. So more than KEY_LIMIT include one of someone else. */
enum { MAX_PREFIXES = 64, KEY_LIMIT = (3 * MAX_PREFIXES) + 1, STEPS = 3 };

static const rw_time timeout = 5 * RW_SECOND;

typedef struct search {
  rw_etcd *etcd;
  /* The coordinators' prefixes so far, each followed by "/log/", in order. */
  char logs[MAX_PREFIXES][RW_MAX_NAME + sizeof "/log/"];
  size_t count;
  int64_t *shared_at;
} search;

typedef struct snapshot {
  int64_t revision;
  bool compacted;
  int64_t writes; /* the sum of the versions of the keys "head" and "format" */
} snapshot;

static int compare_logs(const void *one, const void *other) { return strcmp(one, other); }

static void add_prefix(search *self, upb_StringView prefix) {
  (void)snprintf(self->logs[self->count++], sizeof self->logs[0], "%.*s/log/", RW_VIEW(prefix));
  qsort(self->logs, self->count, sizeof self->logs[0], compare_logs);
}

static bool is_named(upb_StringView key, const char *name, upb_StringView *prefix) {
  size_t size = strlen(name);
  *prefix = (upb_StringView){key.data, key.size - RW_MIN(size, key.size)};
  return key.size > size && memcmp(key.data + prefix->size, name, size) == 0;
}

static bool is_known(const search *self, upb_StringView key, const char *name) {
  upb_StringView prefix;
  for (size_t i = 0; is_named(key, name, &prefix) && i < self->count; i++) {
    if (strlen(self->logs[i]) == prefix.size + strlen("/log/") &&
        memcmp(self->logs[i], prefix.data, prefix.size) == 0) {
      return true;
    }
  }
  return false;
}

static etcd_Range *add_get(etcd_Txn *txn, upb_StringView key, int64_t revision, upb_Arena *arena) {
  etcd_Range *range = etcd_Step_mutable_get(etcd_Txn_add_success(txn, arena), arena);
  etcd_Range_set_key(range, key);
  etcd_Range_set_revision(range, revision);
  return range;
}

static upb_StringView log_bound(const char *log, char last, upb_Arena *arena) {
  upb_StringView bound = rw_view_copy(log, arena);
  ((char *)bound.data)[bound.size++] = last;
  return bound;
}

/* The keys between the numbered chunks of log `index - 1` and those of log `index`. */
static void get_gap(const search *self, size_t index, int64_t revision, etcd_Txn *txn,
                    upb_Arena *arena) {
  static const upb_StringView unbounded = {"", 1};
  etcd_Range *range =
      add_get(txn, index == 0 ? unbounded : log_bound(self->logs[index - 1], '9' + 1, arena),
              revision, arena);
  etcd_Range_set_end(range,
                     index == self->count ? unbounded : log_bound(self->logs[index], '0', arena));
  etcd_Range_set_limit(range, KEY_LIMIT);
  etcd_Range_set_keys_only(range, true);
}

/* Adds the prefix of `key` if that is the first key of a coordinator, and fails otherwise. */
static rw_status take_unknown(search *self, upb_StringView key, int64_t revision, upb_Arena *arena,
                              rw_error *error) {
  upb_StringView prefix;
  if (is_named(key, "/format", &prefix) && prefix.size <= RW_MAX_NAME &&
      memchr(prefix.data, '\0', prefix.size) == NULL && self->count < MAX_PREFIXES) {
    etcd_Txn *txn = etcd_Txn_new(arena);
    add_get(txn, key, revision, arena);
    const etcd_TxnResult *result = NULL;
    RW_TRY(rw_etcd_transact(self->etcd, txn, timeout, arena, &result, error));
    const etcd_Pair *format = rw_etcd_pair(result, 0);
    if (format != NULL && rw_view_equals(etcd_Pair_value(format), RW_STORED_FORMAT)) {
      add_prefix(self, prefix);
      return RW_OK;
    }
  }
  *self->shared_at = revision;
  key.size = RW_MIN(key.size, (size_t)200);
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "its revision %" PRId64 " has the key \"%.*s\" of another program", revision,
                 RW_VIEW(key));
}

/* Stops early if it finds a new prefix. */
static rw_status read_gaps(search *self, snapshot *at, upb_Arena *arena, rw_error *error) {
  const etcd_TxnResult *result = NULL;
  for (size_t gap = 0; gap <= self->count; gap++) {
    if (gap % STEPS == 0) {
      etcd_Txn *txn = etcd_Txn_new(arena);
      for (size_t i = gap; i < gap + STEPS && i <= self->count; i++) {
        get_gap(self, i, at->revision, txn, arena);
      }
      RW_TRY(rw_etcd_transact(self->etcd, txn, timeout, arena, &result, error));
    }
    size_t count = 0;
    const etcd_Pair *const *pairs = rw_etcd_pairs(result, gap % STEPS, &count);
    for (size_t i = 0; i < count; i++) {
      upb_StringView key = etcd_Pair_key(pairs[i]);
      if (is_known(self, key, "/head") || is_known(self, key, "/format")) {
        at->writes += etcd_Pair_version(pairs[i]);
      } else if (!is_known(self, key, "/leader")) {
        return take_unknown(self, key, at->revision, arena, error);
      }
    }
  }
  return RW_OK;
}

/* Fails if that revision has a key of another program. */
static rw_status look_at(search *self, int64_t revision, snapshot *at, rw_error *error) {
  rw_status status = RW_OK;
  for (size_t known = 0; status == RW_OK && known != self->count;) {
    known = self->count;
    *at = (snapshot){.revision = revision};
    upb_Arena *arena = rw_arena_create();
    status = read_gaps(self, at, arena, error);
    upb_Arena_Free(arena);
  }
  at->compacted = status == RW_NOT_FOUND;
  return at->compacted ? RW_OK : status;
}

/* Neither end has another program's key. One that came and went between them took two revisions. */
// NOLINTNEXTLINE(misc-no-recursion): it halves a range of 64-bit numbers.
static rw_status look_between(search *self, snapshot first, snapshot last, rw_error *error) {
  int64_t writes = first.compacted ? 0 : last.writes - first.writes;
  if (last.compacted || last.revision - first.revision - RW_MAX(writes, 0) < 2) {
    return RW_OK;
  }
  snapshot middle;
  RW_TRY(look_at(self, first.revision + ((last.revision - first.revision) / 2), &middle, error));
  RW_TRY(look_between(self, first, middle, error));
  return look_between(self, middle, last, error);
}

rw_status rw_compact_if_ours(rw_etcd *etcd, const char *prefix, int64_t revision,
                             int64_t *shared_at, rw_error *error) {
  search self = {.etcd = etcd, .shared_at = shared_at};
  add_prefix(&self, rw_view(prefix));
  snapshot first;
  snapshot last;
  if (*shared_at != 0) {
    RW_TRY(look_at(&self, *shared_at, &first, error));
    *shared_at = 0;
  }
  RW_TRY(look_at(&self, revision, &last, error));
  RW_TRY(look_at(&self, 1, &first, error));
  RW_TRY(look_between(&self, first, last, error));
  rw_status status = rw_etcd_compact(etcd, revision, error);
  return status == RW_NOT_FOUND ? RW_OK : status;
}
