/* Follows each overdue wait through the wait-for graph, to the workers that wait for nobody; or, if
 * there are none, to those that wait in the wrong place. Decides on logging and on evictions. */
#include "common/base/memory.h"
#include "coordinator/diagnosis/wait_graph.h"

/* A wait is logged after so many usual steps, but no sooner than the first of these times. The
 * second is for a worker whose usual step is not known. */
enum { STEPS_TO_LOG = 10 };
static const rw_time least_to_log = 5 * RW_SECOND;
static const rw_time blind_to_log = 30 * RW_SECOND;
/* A timeout below this is a poll, and evicts nobody. A longer one evicts a quarter of it early, or
 * this much, so that the wait fails for the loss and not for the timeout. */
static const rw_time least_timeout = RW_SECOND * 9 / 10;

enum { MOST_SEARCHES = 32, MOST_CLAUSES = 4, LONGEST_CYCLE = 64 };

/* What the waits of one place call for. */
typedef struct urgency {
  bool overdue, worth_logging, evicts;
} urgency;

/* One search from one place, and what it has found. */
typedef struct search {
  rw_wait_graph *graph;
  unsigned visit;
  rw_place **reached;
  size_t reached_count;
  size_t waiters;
  rw_worker_set culprits;
  size_t evictable; /* how many of those, from the first on, may be evicted */
  rw_text_line sentence;
} search;

static bool is_expiring(const rw_diagnosis_input *input, const rw_waiting *waiting) {
  const rw_reported_wait *wait = waiting->wait;
  if (!input->evicts_before_timeouts || wait->deadline == RW_NEVER) {
    return false;
  }
  rw_time timeout = wait->deadline - wait->since;
  rw_time steps = 3 * input->workers[waiting->worker].report->usual_step;
  return timeout >= RW_MIN(input->stall_timeout, RW_MAX(least_timeout, steps)) &&
         input->now >= wait->deadline - RW_MIN(timeout / 4, least_timeout);
}

/* Its steps go on beside the wait, as they do while a thread of its own writes a checkpoint. */
static bool makes_progress(const rw_diagnosis_input *input, const rw_waiting *waiting) {
  rw_time age = input->workers[waiting->worker].progress_age;
  return waiting->wait->thread == rankwire_v1_Wait_BACKGROUND && age >= 0 &&
         age < RW_MIN(waiting->waited, rw_usual_wait_limit(input, waiting->worker));
}

static rw_time time_to_log(const rw_report *report, const rw_place *place) {
  if (report->usual_step > 0) {
    return RW_MAX(least_to_log, STEPS_TO_LOG * report->usual_step);
  }
  /* A worker that makes no steps and calls shutdown at once is a server. */
  return place->kind == RW_PLACE_GATHERING ? RW_NEVER : blind_to_log;
}

static urgency urgency_of(const rw_diagnosis_input *input, const rw_place *place) {
  urgency all = {0};
  for (const rw_waiting *each = place->waits; each < place->waits + place->wait_count; each++) {
    if (place->kind == RW_PLACE_ANYONE && each->wait->thread != rankwire_v1_Wait_MAIN) {
      continue; /* that is how a thread listens for work */
    }
    const rw_report *report = input->workers[each->worker].report;
    rw_time unpaused = RW_MIN(each->waited, input->now - input->paused_at);
    rw_time to_log = time_to_log(report, place);
    bool expires = unpaused == each->waited && is_expiring(input, each);
    if (!expires && place->kind == RW_PLACE_COLLECTIVE && makes_progress(input, each)) {
      continue;
    }
    bool evicts = expires || (report->evict_stalled && unpaused >= input->stall_timeout);
    all.evicts |= evicts;
    all.worth_logging |= unpaused >= RW_MIN(input->stall_timeout, RW_MAX(to_log, input->tolerated));
    all.overdue |= evicts || unpaused >= rw_usual_wait_limit(input, each->worker);
  }
  return all;
}

/* Where a worker that `from` lacks waits instead; or NULL. */
static rw_place *next_place(const search *self, const rw_place *from, int32_t worker) {
  const rw_graph_worker *node = &self->graph->workers[worker];
  return from->kind == RW_PLACE_CALL ? node->handler : node->main;
}

static void reach(search *self, rw_place *place, const rw_place *from, int32_t by) {
  if (place != NULL && place->visit != self->visit) {
    place->visit = self->visit;
    place->reached_from = from;
    place->reached_by = by;
    self->reached[self->reached_count++] = place;
    self->waiters += place->waiters.count;
  }
}

static void reach_all(search *self, rw_place *origin) {
  reach(self, origin, NULL, RW_NO_WORKER);
  for (size_t i = 0; i < self->reached_count; i++) {
    rw_place *place = self->reached[i];
    rw_worker_set lacking = rw_place_lacking(self->graph, place);
    self->graph->budget -= (int64_t)lacking.count;
    for (size_t at = 0; at < lacking.count; at++) {
      reach(self, next_place(self, place, lacking.workers[at]), place, lacking.workers[at]);
    }
  }
}

/* Returns whether it is new to the culprits. */
static bool blame(search *self, int32_t worker) {
  bool fresh = self->graph->workers[worker].visit != self->visit;
  if (fresh) {
    self->graph->workers[worker].visit = self->visit;
    self->culprits.workers[self->culprits.count++] = worker;
  }
  return fresh;
}

static void add_workers(search *self, rw_worker_set set) {
  rw_sentence_add_workers(&self->sentence, self->graph->input, set);
}

/* "ranks 0 and 1 have waited 12 s in barrier" */
static void add_waiters(search *self, const rw_place *place) {
  add_workers(self, place->waiters);
  rw_sentence_add(&self->sentence, " %s waited ", rw_by_number(place->waiters, "has", "have"));
  rw_sentence_add_time(&self->sentence, place->longest->waited);
  rw_sentence_add(&self->sentence, " in ");
  rw_sentence_add_wait(&self->sentence, place->longest->wait);
}

/* A clause for each of the last few places on the way to `last`, and the start of one for that. */
static void add_path(search *self, const rw_place *last) {
  const rw_place *path[MOST_CLAUSES] = {last};
  size_t length = 1;
  for (; length < MOST_CLAUSES && path[length - 1]->reached_from != NULL; length++) {
    path[length] = path[length - 1]->reached_from;
  }
  while (--length > 0) {
    add_waiters(self, path[length]);
    rw_sentence_add(&self->sentence, " for ");
    add_workers(self, (rw_worker_set){&(int32_t){path[length - 1]->reached_by}, 1});
    rw_sentence_add(&self->sentence, "; ");
  }
  add_waiters(self, last);
}

/* The call that a callee waits in. Its main thread may hold a lock that the handler needs. */
static const rw_place *next_call(const search *self, int32_t callee) {
  const rw_graph_worker *node = &self->graph->workers[callee];
  const rw_place *next = node->handler != NULL ? node->handler : node->main;
  bool calls_itself = next != NULL && next != node->handler && next->longest->wait->peer == callee;
  return next != NULL && next->kind == RW_PLACE_CALL && !calls_itself ? next : NULL;
}

/* A worker that is in a cycle of calls to which `call` leads; or RW_NO_WORKER. Handlers that are
 * seen to be busy are not stuck, however long their calls last. */
static int32_t find_cycle(const search *self, const rw_place *call) {
  for (int length = 0; call != NULL && length < 2 * LONGEST_CYCLE; length++) {
    int32_t callee = call->longest->wait->peer;
    bool stuck = self->graph->workers[callee].handler != NULL ||
                 (self->graph->input->workers[callee].report != NULL &&
                  rw_worker_is_idle(self->graph, callee, true, call->longest->waited / 2));
    call = stuck ? next_call(self, callee) : NULL;
  }
  return call == NULL ? RW_NO_WORKER : call->longest->wait->peer;
}

/* The loss of any one worker ends the cycle, so only one is to be evicted. */
static bool blame_cycle(search *self) {
  int32_t worker = RW_NO_WORKER;
  for (size_t i = 0; i < self->reached_count && worker == RW_NO_WORKER; i++) {
    worker = self->reached[i]->kind == RW_PLACE_CALL ? find_cycle(self, self->reached[i]) : worker;
  }
  if (worker == RW_NO_WORKER) {
    return false;
  }
  rw_sentence_add(&self->sentence, "a cycle of calls: ");
  add_workers(self, (rw_worker_set){&worker, 1});
  for (const rw_place *call = NULL; (call = next_call(self, worker)) != NULL && blame(self, worker);
       worker = call->longest->wait->peer) {
    rw_sentence_add(&self->sentence, "%s has waited ", self->culprits.count > 1 ? ", which" : "");
    const rw_waiting *own = call->waits;
    while (own->worker != worker) {
      own++;
    }
    rw_sentence_add_time(&self->sentence, own->waited);
    rw_sentence_add(&self->sentence, " in ");
    rw_sentence_add_wait(&self->sentence, call->longest->wait);
    rw_sentence_add(&self->sentence, " for ");
    add_workers(self, (rw_worker_set){&(int32_t){call->longest->wait->peer}, 1});
  }
  self->evictable = 1;
  for (size_t i = 0; i < self->culprits.count; i++) {
    /* An earlier search may have come to the cycle at another worker. */
    self->evictable &= !self->graph->input->workers[self->culprits.workers[i]].to_evict;
  }
  return true;
}

static const char *failing_of(const rw_place *place, rw_worker_set culprits) {
  switch (place->kind) {
    case RW_PLACE_CALL:
      return ", whose handler has not returned";
    case RW_PLACE_PEER:
      return ", which has not done its part";
    case RW_PLACE_ANYONE:
      return rw_by_number(culprits, ", the only worker that is not waiting",
                          ", the only workers that are not waiting");
    default:
      return rw_by_number(culprits, ", which has not entered it", ", which have not entered it");
  }
}

static bool is_stalled(const rw_diagnosis_input *input, int32_t worker) {
  return input->workers[worker].progress_age >= input->stall_timeout;
}

/* Workers should reach a collective together. Any other wait may be long by design, so it blames
 * only a worker that shows no activity. `*excused` is set if there is one that does. */
static bool blame_those_not_waiting(search *self, bool *excused) {
  const rw_place *origin = self->reached[0];
  const rw_place *last = NULL;
  size_t named = 0;
  bool sure = true;
  for (size_t i = 0; i < self->reached_count; i++) {
    /* A shutdown also lacks a worker whose handler runs, and the call to that says more. */
    const rw_place *place =
        self->reached[origin->kind == RW_PLACE_GATHERING ? self->reached_count - 1 - i : i];
    for (size_t at = 0; at < place->lacking.count; at++) {
      int32_t worker = place->lacking.workers[at];
      bool reports = self->graph->input->workers[worker].report != NULL;
      if (next_place(self, place, worker) != NULL) {
        continue;
      }
      if (!reports || (origin->kind != RW_PLACE_COLLECTIVE &&
                       !rw_worker_is_idle(self->graph, worker, place->kind == RW_PLACE_CALL,
                                          origin->longest->waited / 2))) {
        *excused = true;
      } else if (blame(self, worker)) {
        last = last == NULL ? place : last;
        named += last == place;
        bool guessed = place->kind == RW_PLACE_ANYONE || origin->kind == RW_PLACE_GATHERING;
        sure &= !guessed || is_stalled(self->graph->input, worker);
        /* The last of many short waits is not what has made the first so long. */
        sure &= place->longest->waited >=
                RW_MIN(self->graph->input->stall_timeout, origin->longest->waited / 2);
      }
    }
  }
  if (last == NULL) {
    return false;
  }
  rw_worker_set first = {self->culprits.workers, named};
  add_path(self, last);
  rw_sentence_add(&self->sentence, " for ");
  add_workers(self, first);
  rw_sentence_add(&self->sentence, "%s", failing_of(last, first));
  self->evictable = sure ? self->culprits.count : 0;
  return true;
}

/* A shutdown gives way, since whoever is in it has left something out. */
static size_t weight_of(const rw_place *place) {
  return place->kind == RW_PLACE_COLLECTIVE ? 2 * place->waiters.count : 1;
}

/* Everybody waits. The workers at the fullest place are taken to be right, and those that it lacks
 * to be at fault; with a tie, all are. */
static void blame_those_elsewhere(search *self) {
  const rw_place *fullest = NULL;
  for (size_t i = 0; i < self->reached_count; i++) {
    const rw_place *place = self->reached[i];
    if (place->lacking.count > 0 && (fullest == NULL || weight_of(place) > weight_of(fullest))) {
      fullest = place;
    }
  }
  if (fullest == NULL) {
    return;
  }
  size_t ties = 0;
  for (size_t i = 0; i < self->reached_count; i++) {
    const rw_place *place = self->reached[i];
    bool tied = place->lacking.count > 0 && weight_of(place) == weight_of(fullest);
    ties += tied;
    for (size_t at = 0; tied && at < place->lacking.count; at++) {
      blame(self, place->lacking.workers[at]);
    }
  }
  const rw_place *other = next_place(self, fullest, fullest->lacking.workers[0]);
  add_waiters(self, fullest);
  rw_sentence_add(&self->sentence, " for ");
  add_workers(self, fullest->lacking);
  rw_sentence_add(&self->sentence, ", but ");
  add_waiters(self, other);
  if (fullest->kind <= RW_PLACE_GATHERING && other->kind <= RW_PLACE_GATHERING) {
    rw_sentence_add(&self->sentence,
                    ": all must enter the same collectives, and in the same order");
  }
  self->evictable = ties == 1 && other->lacking.count > 0 ? self->culprits.count : 0;
}

/* Writes the sentence, unless the wait turns out to be nobody's fault. */
static void explain(search *self, rw_place *origin) {
  bool excused = false;
  reach_all(self, origin);
  if (blame_cycle(self) || blame_those_not_waiting(self, &excused) || excused) {
    return;
  }
  if (origin->kind == RW_PLACE_COLLECTIVE && origin->lacking.count == 0 &&
      self->graph->budget >= 0) {
    add_waiters(self, origin);
    rw_sentence_add(&self->sentence,
                    ", which every member has entered: look at the network and the GPUs");
    return;
  }
  /* It is no fault if a shutdown or a call waits for workers that listen for work. */
  bool is_deadlock = origin->kind == RW_PLACE_COLLECTIVE;
  for (size_t i = 1; i < self->reached_count; i++) {
    is_deadlock |= origin->kind == RW_PLACE_PEER && self->reached[i]->lacking.count > 0;
  }
  if (is_deadlock) {
    blame_those_elsewhere(self);
  }
}

/* Only ever for as many as wait: a lone worker that has gone ahead must not evict the rest. One
 * that has itself been held up for most of the wait first gets time to catch up. */
static void evict(const search *self, rw_time waited) {
  const rw_diagnosis_input *input = self->graph->input;
  rw_diagnosed_worker *workers = input->workers;
  rw_time to_catch_up = RW_MIN(input->stall_timeout, waited / 2);
  bool any = false;
  for (size_t i = 0; i < self->evictable && self->evictable <= self->waiters; i++) {
    rw_diagnosed_worker *culprit = &workers[self->culprits.workers[i]];
    if (culprit->held_up_at == 0 || input->now - culprit->held_up_at >= to_catch_up) {
      any = culprit->to_evict = true;
    }
  }
  for (size_t i = 0; any && i < self->reached_count; i++) {
    const rw_place *place = self->reached[i];
    for (size_t at = 0; place->kind == RW_PLACE_ANYONE && at < place->wait_count; at++) {
      workers[place->waits[at].worker].doomed_request = place->waits[at].wait->request;
    }
  }
}

static void record(const search *self, urgency urgent, rw_time waited, rw_diagnosis *diagnosis) {
  bool is_news = self->culprits.count == 0 && diagnosis->stalls == 0;
  for (size_t i = 0; i < self->culprits.count; i++) {
    rw_diagnosed_worker *culprit = &self->graph->input->workers[self->culprits.workers[i]];
    is_news |= !culprit->blocking;
    culprit->blocking = true;
  }
  for (size_t i = 0; self->culprits.count > 0 && i < self->reached_count; i++) {
    rw_worker_set waiters = self->reached[i]->waiters;
    for (size_t at = 0; at < waiters.count; at++) {
      self->graph->input->workers[waiters.workers[at]].held_up = true;
    }
  }
  /* One is kept for the stragglers. */
  if (is_news && diagnosis->count < RW_MAX_VERDICTS - 1) {
    diagnosis->verdicts[diagnosis->count++] = self->sentence;
    diagnosis->stalls++;
  }
  diagnosis->longest_wait = RW_MAX(diagnosis->longest_wait, waited);
  diagnosis->worth_logging |= urgent.worth_logging || urgent.evicts;
  if (urgent.evicts) {
    evict(self, waited);
  }
}

static void begin(search *self) {
  *self = (search){self->graph, self->visit + 1, self->reached,
                   .culprits.workers = self->culprits.workers};
}

/* Nobody waits for these, as among workers that each go at their own pace. */
static void blame_stalled(search *self, rw_diagnosis *diagnosis) {
  const rw_diagnosis_input *input = self->graph->input;
  urgency urgent = {.worth_logging = true};
  rw_time shortest = RW_NEVER;
  begin(self);
  for (int32_t i = 0; i < input->count; i++) {
    const rw_diagnosed_worker *worker = &input->workers[i];
    const rw_graph_worker *node = &self->graph->workers[i];
    if (worker->report == NULL) {
      continue;
    }
    /* The time without progress may have gone into a wait that has just ended. */
    rw_time idle = worker->report->main_idle + (input->now - worker->report->at);
    if (is_stalled(input, i) && node->main == NULL && !node->in_short_wait &&
        idle >= input->stall_timeout) {
      blame(self, i);
      shortest = RW_MIN(shortest, worker->progress_age);
      urgent.evicts |= worker->report->evict_stalled;
    } else {
      self->waiters += worker->progress_age >= 0 && !is_stalled(input, i);
    }
  }
  if (self->culprits.count > 0) {
    self->evictable = self->culprits.count;
    add_workers(self, self->culprits);
    rw_sentence_add(&self->sentence, " %s made no progress for ",
                    rw_by_number(self->culprits, "has", "have"));
    rw_sentence_add_time(&self->sentence, shortest);
    rw_sentence_add(&self->sentence, ", and %s for no other worker",
                    rw_by_number(self->culprits, "waits", "wait"));
    record(self, urgent, shortest, diagnosis);
  }
}

static bool name_breakpoints(search *self, rw_diagnosis *diagnosis) {
  const rw_diagnosis_input *input = self->graph->input;
  begin(self);
  for (int32_t i = 0; i < input->count; i++) {
    if (input->workers[i].report != NULL && input->workers[i].report->at_breakpoint) {
      blame(self, i);
    }
  }
  if (self->culprits.count > 0) {
    add_workers(self, self->culprits);
    rw_sentence_add(&self->sentence, " %s at a breakpoint, and the job waits: see `rankwire debug`",
                    rw_by_number(self->culprits, "is", "are"));
    diagnosis->verdicts[diagnosis->count++] = self->sentence;
  }
  return self->culprits.count > 0;
}

static void search_overdue_places(search *self, rw_diagnosis *diagnosis) {
  rw_wait_graph *graph = self->graph;
  for (size_t i = 0, searches = 0; i < graph->place_count && searches < MOST_SEARCHES; i++) {
    rw_place *origin = &graph->places[i];
    urgency urgent = urgency_of(graph->input, origin);
    if (!urgent.overdue || (origin->explained && !urgent.evicts) ||
        rw_place_lacking(graph, origin).count + (origin->kind == RW_PLACE_COLLECTIVE) == 0) {
      continue;
    }
    searches++;
    begin(self);
    explain(self, origin);
    if (self->sentence.text[0] != '\0' && graph->budget >= 0) {
      record(self, urgent, origin->longest->waited, diagnosis);
      for (size_t at = 0; at < self->reached_count; at++) {
        self->reached[at]->explained = true;
      }
    }
  }
}

void rw_find_culprits(const rw_diagnosis_input *input, rw_diagnosis *diagnosis) {
  rw_wait_graph graph = rw_wait_graph_build(input);
  search self = {&graph, .culprits = rw_worker_set_create(&graph, (size_t)input->count)};
  self.reached =
      (rw_place **)upb_Arena_Malloc(graph.arena, (graph.place_count + 1) * sizeof(rw_place *));
  if (!name_breakpoints(&self, diagnosis)) {
    search_overdue_places(&self, diagnosis);
    if (diagnosis->stalls == 0) {
      blame_stalled(&self, diagnosis);
    }
  }
  upb_Arena_Free(graph.arena);
}
