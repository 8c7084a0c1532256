/* Checks each store request, and serves those that need not wait. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "coordinator/core/store_entries.h"

/* A request that is answered at once. */
typedef struct task {
  rw_job *job;
  const upb_StringView *keys;
  size_t key_count;
  const upb_StringView *values;
  int64_t amount;
  rankwire_v1_Response *response;
  upb_Arena *arena; /* the response's */
} task;

/* Whether `size` more bytes under `key` fit, with a new entry if that takes one. */
static rw_status check_room(const task *to, size_t size, rw_error *error) {
  size += rw_entry_cost(rw_entry_find(to->job, to->keys[0]), to->keys[0]);
  return rw_usage_check(to->job->config.usage, RW_QUOTA_STORE_BYTES, size, error);
}

static size_t growth(const rw_entry *at, size_t size) {
  return at == NULL ? size : size - RW_MIN(size, at->size);
}

static rw_status set(const task *to, rw_error *error) {
  size_t more = 0;
  for (size_t i = 0; i < to->key_count; i++) {
    const rw_entry *at = rw_entry_find(to->job, to->keys[i]);
    more += growth(at, to->values[i].size) + rw_entry_cost(at, to->keys[i]);
  }
  RW_TRY(rw_usage_check(to->job->config.usage, RW_QUOTA_STORE_BYTES, more, error));
  return rw_entries_set(to->job, to->keys, to->values, to->key_count, error);
}

static rw_status check(const task *to, rw_error *error RW_UNUSED) {
  rankwire_v1_Response_set_flag(to->response, rw_store_has_all(to->job, to->keys, to->key_count));
  return RW_OK;
}

static rw_status add(const task *to, rw_error *error) {
  const rw_entry *at = rw_entry_find(to->job, to->keys[0]);
  int64_t sum = 0;
  if (at != NULL && at->value != NULL) {
    char *end = NULL;
    errno = 0;
    sum = strtoll(at->value, &end, 10);
    if (errno != 0 || at->size == 0 || end != at->value + at->size) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "its value \"%.40s\" is no decimal integer of 64 bits: set it to one first",
                     at->value);
    }
  }
  int64_t before = sum;
  if (__builtin_add_overflow(before, to->amount, &sum)) {
    return rw_fail(error, RW_OUT_OF_RANGE, "%" PRId64 " plus %" PRId64 " does not fit in 64 bits",
                   before, to->amount);
  }
  char text[24];
  (void)snprintf(text, sizeof text, "%" PRId64, sum);
  RW_TRY(check_room(to, growth(at, strlen(text)), error));
  RW_TRY(
      rw_entry_write(to->job, rw_entry_find_or_add(to->job, to->keys[0]), 0, rw_view(text), error));
  rankwire_v1_Response_set_number(to->response, sum);
  return RW_OK;
}

static rw_status append(const task *to, rw_error *error) {
  RW_TRY(check_room(to, to->values[0].size, error));
  rw_entry *at = rw_entry_find_or_add(to->job, to->keys[0]);
  RW_TRY(rw_value_check_size(at->size + to->values[0].size, to->job->config.max_value, error));
  return rw_entry_write(to->job, at, at->size, to->values[0], error);
}

static rw_status compare_set(const task *to, rw_error *error) {
  const rw_entry *before = rw_entry_find(to->job, to->keys[0]);
  RW_TRY(check_room(to, growth(before, to->values[1].size), error));
  RW_TRY(rw_usage_check(to->job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT,
                        RW_MAX(before == NULL ? 0 : before->size, to->values[1].size), error));
  rw_entry *at = rw_entry_find_or_add(to->job, to->keys[0]);
  bool swap = upb_StringView_IsEqual((upb_StringView){at->value, at->size}, to->values[0]);
  if (swap) {
    RW_TRY(rw_entry_write(to->job, at, 0, to->values[1], error));
  }
  rankwire_v1_Response_set_flag(to->response, swap);
  if (at->value != NULL) {
    rankwire_v1_Response_add_values(to->response, (upb_StringView){at->value, at->size}, to->arena);
  }
  return RW_OK;
}

static rw_status delete_value(const task *to, rw_error *error RW_UNUSED) {
  rankwire_v1_Response_set_flag(to->response,
                                rw_entry_delete(to->job, rw_entry_find(to->job, to->keys[0])));
  return RW_OK;
}

static rw_status push(const task *to, rw_error *error) {
  RW_TRY(check_room(to, RW_ENTRY_FOOTPRINT + to->values[0].size, error));
  return rw_entry_push(to->job, to->keys[0], to->values[0], error);
}

static rw_status try_pop(const task *to, rw_error *error RW_UNUSED) {
  rw_entry *at = rw_entry_find(to->job, to->keys[0]);
  if (at != NULL && at->queue_size > 0) {
    rw_entry_pop(to->job, at, to->response, to->arena);
  }
  return RW_OK;
}

static rw_status queue_size(const task *to, rw_error *error RW_UNUSED) {
  const rw_entry *at = rw_entry_find(to->job, to->keys[0]);
  rankwire_v1_Response_set_number(to->response, at == NULL ? 0 : at->queue_size);
  return RW_OK;
}

static bool begins_with(upb_StringView key, upb_StringView prefix) {
  return key.size >= prefix.size &&
         upb_StringView_IsEqual((upb_StringView){key.data, prefix.size}, prefix);
}

static rw_status key_count(const task *to, rw_error *error RW_UNUSED) {
  int64_t count = to->key_count == 0 ? to->job->key_count : 0;
  for (const rw_entry *at = to->key_count == 0 ? NULL : TAILQ_FIRST(&to->job->entries); at != NULL;
       at = TAILQ_NEXT(at, entries)) {
    count += at->value != NULL && begins_with(at->key, to->keys[0]);
  }
  rankwire_v1_Response_set_number(to->response, count);
  return RW_OK;
}

static rw_status list_keys(const task *to, rw_error *error) {
  upb_StringView prefix = to->keys[0];
  size_t bytes = 0;
  TAILQ_EACH (at, &to->job->entries, entries) {
    if (at->value == NULL || !begins_with(at->key, prefix)) {
      continue;
    }
    upb_StringView rest = {at->key.data + prefix.size, at->key.size - prefix.size};
    bytes += rest.size + sizeof rest;
    if (bytes > RW_MAX_KEY_BYTES) {
      return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                     "the keys take more than 16 MiB: list fewer at once, by a longer prefix");
    }
    rankwire_v1_Response_add_values(to->response, rest, to->arena);
  }
  return rw_usage_check(to->job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, bytes, error);
}

static rw_status delete_prefix(const task *to, rw_error *error RW_UNUSED) {
  TAILQ_EACH_SAFE (at, &to->job->entries, entries) {
    if (begins_with(at->key, to->keys[0]) && !begins_with(at->key, to->keys[1])) {
      rw_entry_delete(to->job, at);
      while (at->queue_size > 0) {
        rw_entry_pop(to->job, at, NULL, NULL);
      }
      rw_entry_drop_if_empty(to->job, at);
    }
  }
  return RW_OK;
}

enum { ANY = -1 }; /* any number of keys; or, for values, one for each key */

static const struct {
  int keys;
  int values;
  rw_status (*run)(const task *, rw_error *); /* NULL for one that waits */
} operations[] = {
    [rankwire_v1_StoreRequest_SET] = {ANY, ANY, set},
    [rankwire_v1_StoreRequest_GET] = {ANY, 0, NULL},
    [rankwire_v1_StoreRequest_WAIT] = {ANY, 0, NULL},
    [rankwire_v1_StoreRequest_CHECK] = {ANY, 0, check},
    [rankwire_v1_StoreRequest_ADD] = {1, 0, add},
    [rankwire_v1_StoreRequest_APPEND] = {1, 1, append},
    [rankwire_v1_StoreRequest_COMPARE_SET] = {1, 2, compare_set},
    [rankwire_v1_StoreRequest_DELETE] = {1, 0, delete_value},
    [rankwire_v1_StoreRequest_QUEUE_PUSH] = {1, 1, push},
    [rankwire_v1_StoreRequest_QUEUE_POP] = {1, 0, NULL},
    [rankwire_v1_StoreRequest_QUEUE_TRY_POP] = {1, 0, try_pop},
    [rankwire_v1_StoreRequest_QUEUE_SIZE] = {1, 0, queue_size},
    [rankwire_v1_StoreRequest_KEY_COUNT] = {ANY, 0, key_count},
    [rankwire_v1_StoreRequest_LIST_KEYS] = {1, 0, list_keys},
    [rankwire_v1_StoreRequest_DELETE_PREFIX] = {2, 0, delete_prefix},
};

static rw_status check_request(const task *to, int32_t operation, size_t value_count,
                               rw_error *error) {
  if (operation < 0 || (size_t)operation >= RW_COUNT(operations)) {
    return rw_fail(error, RW_UNIMPLEMENTED,
                   "the coordinator does not know this operation: upgrade it");
  }
  int keys = operations[operation].keys;
  int values = operations[operation].values;
  if ((keys != ANY && to->key_count != (size_t)keys) ||
      value_count != (values == ANY ? to->key_count : (size_t)values)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the request has the wrong number of keys or values");
  }
  for (size_t i = 0; i < value_count; i++) {
    RW_TRY(rw_value_check_size(to->values[i].size, to->job->config.max_value, error));
  }
  return RW_OK;
}

rw_status rw_store_serve(rw_job *job, rw_member *member, uint64_t id,
                         const rankwire_v1_StoreRequest *request, rw_error *error) {
  int32_t operation = rankwire_v1_StoreRequest_operation(request);
  task to = {.job = job, .amount = rankwire_v1_StoreRequest_amount(request)};
  size_t value_count = 0;
  to.keys = rankwire_v1_StoreRequest_keys(request, &to.key_count);
  to.values = rankwire_v1_StoreRequest_values(request, &value_count);
  RW_TRY(check_request(&to, operation, value_count, error));
  rw_group *group = NULL;
  uint64_t generation = rankwire_v1_StoreRequest_generation(request);
  if (generation != 0) {
    RW_TRY(rw_group_of_request(job, member, rankwire_v1_StoreRequest_own_group(request), &group,
                               error));
    RW_TRY(rw_generation_check(group, member, generation, error));
  }
  if (operations[operation].run == NULL) {
    return rw_store_await(job, member, group, id, request, error);
  }
  rw_draft draft = rw_draft_response(id, &to.response);
  to.arena = draft.arena;
  rw_status status = operations[operation].run(&to, error);
  if (status == RW_OK) {
    rw_draft_send(job, member, draft);
  } else {
    upb_Arena_Free(draft.arena);
  }
  for (size_t i = 0; i < to.key_count; i++) {
    rw_store_wake(job, to.keys[i]);
  }
  return status;
}
