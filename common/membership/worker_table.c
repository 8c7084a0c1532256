/* The worker table, indexed by name and by rank. */
#include "common/membership/worker_table.h"

#include <grpc/support/string_util.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"

/* A row without the room for the longest name, since a table may hold a million. */
typedef struct entry {
  uint64_t incarnation;
  char *cause; /* or NULL */
  char *group; /* or NULL */
  rw_rank group_rank;
  bool inherited;
  struct entry *next; /* among those without a rank */
  rw_address address;
  rw_rank rank;
  rw_worker_state state;
  char name[];
} entry;

typedef struct rows {
  rw_map by_name;
  entry **by_rank; /* owns them; NULL where a rank has not been added */
  size_t capacity;
  size_t count;
  entry *first_unranked; /* owns them, in the order in which they came */
  entry *last_unranked;
} rows;

struct rw_worker_table {
  rows rows;
  rw_worker_self self;
  _Atomic uint64_t generation;
  rw_worker_observer_fn observer;
  void *observer_context;
};

/* One lock for all tables, so that it can be held across a fork: the child may still read them. */
static rw_mutex tables_lock = RW_MUTEX(RW_LOCK_WORKER_TABLE);

static void lock(void) { rw_lock(&tables_lock); }
static void unlock(void) { rw_unlock(&tables_lock); }
RW_AT_FORK(RW_LOCK_WORKER_TABLE, lock, unlock, unlock)

const char *rw_worker_state_name(rw_worker_state state) {
  static const char *const names[] = {"UNINITED", "RUNNING", "STALLED", "COMPLETED", "LOST"};
  return (size_t)state < RW_COUNT(names) ? names[state] : "UNKNOWN";
}

rw_worker_table *rw_worker_table_create(void) { return RW_NEW(rw_worker_table); }

static void free_entry(entry *each) {
  if (each != NULL) {
    free(each->cause);
    free(each->group);
    free(each);
  }
}

void rw_worker_table_destroy(rw_worker_table *table) {
  if (table != NULL) {
    for (size_t rank = 0; rank < table->rows.capacity; rank++) {
      free_entry(table->rows.by_rank[rank]);
    }
    RW_EACH_SAFE (each, table->rows.first_unranked, each->next) {
      free_entry(each);
    }
    rw_map_clear(&table->rows.by_name);
    free((void *)table->rows.by_rank);
    free(table);
  }
}

static entry *by_name(const rows *all, const char *name) {
  RW_ASSERT_HELD(&tables_lock);
  return rw_map_get(&all->by_name, RW_TEXT_KEY(name));
}

static entry *by_rank(const rows *all, rw_rank rank) {
  RW_ASSERT_HELD(&tables_lock);
  return rank >= 0 && (size_t)rank < all->capacity ? all->by_rank[rank] : NULL;
}

static void fill_info(const entry *from, rw_worker_info *info) {
  rw_text_copy(info->name, sizeof info->name, from->name);
  memcpy(info->ip, from->address.ip, sizeof info->ip);
  info->port = from->address.port;
  info->rank = from->rank;
  info->state = from->state;
}

static void fill_row(const entry *from, rw_worker_row *row) {
  fill_info(from, &row->info);
  row->incarnation = from->incarnation;
  rw_text_copy(row->cause, sizeof row->cause, from->cause);
  rw_text_copy(row->group, sizeof row->group, from->group);
  row->group_rank = from->group_rank;
  row->inherited = from->inherited;
}

static void set_state(entry *to, const rw_worker_row *row) {
  to->state = row->info.state;
  to->incarnation = row->incarnation;
  free(to->cause);
  to->cause = row->cause[0] == '\0' ? NULL : gpr_strdup(row->cause);
}

static void set_group(entry *to, const rw_worker_row *row) {
  free(to->group);
  to->group = row->group[0] == '\0' ? NULL : gpr_strdup(row->group);
  to->group_rank = row->group_rank;
  to->inherited = row->inherited;
}

static bool make_room(rows *all, rw_rank rank) {
  if ((size_t)rank < all->capacity) {
    return true;
  }
  size_t capacity = RW_MAX(2 * all->capacity, (size_t)rank + 1);
  entry **grown = (entry **)reallocarray((void *)all->by_rank, capacity, sizeof(entry *));
  if (grown == NULL) {
    return false;
  }
  memset((void *)(grown + all->capacity), 0, (capacity - all->capacity) * sizeof(entry *));
  all->by_rank = grown;
  all->capacity = capacity;
  return true;
}

static rw_status insert(rows *all, const rw_worker_row *row, rw_error *error) {
  const rw_worker_info *info = &row->info;
  bool unranked = info->rank == RW_NO_RANK && row->group[0] != '\0';
  if (!unranked && (info->rank < 0 || info->rank >= RW_MAX_WORLD)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%s\" has rank %d: use 0 to %d", info->name,
                   info->rank, RW_MAX_WORLD - 1);
  }
  const entry *duplicate = by_name(all, info->name);
  if (duplicate != NULL) {
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "ranks %d and %d are both named \"%s\": give each worker its own name",
                   duplicate->rank, info->rank, info->name);
  }
  duplicate = by_rank(all, info->rank);
  if (duplicate != NULL) {
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "\"%s\" and \"%s\" both have rank %d: give each worker its own rank",
                   duplicate->name, info->name, info->rank);
  }
  size_t name_size = strlen(info->name);
  entry *added =
      unranked || make_room(all, info->rank) ? calloc(1, sizeof(entry) + name_size + 1) : NULL;
  if (added == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "out of memory for the worker table");
  }
  rw_map_put(&all->by_name, RW_TEXT_KEY(info->name), added);
  memcpy(added->name, info->name, name_size + 1);
  added->address = rw_worker_address(info);
  added->rank = info->rank;
  set_state(added, row);
  set_group(added, row);
  if (unranked) {
    *(all->last_unranked == NULL ? &all->first_unranked : &all->last_unranked->next) = added;
    all->last_unranked = added;
  } else {
    all->by_rank[info->rank] = added;
    all->count++;
  }
  return RW_OK;
}

rw_status rw_worker_table_insert(rw_worker_table *table, const rw_worker_row *row,
                                 rw_error *error) {
  lock();
  rw_status status = insert(&table->rows, row, error);
  unlock();
  return status;
}

rw_status rw_worker_table_add(rw_worker_table *table, const char *name, rw_rank rank,
                              const char *address, rw_error *error) {
  RW_TRY(rw_name_check_string("worker", name, error));
  char what[RW_MAX_NAME + 32];
  (void)snprintf(what, sizeof what, "the address of \"%s\"", name);
  rw_endpoint endpoint;
  rw_address resolved;
  RW_TRY(
      rw_endpoint_parse(what, address == NULL ? "" : address, RW_PORT_REQUIRED, &endpoint, error));
  RW_TRY(rw_endpoint_resolve(&endpoint, &resolved, error));
  rw_worker_row row = {.info = {.rank = rank, .port = resolved.port, .state = RW_UNINITED}};
  rw_text_copy(row.info.name, sizeof row.info.name, name);
  rw_text_copy(row.info.ip, sizeof row.info.ip, resolved.ip);
  return rw_worker_table_insert(table, &row, error);
}

size_t rw_worker_table_size(const rw_worker_table *table) {
  lock();
  size_t count = table->rows.count;
  unlock();
  return count;
}

rw_status rw_worker_table_find(const rw_worker_table *table, const char *name, rw_rank rank,
                               rw_worker_row *row, rw_error *error) {
  lock();
  const entry *found = name != NULL ? by_name(&table->rows, name) : by_rank(&table->rows, rank);
  if (found != NULL) {
    fill_row(found, row);
  }
  size_t count = table->rows.count;
  unlock();
  if (found != NULL) {
    return RW_OK;
  }
  if (count == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "no worker is known yet: join the job first");
  }
  if (count == 1 && name == NULL) {
    return rw_fail(
        error, RW_NOT_FOUND,
        "no worker has rank %d in a world of one: start the job with `rankwire run -n N`, "
        "or set RANKWIRE_WORLD_SIZE",
        rank);
  }
  if (name != NULL) {
    return rw_fail(
        error, RW_NOT_FOUND,
        "no worker is named \"%s\" in a world of %zu: see the worker table for the names", name,
        count);
  }
  return rw_fail(error, RW_NOT_FOUND,
                 "no worker has rank %d: the table has %zu workers, from rank 0", rank, count);
}

static rw_status find_info(const rw_worker_table *table, const char *name, rw_rank rank,
                           rw_worker_info *info, rw_error *error) {
  rw_worker_row row;
  RW_TRY(rw_worker_table_find(table, name, rank, &row, error));
  *info = row.info;
  return RW_OK;
}

rw_status rw_worker_table_by_name(const rw_worker_table *table, const char *name,
                                  rw_worker_info *info, rw_error *error) {
  return find_info(table, name == NULL ? "" : name, RW_NO_RANK, info, error);
}

rw_status rw_worker_table_by_rank(const rw_worker_table *table, rw_rank rank, rw_worker_info *info,
                                  rw_error *error) {
  return find_info(table, NULL, rank, info, error);
}

rw_status rw_worker_table_current(const rw_worker_table *table, rw_worker_info *info,
                                  rw_error *error) {
  rw_worker_self self = rw_worker_table_self(table);
  if (self.name[0] == '\0') {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this table has no current worker: use the one from rw_agent_workers");
  }
  return find_info(table, self.name, RW_NO_RANK, info, error);
}

size_t rw_worker_table_all(const rw_worker_table *table, rw_worker_info *infos, size_t capacity) {
  lock();
  const rows *all = &table->rows;
  for (size_t rank = 0, copied = 0; rank < all->capacity && copied < capacity; rank++) {
    if (all->by_rank[rank] != NULL) {
      fill_info(all->by_rank[rank], &infos[copied++]);
    }
  }
  size_t count = all->count;
  unlock();
  return count;
}

typedef struct listed {
  const entry *worker;
  size_t order;
} listed;

static int by_order(const void *left, const void *right) {
  size_t first = ((const listed *)left)->order;
  size_t second = ((const listed *)right)->order;
  return (first > second) - (first < second);
}

/* `found` may be NULL. */
static void list_if_in(const entry *worker, const char *group, listed *found, size_t *count) {
  if (worker == NULL || worker->group == NULL || strcmp(worker->group, group) != 0 ||
      (worker->group_rank == RW_NO_RANK && rw_worker_is_gone(worker->state))) {
    return;
  }
  if (found != NULL) {
    found[*count] = (listed){worker, worker->group_rank == RW_NO_RANK ? RW_MAX_WORLD + *count
                                                                      : (size_t)worker->group_rank};
  }
  ++*count;
}

static size_t list_group(const rows *all, const char *group, listed *found) {
  size_t count = 0;
  for (size_t rank = 0; rank < all->capacity; rank++) {
    list_if_in(all->by_rank[rank], group, found, &count);
  }
  RW_EACH(each, all->first_unranked, each->next) { list_if_in(each, group, found, &count); }
  return count;
}

size_t rw_worker_table_group(const rw_worker_table *table, const char *group, rw_worker_info *infos,
                             size_t capacity) {
  lock();
  size_t count = group == NULL ? 0 : list_group(&table->rows, group, NULL);
  if (count > 0 && capacity > 0) {
    listed *found = gpr_zalloc(count * sizeof *found);
    qsort(found, list_group(&table->rows, group, found), sizeof *found, by_order);
    for (size_t i = 0; i < RW_MIN(count, capacity); i++) {
      fill_info(found[i].worker, &infos[i]);
    }
    free(found);
  }
  unlock();
  return count;
}

rw_worker_info *rw_worker_table_list(const rw_worker_table *table, const char *group,
                                     size_t *count) {
  rw_worker_info *infos = NULL;
  *count = 1;
  for (size_t capacity = 0; capacity < *count;) { /* it may grow meanwhile */
    capacity = *count;
    free(infos);
    infos = calloc(capacity, sizeof *infos);
    if (infos == NULL) {
      return NULL;
    }
    *count = group == NULL ? rw_worker_table_all(table, infos, capacity)
                           : rw_worker_table_group(table, group, infos, capacity);
  }
  return infos;
}

rw_status rw_worker_table_group_of(const rw_worker_table *table, const char *worker,
                                   char group[RW_MAX_GROUP_NAME + 1], rw_error *error) {
  rw_worker_row row;
  RW_TRY(rw_worker_table_find(table, worker == NULL ? "" : worker, RW_NO_RANK, &row, error));
  rw_text_copy(group, sizeof row.group, row.group);
  return RW_OK;
}

static void notify_observer(const rw_worker_table *table, const entry *changed) {
  RW_ASSERT_HELD(&tables_lock);
  if (table->observer != NULL) {
    rw_worker_row row;
    fill_row(changed, &row);
    table->observer(table->observer_context, &row);
  }
}

void rw_worker_table_update(rw_worker_table *table, const rw_worker_row *row) {
  lock();
  entry *found = by_name(&table->rows, row->info.name);
  if (found != NULL && found->state != row->info.state) {
    set_state(found, row);
    notify_observer(table, found);
  }
  unlock();
}

rw_status rw_worker_table_put(rw_worker_table *table, const rw_worker_row *row, rw_error *error) {
  lock();
  entry *found = by_name(&table->rows, row->info.name);
  bool changed =
      found == NULL || found->state != row->info.state || found->incarnation != row->incarnation;
  rw_status status = found == NULL ? insert(&table->rows, row, error) : RW_OK;
  if (found != NULL) {
    set_state(found, row);
    found->address = rw_worker_address(&row->info);
    set_group(found, row);
  }
  if (status == RW_OK && changed) {
    notify_observer(table, by_name(&table->rows, row->info.name));
  }
  unlock();
  return status;
}

static void complete(entry *worker) {
  if (worker != NULL && worker->state != RW_LOST) {
    worker->state = RW_COMPLETED;
  }
}

void rw_worker_table_complete_all(rw_worker_table *table) {
  lock();
  for (size_t rank = 0; rank < table->rows.capacity; rank++) {
    complete(table->rows.by_rank[rank]);
  }
  RW_EACH(each, table->rows.first_unranked, each->next) { complete(each); }
  unlock();
}

void rw_worker_table_announce(rw_worker_table *table, const rw_worker_row *row) {
  lock();
  if (table->observer != NULL) {
    table->observer(table->observer_context, row);
  }
  unlock();
}

void rw_worker_table_observe(rw_worker_table *table, rw_worker_observer_fn observer,
                             void *context) {
  lock();
  table->observer = observer;
  table->observer_context = context;
  unlock();
}

void rw_worker_table_replace(rw_worker_table *table, rw_worker_table *next, uint64_t generation) {
  lock();
  rows before = table->rows;
  table->rows = next->rows;
  next->rows = before;
  table->generation = generation;
  for (size_t rank = 0; rank < table->rows.capacity && before.count > 0; rank++) {
    const entry *now = table->rows.by_rank[rank];
    const entry *then = now == NULL ? NULL : by_name(&before, now->name);
    if (now != NULL && (then == NULL || then->incarnation != now->incarnation)) {
      notify_observer(table, now);
    }
  }
  unlock();
}

rw_status rw_worker_table_copy(rw_worker_table *to, const rw_worker_table *from, rw_error *error) {
  rw_status status = RW_OK;
  lock();
  to->generation = 1;
  for (size_t rank = 0; rank < from->rows.capacity && status == RW_OK; rank++) {
    if (from->rows.by_rank[rank] != NULL) {
      rw_worker_row row = {0};
      fill_info(from->rows.by_rank[rank], &row.info);
      row.info.state = RW_UNINITED;
      status = insert(&to->rows, &row, error);
    }
  }
  unlock();
  return status;
}

rw_status rw_worker_table_digest(const rw_worker_table *table, uint64_t *digest, rw_error *error) {
  size_t count = rw_worker_table_size(table);
  uint64_t sum = 0xcbf29ce484222325U;
  for (rw_rank rank = 0; (size_t)rank < count; rank++) {
    rw_worker_row row = {0};
    if (rw_worker_table_find(table, NULL, rank, &row, NULL) != RW_OK) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the worker table lacks rank %d: its %zu workers must have the ranks 0 to %zu",
                     rank, count, count - 1);
    }
    /* Not the IP address: hosts may resolve one name differently. */
    char port[sizeof "65535"];
    (void)snprintf(port, sizeof port, "%u", row.info.port);
    sum = rw_text_digest(rw_text_digest(sum, row.info.name), port);
  }
  *digest = sum | 1U;
  return RW_OK;
}

uint64_t rw_worker_table_generation(const rw_worker_table *table) { return table->generation; }

rw_worker_self rw_worker_table_self(const rw_worker_table *table) {
  lock();
  rw_worker_self self = table->self;
  unlock();
  return self;
}

void rw_worker_table_set_self(rw_worker_table *table, const rw_worker_self *self) {
  lock();
  table->self = *self;
  unlock();
}

void rw_worker_row_as_member(rw_worker_row *row) {
  if (row->inherited) {
    row->info.state = RW_LOST;
    rw_text_copy(row->cause, sizeof row->cause, "it has been replaced since the last regroup");
  }
}

rw_status rw_worker_table_check_losses(const rw_worker_table *table, bool of_groups,
                                       rw_error *error) {
  rw_rank_list lost = {0};
  rw_worker_row first = {0};
  lock();
  for (size_t rank = 0; rank < table->rows.capacity; rank++) {
    const entry *worker = table->rows.by_rank[rank];
    if (worker != NULL && (worker->state == RW_LOST || worker->inherited) &&
        (of_groups || worker->group == NULL)) {
      if (lost.count == 0) {
        fill_row(worker, &first);
        rw_worker_row_as_member(&first);
      }
      rw_rank_list_add(&lost, worker->rank);
    }
  }
  unlock();
  return lost.count == 0 ? RW_OK : rw_worker_fail_lost(&first, &lost, error);
}

rw_worker_text rw_worker_describe(const rw_worker_info *info) {
  rw_worker_text worker;
  if (info->name[0] == '\0') {
    (void)snprintf(worker.text, sizeof worker.text, "rank %d", info->rank);
  } else if (info->rank == RW_NO_RANK) {
    (void)snprintf(worker.text, sizeof worker.text, "worker \"%s\"", info->name);
  } else {
    (void)snprintf(worker.text, sizeof worker.text, "worker \"%s\" (rank %d)", info->name,
                   info->rank);
  }
  return worker;
}

rw_status rw_worker_fail_gone(const rw_worker_row *row, rw_error *error) {
  const rw_worker_info *info = &row->info;
  rw_status code = info->state == RW_LOST ? RW_WORKER_LOST : RW_UNAVAILABLE;
  if (info->state != RW_LOST) {
    rw_fail(error, code, "%s has left the job", rw_worker_describe(info).text);
  } else {
    rw_fail(error, code, "%s is lost: %s", rw_worker_describe(info).text, row->cause);
  }
  rw_error_blame(error, info->rank);
  return code;
}

rw_status rw_worker_fail_lost(const rw_worker_row *first, const rw_rank_list *lost,
                              rw_error *error) {
  rw_error one = {0};
  rw_worker_fail_gone(first, &one);
  if (error == NULL || lost->count == 1) {
    return rw_fail_with(error, &one);
  }
  rw_fail(error, one.code, "%s are lost; %s", rw_rank_list_format(lost).text, one.message);
  return rw_rank_list_blame(lost, error);
}

rw_address rw_worker_address(const rw_worker_info *info) {
  rw_address address = {.port = info->port};
  rw_text_copy(address.ip, sizeof address.ip, info->ip);
  return address;
}
