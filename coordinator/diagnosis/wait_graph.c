/* Sorts the workers' waits into places, and finds whom each place lacks. */
#include "coordinator/diagnosis/wait_graph.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/protobuf.h"

/* A worker in a shorter wait counts as busy: it is probably going from one wait to the next. */
static const rw_time shortest_wait = RW_SECOND / 2;
static const rw_time least_limit = 2 * RW_SECOND;
enum { STEPS_TO_LIMIT = 3, BUDGET_FOR_EACH_WORKER = 256 };

typedef struct rw_membership {
  rw_reported_group group;
  int32_t worker;
} rw_membership;

#define ORDER(first, second) (((first) > (second)) - ((first) < (second)))

static void *allocate(const rw_wait_graph *graph, size_t count, size_t size) {
  return memset(upb_Arena_Malloc(graph->arena, (count + 1) * size), 0, (count + 1) * size);
}

rw_worker_set rw_worker_set_create(const rw_wait_graph *graph, size_t capacity) {
  return (rw_worker_set){allocate(graph, capacity, sizeof(int32_t)), 0};
}

static int compare_workers(const void *one, const void *other) {
  return ORDER(*(const int32_t *)one, *(const int32_t *)other);
}

void rw_worker_set_sort(rw_worker_set *set) {
  qsort(set->workers, set->count, sizeof *set->workers, compare_workers);
  size_t kept = 0;
  for (size_t i = 0; i < set->count; i++) {
    if (kept == 0 || set->workers[kept - 1] != set->workers[i]) {
      set->workers[kept++] = set->workers[i];
    }
  }
  set->count = kept;
}

bool rw_report_has_long_wait(const rw_report *report) {
  bool any = false;
  for (size_t i = 0; i < report->wait_count; i++) {
    any |= report->at - report->waits[i].since >= shortest_wait / 2;
  }
  return any;
}

rw_time rw_usual_wait_limit(const rw_diagnosis_input *input, int32_t worker) {
  rw_time steps = STEPS_TO_LIMIT * input->workers[worker].report->usual_step;
  return RW_MIN(input->stall_timeout, RW_MAX(least_limit, steps));
}

bool rw_worker_is_idle(const rw_wait_graph *graph, int32_t worker, bool handlers, rw_time span) {
  const rw_report *report = graph->input->workers[worker].report;
  rw_time idle = handlers ? report->handlers_idle : report->main_idle;
  return (handlers || !graph->workers[worker].in_short_wait) &&
         idle + (graph->input->now - report->at) >=
             RW_MIN(span, rw_usual_wait_limit(graph->input, worker));
}

static int compare_memberships(const void *one, const void *other) {
  const rw_membership *first = one;
  const rw_membership *second = other;
  int order = ORDER(first->group.id, second->group.id);
  return order != 0 ? order : ORDER(first->worker, second->worker);
}

static void list_memberships(rw_wait_graph *graph) {
  const rw_diagnosis_input *input = graph->input;
  size_t count = 0;
  for (int32_t i = 0; i < input->count; i++) {
    count += input->workers[i].report == NULL ? 0 : input->workers[i].report->group_count;
  }
  graph->memberships = allocate(graph, count, sizeof(rw_membership));
  for (int32_t i = 0; i < input->count; i++) {
    const rw_report *report = input->workers[i].report;
    for (size_t at = 0; report != NULL && at < report->group_count; at++) {
      graph->memberships[graph->membership_count++] = (rw_membership){report->groups[at], i};
    }
  }
  qsort(graph->memberships, count, sizeof(rw_membership), compare_memberships);
}

static const rw_membership *find_members(rw_wait_graph *graph, uint64_t group, size_t *count) {
  if (graph->memberships == NULL) {
    list_memberships(graph);
  }
  size_t first = 0;
  for (size_t end = graph->membership_count; first < end;) {
    size_t middle = first + ((end - first) / 2);
    if (graph->memberships[middle].group.id < group) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  *count = 0;
  while (first + *count < graph->membership_count &&
         graph->memberships[first + *count].group.id == group) {
    ++*count;
  }
  return graph->memberships + first;
}

/* Whether the member is behind, or has entered another operation under the same number. */
static bool has_not_entered(const rw_wait_graph *graph, const rw_membership *member,
                            const rw_reported_wait *wait) {
  const rw_report *report = graph->input->workers[member->worker].report;
  for (const rw_reported_wait *own = report->waits; own < report->waits + report->wait_count;
       own++) {
    if (own->kind == wait->kind && own->group == wait->group && own->sequence == wait->sequence) {
      return strcmp(own->operation, wait->operation) != 0;
    }
  }
  return member->group.entered < wait->sequence;
}

static rw_worker_set lacking_in_group(rw_wait_graph *graph, const rw_reported_wait *wait) {
  size_t count = 0;
  const rw_membership *members = find_members(graph, wait->group, &count);
  bool is_collective = wait->kind == rankwire_v1_Wait_COLLECTIVE;
  rw_worker_set lacking = rw_worker_set_create(graph, is_collective ? count : 1);
  graph->budget -= (int64_t)(is_collective ? count : count / 16);
  for (size_t i = 0; i < count; i++) {
    if (is_collective ? has_not_entered(graph, &members[i], wait)
                      : members[i].group.rank == wait->peer && lacking.count == 0) {
      lacking.workers[lacking.count++] = members[i].worker;
    }
  }
  return lacking;
}

/* While any worker that does not wait is seen to be busy, that one may well end the wait. */
static rw_worker_set lacking_anyone(const rw_wait_graph *graph, const rw_place *place) {
  rw_worker_set lacking = rw_worker_set_create(graph, (size_t)graph->input->count);
  for (int32_t i = 0; i < graph->input->count; i++) {
    if (graph->input->workers[i].report == NULL || graph->workers[i].main != NULL) {
      continue;
    }
    if (!rw_worker_is_idle(graph, i, false, place->longest->waited / 2)) {
      return (rw_worker_set){lacking.workers, 0};
    }
    lacking.workers[lacking.count++] = i;
  }
  return lacking;
}

static rw_worker_set find_lacking(rw_wait_graph *graph, const rw_place *place) {
  const rw_diagnosis_input *input = graph->input;
  const rw_reported_wait *wait = place->longest->wait;
  if (place->kind == RW_PLACE_OTHER || graph->budget < 0) {
    return rw_worker_set_create(graph, 0);
  }
  if (place->kind == RW_PLACE_CALL) {
    rw_worker_set callee = rw_worker_set_create(graph, 1);
    callee.workers[callee.count++] = wait->peer;
    return callee;
  }
  if (place->kind != RW_PLACE_ANYONE && wait->kind != rankwire_v1_Wait_REQUEST) {
    return lacking_in_group(graph, wait);
  }
  graph->budget -= input->count;
  if (place->kind == RW_PLACE_ANYONE) {
    return lacking_anyone(graph, place);
  }
  rw_worker_set lacking = rw_worker_set_create(graph, (size_t)input->count);
  for (int32_t i = 0; i < input->count; i++) {
    if (input->lacks(input->context, (uintptr_t)place->longest->key[0], i)) {
      lacking.workers[lacking.count++] = i;
    }
  }
  return lacking;
}

rw_worker_set rw_place_lacking(rw_wait_graph *graph, rw_place *place) {
  if (place->lacking.workers == NULL) {
    place->lacking = find_lacking(graph, place);
  }
  return place->lacking;
}

/* False if the wait is over. The coordinator knows that of a request, and so also that it has gone
 * on since the report. */
static bool classify(const rw_diagnosis_input *input, rw_waiting *out) {
  static const rw_place_kind of_need[] = {[RW_NEEDS_ALL_NOW] = RW_PLACE_COLLECTIVE,
                                          [RW_NEEDS_ALL_LATER] = RW_PLACE_GATHERING,
                                          [RW_NEEDS_ANYONE] = RW_PLACE_ANYONE};
  const rw_reported_wait *wait = out->wait;
  out->waited = input->workers[out->worker].report->at - wait->since;
  out->kind = RW_PLACE_OTHER;
  if (wait->kind == rankwire_v1_Wait_REQUEST) {
    uintptr_t key = 0;
    rw_request_need need = input->find_request(input->context, out->worker, wait->request, &key);
    out->kind = of_need[need];
    out->key[0] = key;
    out->waited = input->now - wait->since;
    return need != RW_REQUEST_IS_OVER;
  }
  if (wait->kind == rankwire_v1_Wait_CALL && wait->peer != RW_NO_WORKER) {
    out->kind = RW_PLACE_CALL;
    out->key[0] = (uint64_t)wait->peer;
  } else if (wait->kind == rankwire_v1_Wait_COLLECTIVE) {
    out->kind = RW_PLACE_COLLECTIVE;
    out->key[0] = wait->group;
    out->key[1] = wait->sequence;
  } else if (wait->kind == rankwire_v1_Wait_POINT_TO_POINT) {
    out->kind = wait->peer < 0 ? RW_PLACE_ANYONE : RW_PLACE_PEER;
    out->key[0] = wait->group;
    out->key[1] = (uint64_t)wait->peer;
  } else if (wait->kind == rankwire_v1_Wait_ANYONE) {
    out->kind = RW_PLACE_ANYONE;
  }
  return true;
}

static int compare_places_of(const rw_waiting *first, const rw_waiting *second) {
  int order = ORDER(first->kind, second->kind);
  order = order != 0 ? order : ORDER(first->wait->kind, second->wait->kind);
  order = order != 0 ? order : memcmp(first->key, second->key, sizeof first->key);
  order = order != 0 ? order : strcmp(first->wait->operation, second->wait->operation);
  return order != 0 ? order : strcmp(first->wait->subject, second->wait->subject);
}

static int compare_waits(const void *one, const void *other) {
  int order = compare_places_of(one, other);
  return order != 0 ? order
                    : ORDER(((const rw_waiting *)one)->worker, ((const rw_waiting *)other)->worker);
}

static int compare_by_longest(const void *one, const void *other) {
  const rw_waiting *first = ((const rw_place *)one)->longest;
  const rw_waiting *second = ((const rw_place *)other)->longest;
  int order = ORDER(second->waited, first->waited);
  return order != 0 ? order : compare_waits(first, second);
}

/* The main thread's wait is shown, or else the longest. */
static void show(rw_diagnosed_worker *worker, const rw_waiting *waiting) {
  bool has_main = worker->wait != NULL && worker->wait->thread == rankwire_v1_Wait_MAIN;
  if (waiting->wait->thread == rankwire_v1_Wait_MAIN ||
      (!has_main && waiting->waited >= worker->waited)) {
    worker->wait = waiting->wait;
    worker->waited = waiting->waited;
  }
}

static rw_waiting *list_long_waits(const rw_wait_graph *graph, size_t *count) {
  const rw_diagnosis_input *input = graph->input;
  size_t most = 0;
  for (int32_t i = 0; i < input->count; i++) {
    most += input->workers[i].report == NULL ? 0 : input->workers[i].report->wait_count;
  }
  rw_waiting *waits = allocate(graph, most, sizeof *waits);
  for (int32_t i = 0; i < input->count; i++) {
    const rw_report *report = input->workers[i].report;
    for (size_t at = 0; report != NULL && at < report->wait_count; at++) {
      rw_waiting waiting = {i, &report->waits[at], .waited = 0};
      bool lasts = classify(input, &waiting);
      bool is_seen = !waiting.wait->presumed;
      if (lasts && is_seen) {
        show(&input->workers[i], &waiting);
      }
      if (lasts && waiting.waited >= RW_MIN(shortest_wait, input->stall_timeout)) {
        waits[(*count)++] = waiting;
      } else if (is_seen && waiting.wait->thread == rankwire_v1_Wait_MAIN) {
        graph->workers[i].in_short_wait = true;
      }
    }
  }
  return waits;
}

/* A place of presumed waits alone is none, unless it lacks somebody. */
static void add_place(rw_wait_graph *graph, const rw_waiting *waits, size_t count) {
  rw_place place = {waits->kind, waits, count, waits,
                    .waiters = rw_worker_set_create(graph, count)};
  bool is_seen = false;
  for (const rw_waiting *each = waits; each < waits + count; each++) {
    place.longest = each->waited > place.longest->waited ? each : place.longest;
    place.waiters.workers[place.waiters.count++] = each->worker;
    is_seen |= !each->wait->presumed;
  }
  rw_worker_set_sort(&place.waiters);
  if (is_seen || (place.kind == RW_PLACE_COLLECTIVE && rw_place_lacking(graph, &place).count > 0)) {
    graph->places[graph->place_count++] = place;
  }
}

static void link_waiters(rw_wait_graph *graph, rw_place *place) {
  for (const rw_waiting *each = place->waits; each < place->waits + place->wait_count; each++) {
    rw_graph_worker *worker = &graph->workers[each->worker];
    if (each->wait->presumed && rw_place_lacking(graph, place).count == 0) {
      continue;
    }
    show(&graph->input->workers[each->worker], each);
    if (each->wait->thread == rankwire_v1_Wait_MAIN) {
      worker->main = place;
    } else if (each->wait->thread == rankwire_v1_Wait_HANDLER && worker->handler == NULL &&
               place->kind < RW_PLACE_ANYONE) {
      worker->handler = place;
    }
  }
}

rw_wait_graph rw_wait_graph_build(const rw_diagnosis_input *input) {
  rw_wait_graph graph = {input, rw_arena_create(),
                         .budget = BUDGET_FOR_EACH_WORKER * (int64_t)input->count};
  graph.workers = allocate(&graph, (size_t)input->count, sizeof *graph.workers);
  size_t count = 0;
  rw_waiting *waits = list_long_waits(&graph, &count);
  qsort(waits, count, sizeof *waits, compare_waits);
  graph.places = allocate(&graph, count, sizeof *graph.places);
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && compare_places_of(&waits[first], &waits[end]) == 0) {
      end++;
    }
    add_place(&graph, waits + first, end - first);
  }
  qsort(graph.places, graph.place_count, sizeof *graph.places, compare_by_longest);
  for (size_t i = 0; i < graph.place_count; i++) {
    link_waiters(&graph, &graph.places[i]);
  }
  return graph;
}
