/* The entries of a job's key-value store. Each function keeps the quota's count right. */
#pragma once

#include "coordinator/core/job_internal.h"

typedef struct rw_item {
  STAILQ_ENTRY(rw_item) next;
  size_t size;
  char bytes[];
} rw_item;

enum { RW_FOR_ANYTHING, RW_FOR_VALUE, RW_FOR_ITEM, RW_WAIT_KINDS };

/* It exists while it has a value, an item, a waiter or a change that is not saved. */
typedef struct rw_entry {
  upb_StringView key; /* first, so that a key alone can be looked up */
  TAILQ_ENTRY(rw_entry) entries;
  char *value; /* NULL if it has none */
  size_t size;
  STAILQ_HEAD(, rw_item) queue;
  int64_t queue_size;
  /* By what they wait for, so that if the first of a list must still wait, so must the rest. */
  TAILQ_HEAD(rw_waiter_list, rw_key_waiter) waiters[RW_WAIT_KINDS];
  size_t waiter_count;

  /* Since the last save, in a durable job. */
  SLIST_ENTRY(rw_entry) changes;
  bool changed;
  bool value_changed;
  size_t value_kept; /* its first bytes that are as they were */
  size_t remains;    /* what its key is still charged, though it has become empty */
  int64_t pushes;
  const rw_item *first_pushed; /* it may have been popped */
} rw_entry;

/* What an entry, an item or a waiter's key takes beside its bytes. */
enum { RW_ENTRY_FOOTPRINT = 192 };

/* store_entries.c */

rw_entry *rw_entry_find(const rw_job *job, upb_StringView key);
rw_entry *rw_entry_find_or_add(rw_job *job, upb_StringView key);
/* `at` may be NULL. */
void rw_entry_drop_if_empty(rw_job *job, rw_entry *at);
/* What `key` adds to the store with its first value or item, or 0 if it has one. Until then its
 * entry, if any, is paid for by its waiters. */
size_t rw_entry_cost(const rw_entry *at, upb_StringView key);

/* Once it is saved. It may free the entry. */
void rw_entry_forget_changes(rw_job *job, rw_entry *at);

/* Keeps the first `kept` bytes of the value, and puts `bytes` after them. */
RW_MUST_USE rw_status rw_entry_write(rw_job *job, rw_entry *at, size_t kept, upb_StringView bytes,
                                     rw_error *error);
/* Sets the values of all these keys, or of none if memory runs out. */
RW_MUST_USE rw_status rw_entries_set(rw_job *job, const upb_StringView *keys,
                                     const upb_StringView *values, size_t count, rw_error *error);
/* Whether there was a value. */
bool rw_entry_delete(rw_job *job, rw_entry *at);
RW_MUST_USE rw_status rw_entry_push(rw_job *job, upb_StringView key, upb_StringView bytes,
                                    rw_error *error);
/* The queue must have an item, which goes into `response` unless that is NULL. */
void rw_entry_pop(rw_job *job, rw_entry *at, rankwire_v1_Response *response, upb_Arena *arena);

/* store_waiters.c */

/* Whether each key has a value or an item. */
bool rw_store_has_all(const rw_job *job, const upb_StringView *keys, size_t count);
/* Answers a GET, WAIT or QUEUE_POP, now or later. `group` is NULL unless it is of a generation. */
RW_MUST_USE rw_status rw_store_await(rw_job *job, rw_member *member, rw_group *group, uint64_t id,
                                     const rankwire_v1_StoreRequest *request, rw_error *error);
/* Call it after any change of a key: it answers the waiters that are now satisfied. */
void rw_store_wake(rw_job *job, upb_StringView key);
/* Frees them without an answer. */
void rw_entry_drop_waiters(rw_entry *at);
