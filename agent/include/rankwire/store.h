/* A job's key-value store, held by its coordinator. It outlives a regroup, but not the job.
 *
 * Every function blocks for its answer, is atomic, and is applied once. Those that wait for a key
 * take a timeout, whose default is the call timeout. They time out sooner if nobody is left to set
 * the key, and the error's ranks are then the lost workers; docs/coordination.md has the rule. A
 * key is a string of at most RW_MAX_KEY bytes. A value has at most `max_value` bytes, and so have
 * the values of one multi-set together. A buffer that comes back is the caller's. Pointers to
 * results may be NULL. */
#ifndef RANKWIRE_STORE_H
#define RANKWIRE_STORE_H

#include <rankwire/agent.h>

enum { RW_MAX_KEY = 4096 };

/* Safe from any thread. It belongs to the agent. */
typedef struct rw_store rw_store;
RW_API rw_store *rw_agent_store(rw_agent *agent);

RW_API RW_MUST_USE rw_status rw_store_set(rw_store *store, const char *key, rw_bytes value,
                                          rw_error *error);
RW_API RW_MUST_USE rw_status rw_store_multi_set(rw_store *store, const char *const *keys,
                                                const rw_bytes *values, size_t count,
                                                rw_error *error);

/* Waits until the key has a value. */
RW_API RW_MUST_USE rw_status rw_store_get(rw_store *store, const char *key, double timeout,
                                          rw_buffer **value, rw_error *error);
/* Waits until all have one. Segment `i` of `*values` is that of `keys[i]`. */
RW_API RW_MUST_USE rw_status rw_store_multi_get(rw_store *store, const char *const *keys,
                                                size_t count, double timeout, rw_buffer **values,
                                                rw_error *error);

/* Whether each key has a value or a queue that is not empty; and waiting until that is so. */
RW_API RW_MUST_USE rw_status rw_store_check(rw_store *store, const char *const *keys, size_t count,
                                            bool *present, rw_error *error);
RW_API RW_MUST_USE rw_status rw_store_wait(rw_store *store, const char *const *keys, size_t count,
                                           double timeout, rw_error *error);

/* Adds to a value that is kept as decimal text. A missing one counts as 0. */
RW_API RW_MUST_USE rw_status rw_store_add(rw_store *store, const char *key, int64_t amount,
                                          int64_t *sum, rw_error *error);

/* A missing value counts as empty. */
RW_API RW_MUST_USE rw_status rw_store_append(rw_store *store, const char *key, rw_bytes value,
                                             rw_error *error);

/* Sets `desired` if the value is `expected`, or is missing and `expected` is empty. `*current` is
 * the value afterwards, or NULL if there is none. */
RW_API RW_MUST_USE rw_status rw_store_compare_set(rw_store *store, const char *key,
                                                  rw_bytes expected, rw_bytes desired,
                                                  bool *swapped, rw_buffer **current,
                                                  rw_error *error);

/* Deletes the key's value. Its queue stays. */
RW_API RW_MUST_USE rw_status rw_store_delete(rw_store *store, const char *key, bool *existed,
                                             rw_error *error);

/* How many keys have a value. */
RW_API RW_MUST_USE rw_status rw_store_key_count(rw_store *store, int64_t *count, rw_error *error);

/* Beside its value, each key has a queue: first in, first out, for items and for waiters. */
RW_API RW_MUST_USE rw_status rw_store_queue_push(rw_store *store, const char *key, rw_bytes value,
                                                 rw_error *error);
RW_API RW_MUST_USE rw_status rw_store_queue_pop(rw_store *store, const char *key, double timeout,
                                                rw_buffer **value, rw_error *error);
/* Does not wait: `*value` is NULL if the queue is empty. */
RW_API RW_MUST_USE rw_status rw_store_queue_try_pop(rw_store *store, const char *key,
                                                    rw_buffer **value, rw_error *error);
RW_API RW_MUST_USE rw_status rw_store_queue_size(rw_store *store, const char *key, int64_t *size,
                                                 rw_error *error);

#endif
