/* Saves and restores the key-value store of a durable job. */
#include <string.h>

#include "coordinator/core/store_entries.h"
#include "coordinator/core/unsaved_changes.h"

typedef struct saving {
  bool whole;
  rankwire_storage_Job *job;
  upb_Arena *arena;
} saving;

static void save_entry(const saving *to, const rw_entry *at) {
  rankwire_storage_Entry *saved = rankwire_storage_Job_add_entries(to->job, to->arena);
  /* An entry that is empty is about to be freed. */
  char *key = memcpy(upb_Arena_Malloc(to->arena, at->key.size + 1), at->key.data, at->key.size);
  rankwire_storage_Entry_set_key(saved, (upb_StringView){key, at->key.size});
  if (at->value != NULL && (to->whole || at->value_changed)) {
    size_t start = to->whole ? 0 : at->value_kept;
    rankwire_storage_Entry_set_start(saved, start);
    rankwire_storage_Entry_set_value(saved, (upb_StringView){at->value + start, at->size - start});
  } else if (at->value_changed) {
    rankwire_storage_Entry_set_deleted(saved, true);
  }
  int64_t kept = to->whole ? 0 : RW_MAX(at->queue_size - at->pushes, 0);
  rankwire_storage_Entry_set_kept(saved, kept);
  for (const rw_item *item = kept == 0 ? STAILQ_FIRST(&at->queue) : at->first_pushed; item != NULL;
       item = STAILQ_NEXT(item, next)) {
    rankwire_storage_Entry_add_items(saved, (upb_StringView){item->bytes, item->size}, to->arena);
  }
}

/* Marks the changed entries as saved, and saves them first unless `to` is NULL. */
static void flush_changes(rw_job *job, const saving *to) {
  while (!SLIST_EMPTY(&job->changed_entries)) {
    rw_entry *at = SLIST_FIRST(&job->changed_entries);
    SLIST_REMOVE_HEAD(&job->changed_entries, changes);
    if (to != NULL) {
      save_entry(to, at);
    }
    rw_entry_forget_changes(job, at);
  }
}

void rw_entries_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena) {
  saving to = {whole, saved, arena};
  flush_changes(job, whole ? NULL : &to);
  for (const rw_entry *at = whole ? TAILQ_FIRST(&job->entries) : NULL; at != NULL;
       at = TAILQ_NEXT(at, entries)) {
    if (at->value != NULL || at->queue_size > 0) {
      save_entry(&to, at);
    }
  }
}

static rw_status restore_entry(rw_job *job, const rankwire_storage_Entry *saved, rw_error *error) {
  upb_StringView key = rankwire_storage_Entry_key(saved);
  rw_entry *at = rw_entry_find_or_add(job, key);
  int64_t kept = rankwire_storage_Entry_kept(saved);
  uint64_t start = rankwire_storage_Entry_start(saved);
  if (kept < 0 || kept > at->queue_size || start > at->size) {
    return rw_fail(error, RW_DATA_LOSS, "a key of its store is damaged");
  }
  if (rankwire_storage_Entry_has_value(saved)) {
    RW_TRY(rw_entry_write(job, at, start, rankwire_storage_Entry_value(saved), error));
  } else if (rankwire_storage_Entry_deleted(saved)) {
    rw_entry_delete(job, at);
  }
  while (at->queue_size > kept) {
    rw_entry_pop(job, at, NULL, NULL);
  }
  size_t count = 0;
  const upb_StringView *items = rankwire_storage_Entry_items(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(rw_entry_push(job, key, items[i], error));
  }
  rw_entry_drop_if_empty(job, at);
  return RW_OK;
}

rw_status rw_entries_restore(rw_job *job, const rankwire_storage_Job *saved, rw_error *error) {
  size_t count = 0;
  const rankwire_storage_Entry *const *entries = rankwire_storage_Job_entries(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_entry(job, entries[i], error));
  }
  flush_changes(job, NULL);
  return RW_OK;
}
