/* Holds the store's keys, values and queues, and charges their bytes to the quota. */
#include "coordinator/core/store_entries.h"

#include <search.h>
#include <string.h>

static void charge(const rw_job *job, int64_t bytes) {
  rw_usage_add(job->config.usage, RW_QUOTA_STORE_BYTES, bytes);
}

static int compare_keys(const void *left, const void *right) {
  const upb_StringView *a = left;
  const upb_StringView *b = right;
  if (a->size != b->size) {
    return a->size < b->size ? -1 : 1;
  }
  return a->size == 0 ? 0 : memcmp(a->data, b->data, a->size);
}

rw_entry *rw_entry_find(const rw_job *job, upb_StringView key) {
  rw_entry *const *found = (rw_entry *const *)tfind(&key, &job->keys, compare_keys);
  return found == NULL ? NULL : *found;
}

size_t rw_entry_cost(const rw_entry *at, upb_StringView key) {
  return at != NULL && (at->value != NULL || at->queue_size > 0) ? 0
                                                                 : RW_ENTRY_FOOTPRINT + key.size;
}

rw_entry *rw_entry_find_or_add(rw_job *job, upb_StringView key) {
  rw_entry *found = rw_entry_find(job, key);
  if (found == NULL) {
    found = gpr_zalloc(sizeof *found + key.size + 1);
    rw_view_to_string((char *)(found + 1), key.size + 1, key);
    found->key = (upb_StringView){(char *)(found + 1), key.size};
    STAILQ_INIT(&found->queue);
    for (size_t kind = 0; kind < RW_WAIT_KINDS; kind++) {
      TAILQ_INIT(&found->waiters[kind]);
    }
    tsearch(found, &job->keys, compare_keys);
    TAILQ_INSERT_TAIL(&job->entries, found, entries);
  }
  return found;
}

void rw_entry_drop_if_empty(rw_job *job, rw_entry *at) {
  if (at != NULL && at->value == NULL && at->queue_size == 0 && at->waiter_count == 0 &&
      !at->changed) {
    tdelete(at, &job->keys, compare_keys);
    TAILQ_REMOVE(&job->entries, at, entries);
    free(at);
  }
}

static void mark_changed(rw_job *job, rw_entry *at) {
  job->store_viable_at = job->detector.awake;
  if (job->journal == NULL) {
    return;
  }
  if (!at->changed) {
    at->changed = true;
    SLIST_INSERT_HEAD(&job->changed_entries, at, changes);
  }
  /* An emptied key is charged until it is saved, so that the quota also bounds a batch. */
  charge(job, (int64_t)rw_entry_cost(at, at->key) - (int64_t)at->remains);
  at->remains = rw_entry_cost(at, at->key);
}

void rw_entry_forget_changes(rw_job *job, rw_entry *at) {
  charge(job, -(int64_t)at->remains);
  at->remains = 0;
  at->changed = at->value_changed = false;
  at->value_kept = at->size;
  at->pushes = 0;
  at->first_pushed = NULL;
  rw_entry_drop_if_empty(job, at);
}

/* `value` has the first `kept` bytes, and room for the rest. */
static void install(rw_job *job, rw_entry *at, char *value, size_t kept, upb_StringView bytes) {
  job->key_count += at->value == NULL;
  charge(job, (int64_t)(rw_entry_cost(at, at->key) + kept + bytes.size) - (int64_t)at->size);
  at->size = kept + bytes.size;
  at->value = value;
  rw_view_to_string(at->value + kept, bytes.size + 1, bytes);
  at->value_kept = RW_MIN(at->value_kept, kept);
  at->value_changed = true;
  mark_changed(job, at);
}

rw_status rw_entry_write(rw_job *job, rw_entry *at, size_t kept, upb_StringView bytes,
                         rw_error *error) {
  RW_ASSERT(kept <= at->size);
  char *value = realloc(at->value, kept + bytes.size + 1);
  if (value == NULL) {
    return rw_job_fail_for_memory(error);
  }
  /* It may have moved; and until it is installed, NULL says that the key is new. */
  at->value = at->value == NULL ? NULL : value;
  install(job, at, value, kept, bytes);
  return RW_OK;
}

rw_status rw_entries_set(rw_job *job, const upb_StringView *keys, const upb_StringView *values,
                         size_t count, rw_error *error) {
  char **room = (char **)calloc(count + 1, sizeof(char *));
  size_t made = 0;
  while (room != NULL && made < count && (room[made] = malloc(values[made].size + 1)) != NULL) {
    made++;
  }
  for (size_t i = 0; i < made; i++) {
    char *unused = room[i];
    if (made == count) {
      rw_entry *at = rw_entry_find_or_add(job, keys[i]);
      unused = at->value;
      install(job, at, room[i], 0, values[i]);
    }
    free(unused);
  }
  free((void *)room);
  return made == count ? RW_OK : rw_job_fail_for_memory(error);
}

bool rw_entry_delete(rw_job *job, rw_entry *at) {
  if (at == NULL || at->value == NULL) {
    return false;
  }
  job->key_count--;
  free(at->value);
  at->value = NULL;
  charge(job, -(int64_t)(rw_entry_cost(at, at->key) + at->size));
  at->size = at->value_kept = 0;
  at->value_changed = true;
  mark_changed(job, at);
  return true;
}

rw_status rw_entry_push(rw_job *job, upb_StringView key, upb_StringView bytes, rw_error *error) {
  rw_item *added = malloc(sizeof *added + bytes.size + 1);
  if (added == NULL) {
    return rw_job_fail_for_memory(error);
  }
  added->size = bytes.size;
  rw_view_to_string(added->bytes, added->size + 1, bytes);
  rw_entry *at = rw_entry_find_or_add(job, key);
  charge(job, (int64_t)(rw_entry_cost(at, at->key) + RW_ENTRY_FOOTPRINT + added->size));
  STAILQ_INSERT_TAIL(&at->queue, added, next);
  at->queue_size++;
  at->first_pushed = at->pushes++ == 0 ? added : at->first_pushed;
  mark_changed(job, at);
  return RW_OK;
}

void rw_entry_pop(rw_job *job, rw_entry *at, rankwire_v1_Response *response, upb_Arena *arena) {
  RW_ASSERT(at->queue_size > 0);
  rw_item *first = STAILQ_FIRST(&at->queue);
  STAILQ_REMOVE_HEAD(&at->queue, next);
  at->queue_size--;
  charge(job, -(int64_t)(rw_entry_cost(at, at->key) + RW_ENTRY_FOOTPRINT + first->size));
  if (response != NULL) {
    char *copy = memcpy(upb_Arena_Malloc(arena, first->size + 1), first->bytes, first->size);
    rankwire_v1_Response_add_values(response, (upb_StringView){copy, first->size}, arena);
  }
  free(first);
  mark_changed(job, at);
}

static void free_entry(void *pointer) {
  rw_entry *at = pointer;
  while (!STAILQ_EMPTY(&at->queue)) {
    rw_item *first = STAILQ_FIRST(&at->queue);
    STAILQ_REMOVE_HEAD(&at->queue, next);
    free(first);
  }
  rw_entry_drop_waiters(at);
  free(at->value);
  free(at);
}

void rw_store_clear(rw_job *job) {
  tdestroy(job->keys, free_entry);
  job->keys = NULL;
  TAILQ_INIT(&job->entries);
  job->key_count = 0;
  SLIST_INIT(&job->changed_entries);
  rw_usage_clear(job->config.usage, RW_QUOTA_STORE_BYTES);
}
